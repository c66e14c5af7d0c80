// The multiplying side of tiled.cu. Weights are decoded in registers, as the rows of the MMA, and
// tokens stay in shared memory, as its columns.
#pragma once

#include <matmul/mma/wide.cuh>
#include <matmul/tiled/readers.cuh>
#include <matmul/tiled/schedule.cuh>

// Sums one tile of y. With kNarrows, tiles that are far from full take a narrower product.
template <class C, bool kNarrows>
struct Multiplier {
  using M = typename C::Instruction;
  using W = typename C::Weight;
  using Decode = typename C::Decode;
  using Factor = typename C::Factor;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using Weights = Fragments<C::kTiles>;
  static constexpr int kOctets = C::kTokens / 8;
  // Steps that are multiplied together. One of the narrowest ends before the next is decoded.
  static constexpr int kBatchSteps = kHopper && C::kReading == kReorderedX && kOctets == 2 ? 2 : 1;

  // A tile's way through the ring of stages.
  struct Walk {
    typename C::Shared& shared;
    typename C::Cursor& cursor;
    int index;
    int end;
    int depth;
    int in_use = -1;  // a slot that a product in flight may still read

    DEVICE const Stage& stage() const { return shared.stages[cursor.slot]; }
    DEVICE const StageScales& scales() const { return shared.scales[cursor.slot]; }
    DEVICE int steps() const { return (depth - index * C::kDepth + kStepDepth - 1) / kStepDepth; }

    DEVICE void await_stage() const { shared.full[cursor.slot].wait(cursor.parity); }

    DEVICE Scaling scaling() const {
      return Factor::kAlwaysDirect ? kDirect : Scaling(uniform(scales().scaling));
    }

    DEVICE void advance() {
      in_use = cursor.slot;
      cursor.advance();
      ++index;
    }

    DEVICE void release() const {
      if (in_use < 0) return;
      shared.empty[in_use].arrive();
      if constexpr (C::kSharers > 1) {
        static_assert(C::kSharers == 2);
        __syncwarp();
        if (lane_index() == 0) shared.empty[in_use].arrive_in_block(blockIdx.x ^ 1);
      }
    }
  };

  Reader<C> reader;
  int tokens;
  float sums[C::kTiles][kOctets][4] = {};

  // Eight tokens over one step, as two operands of mma_16x8x16.
  DEVICE static Words<4> load_tokens(const Stage& stage, int step, int octet) {
    const u32 place = swizzled<kSlabBytes>(lane_index() % 8, step % 2 * 4 + lane_index() / 8);
    return load_matrices<false>(stage.x[step / 2] + place, octet * 8 * kSlabBytes);
  }

  DEVICE static void multiply_octet(float (&sums)[4], const u32 (&weights)[2][4], Words<4> x) {
    M::add(sums, weights[0], {x.word[0], x.word[1]});
    M::add(sums, weights[1], {x.word[2], x.word[3]});
  }

  // With wgmma this returns once the batch before has finished. The compiler keeps the weights of
  // one batch in flight while it decodes the next, as long as they are not the same code: so stages
  // have an even number of batches, unrolled.
  template <int kWidth>
  DEVICE void multiply(Weights (&batch)[kBatchSteps], const Stage& stage, int first_step) {
    if constexpr (kHopper) {
#pragma unroll
      for (Weights& weights : batch) {
        weights.each([](u32& pair, int, int, int) { pin(pair); });
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps * 2 * C::kTiles; ++i) {
        const int tile = i % C::kTiles, part = i / C::kTiles % 2, ahead = i / C::kTiles / 2;
        const int step = first_step + ahead;
        const u64 slab = describe_matrix(stage.x) + step / 2 * sizeof(stage.x[0]) / kChunkBytes;
        M::start(reinterpret_cast<float (&)[kWidth / 8][4]>(sums[tile]),
                 batch[ahead].pair[tile][part], slab + step % 2 * 4 + part * 2);
      }
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        const Words<4> x = load_tokens(stage, first_step, octet);
#pragma unroll
        for (int tile = 0; tile < C::kTiles; ++tile) {
          multiply_octet(sums[tile][octet], batch[0].pair[tile], x);
        }
      }
    }
  }

  DEVICE void settle() {
    if constexpr (kHopper) {
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < C::kTiles * kOctets * 4; ++i) {
        pin(sums[i / 4 / kOctets][i / 4 % kOctets][i % 4]);
      }
    }
  }

  template <bool kBoost>
  DEVICE Weights operands_of(const typename Reader<C>::Raw& raw) const {
    Weights weights = reader.decode(raw);
    weights.each([&](u32& pair, int tile, int half, int eighth) {
      if constexpr (kBoost) pair = multiply_pairs<typename M::Operand>(pair, Factor::kBoost);
      pair = Decode::scaled(pair, reader.scales_of(raw, tile, half, eighth));
    });
    return weights;
  }

  // Weights whose scales have factors.
  template <int kWidth, bool kBoost>
  DEVICE void add_stage(const Walk& walk, typename Reader<C>::Raw raw) {
    const Stage& stage = walk.stage();
    const int steps = walk.steps();
#pragma unroll
    for (int first = 0; first < C::kSteps; first += kBatchSteps) {
      if (C::kReading != kReorderedX && first > 0 && first % 2 == 0 && first >= steps) break;
      Weights batch[kBatchSteps];
#pragma unroll
      for (int step = first; step < first + kBatchSteps; ++step) {
        batch[step - first] = operands_of<kBoost>(raw);
        if (step + 1 < C::kSteps) raw = reader.next(raw, stage, walk.scales(), step + 1);
      }
      multiply<kWidth>(batch, stage, first);
      if (first == 0) walk.release();  // nothing reads the stage before this one any more
    }
  }

  // Two rows of a tile over an eighth, with scales from global memory.
  DEVICE WidePairs<typename M::Operand> wide_pairs(Weights codes, const W& weight, Corner corner,
                                                   int step, int tile, int eighth) const {
    WidePairs<typename M::Operand> wide;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 zeros[2];
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const Position at = reader.position(step, tile, half, eighth);
        const int row = min(corner.row + at.row + (C::kTransposed ? second : 0), weight.rows - 1);
        const int column = min(corner.column + at.column, weight.depth() - 1);
        const i64 index = weight.scale_index(corner.expert, row, column);
        const u32 scale =
            weight.scales.fetch(weight.scales.values + index, weight.row_index(corner.expert, row));
        wide.scales[half][second] = Decode::Fetched::decode(scale);
        zeros[second] = weight.zeros.at(index);
      }
      const auto& pairs = codes.pair[tile];
      const Words<4> of_row{pairs[0][half], pairs[0][2 + half], pairs[1][half], pairs[1][2 + half]};
      wide.elements[half] =
          Decode::unscaled(word_at(of_row, eighth), Decode::zeros_of(zeros[0], zeros[1]));
    }
    return wide;
  }

  // Any weights, slowly. The sums must be without their bias.
  DEVICE void add_wide_stage(const Walk& walk, const W& weight, const Work& work) {
    const Stage& stage = walk.stage();
    auto raw = reader.first(stage, walk.scales());
#pragma unroll 1
    for (int i = 0; i < 4 * C::kSteps; ++i) {
      const int step = i / 4, eighth = i % 4;
      if (i > 0 && eighth == 0) raw = reader.next(raw, stage, walk.scales(), step);
      const u8* x = stage.x[step / 2] + swizzled<kSlabBytes>(lane_index() / 4, i % 8) +
                    lane_index() % 4 * sizeof(u32);
#pragma unroll
      for (int tile = 0; tile < C::kTiles; ++tile) {
        const Corner corner = work.corner<C>(walk.index);
        wide_pairs(reader.decode(raw), weight, corner, step, tile, eighth)
            .each_pass([&](const auto& pass) {
              const int count = kept_in_register(tokens);
#pragma unroll
              for (int octet = 0; octet < kOctets; ++octet) {
                // Without this branch the compiler starts every load at once, and runs out of
                // registers.
                if (octet * kOctet >= count) break;
                pass.add_to(sums[tile][octet], read_at<u32>(x, octet * kOctet * kSlabBytes));
              }
            });
      }
    }
  }

  DEVICE void shed_bias() {
#pragma unroll
    for (int i = 0; i < C::kTiles * kOctets * 4; ++i) {
      float& sum = sums[i / 4 / kOctets][i / 4 % kOctets][i % 4];
      sum = Decode::unbiased(sum);
    }
  }

  // Up to the first stage that needs more than one multiplication a weight. Only this path has
  // several widths, since each adds much to the time of compiling.
  template <int kWidth>
  DEVICE void add_direct_stages(Walk& walk) {
    if constexpr (kNarrows && kWidth >= 32 &&
                  (kWidth == C::kTokens || (kWidth > 64 && C::kTiles == 1))) {
      constexpr int kNarrow = narrow_width(kWidth);
      if (tokens <= kNarrow) return add_direct_stages<kNarrow>(walk);
    }
#pragma unroll 1
    for (; walk.index < walk.end; walk.advance()) {
      walk.await_stage();
      const auto raw = reader.first(walk.stage(), walk.scales());
      if (walk.scaling() != kDirect) break;
      add_stage<kWidth, false>(walk, raw);
    }
  }

  DEVICE void add_other_stage(Walk& walk, const W& weight, const Work& work) {
    if constexpr (kMayBoost<Factor>) {
      if (walk.scaling() == kBoosted) {
        return add_stage<C::kTokens, true>(walk, reader.first(walk.stage(), walk.scales()));
      }
    }
    settle();
    walk.release();
    add_wide_stage(walk, weight, work);
    settle();
  }

  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, const W& weight,
                  const Work& work, int depth) {
    Walk walk{shared, cursor, work.first_stage, work.end_stage, depth};
    settle();
    if constexpr (Factor::kAlwaysDirect || Factor::kBias != 0) {
      add_direct_stages<C::kTokens>(walk);
      settle();
      shed_bias();
      // Sums that hold a wide stage may have no room for the bias, so all the rest are wide too.
#pragma unroll 1
      for (; !Factor::kAlwaysDirect && walk.index < walk.end; walk.advance()) {
        walk.await_stage();
        add_other_stage(walk, weight, work);
      }
    } else {
#pragma unroll 1
      for (;; walk.advance()) {
        add_direct_stages<C::kTokens>(walk);
        if (walk.index >= walk.end) break;
        add_other_stage(walk, weight, work);
      }
      settle();
    }
    walk.release();
  }

  // The run of outputs that this lane has for token 8 octet + 2t + odd.
  DEVICE void get(float (&values)[C::kRun], int octet, int odd) const {
    const auto of_row = [&](int i) { return sums[i / 2][octet][i % 2 * 2 + odd]; };
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      values[i] = reader.flip() ? of_row(i ^ Reader<C>::kFlip) : of_row(i);
    }
  }
};

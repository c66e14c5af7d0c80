// The multiplying side of tiled.cu. Weights are decoded in registers, as the rows of the MMA, and
// tokens stay in shared memory, as its columns.
#pragma once

#include <common/ptx/wgmma.cuh>
#include <matmul/readers.cuh>

// Sums one tile of y. With kNarrows, tiles that are far from full take a narrower product.
template <class C, bool kNarrows>
struct Multiplier {
  using T = typename C::Value;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using Weights = Fragments<C::kTiles>;
  static constexpr int kOctets = C::kTokens / 8;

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
    DEVICE int steps() const { return (depth - index * C::kDepth + kBlock - 1) / kBlock; }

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
    mma_16x8x16<T>(sums, weights[0], {x.word[0], x.word[1]});
    mma_16x8x16<T>(sums, weights[1], {x.word[2], x.word[3]});
  }

  // With wgmma this returns once the step before has finished. The compiler keeps the weights of
  // one step in flight while it decodes the next, as long as they are not the same code: so stages
  // have an even number of steps, unrolled.
  template <int kWidth>
  DEVICE void multiply(Weights& weights, const Stage& stage, int step) {
    if constexpr (kHopper) {
      const u64 x = describe_matrix(stage.x) + step / 2 * sizeof(stage.x[0]) / kChunkBytes;
      weights.each([](u32& pair, int, int, int) { pin(pair); });
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * C::kTiles; ++i) {
        const int tile = i % C::kTiles, part = i / C::kTiles;
        wgmma<T>(reinterpret_cast<float (&)[kWidth / 8][4]>(sums[tile]), weights.pair[tile][part],
                 x + step % 2 * 4 + part * 2);
      }
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet) {
        const Words<4> x = load_tokens(stage, step, octet);
#pragma unroll
        for (int tile = 0; tile < C::kTiles; ++tile) {
          multiply_octet(sums[tile][octet], weights.pair[tile], x);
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

  // Weights that T can hold.
  template <int kWidth, bool kBoost>
  DEVICE void add_stage(const Walk& walk, typename Reader<C>::Raw raw) {
    const Stage& stage = walk.stage();
    const int steps = walk.steps();
#pragma unroll
    for (int step = 0; step < C::kBlocks; ++step) {
      if (C::kReading != kWords && step > 0 && step % 2 == 0 && step >= steps) break;
      Weights weights = reader.decode(raw);
      weights.each([&](u32& pair, int tile, int half, int eighth) {
        if (kBoost) pair = multiply_pairs<T>(pair, Factors<T>::kBoost);
        pair = reader.scaled(pair, raw, tile, half, eighth);
      });
      if (step + 1 < C::kBlocks) raw = reader.next(raw, stage, walk.scales(), step + 1);
      multiply<kWidth>(weights, stage, step);
      if (step == 0) walk.release();  // nothing reads the stage before this one any more
    }
  }

  // Adds the products of unscaled weights with those parts of x that `masks` keep, times `scales`.
  DEVICE void add_scaled(const Weights& weights, const Stage& stage, int step, Words<4> masks,
                         const float (&scales)[C::kRun]) {
    const int count = held(tokens);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      // Without this branch the compiler starts every load at once, and runs out of registers.
      if (octet * 8 >= count) break;
      Words<4> x = load_tokens(stage, step, octet);
#pragma unroll
      for (int eighth = 0; eighth < 4; ++eighth) {
        x.word[eighth] &= masks.word[eighth];
      }
#pragma unroll
      for (int tile = 0; tile < C::kTiles; ++tile) {
        float unscaled[4] = {};
        multiply_octet(unscaled, weights.pair[tile], x);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[tile][octet][i];
          sum = exact_fma(unscaled[i], scales[2 * tile + i / 2], sum);
        }
      }
    }
  }

  // Any weights: the products under each scale are summed apart, and scaled in float32.
  DEVICE void add_wide_stage(const Stage& stage, const StageScales& scales,
                             typename Reader<C>::Raw raw) {
#pragma unroll 1
    for (int step = 0; step < C::kBlocks; ++step) {
      if (step > 0) raw = reader.next(raw, stage, scales, step);
      Weights weights = reader.decode(raw);
      weights.each(
          [](u32& pair, int, int, int) { pair = multiply_pairs<T>(pair, Factors<T>::kUnit); });
      reader.each_scale(raw, [&](Words<4> masks, const float (&values)[C::kRun]) {
        add_scaled(weights, stage, step, masks, values);
      });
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
      walk.shared.full[walk.cursor.slot].wait(walk.cursor.parity);
      const auto raw = reader.first(walk.stage(), walk.scales());
      if (uniform(walk.scales().scaling) != kDirect) break;
      add_stage<kWidth, false>(walk, raw);
    }
  }

  DEVICE void add_other_stage(Walk& walk) {
    const auto raw = reader.first(walk.stage(), walk.scales());
    if (uniform(walk.scales().scaling) == kBoosted) {
      add_stage<C::kTokens, true>(walk, raw);
    } else {
      settle();
      walk.release();
      add_wide_stage(walk.stage(), walk.scales(), raw);
      settle();
    }
    walk.advance();
  }

  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, const Work& work,
                  int depth) {
    Walk walk{shared, cursor, work.first_stage, work.end_stage, depth};
    settle();
#pragma unroll 1
    while (true) {
      add_direct_stages<C::kTokens>(walk);
      if (walk.index >= walk.end) break;
      add_other_stage(walk);
    }
    settle();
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

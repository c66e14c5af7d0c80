// The consumers' main loop for a 16-bit x (W4A16 and W8A16). Weights are decoded and scaled in
// registers, and are the MMA's A operand. x stays in shared memory, and is its B operand.
//
// The fast path multiplies weights by "factors", which are their scales in the MMA's 16-bit type. A
// scale that is too large or too small for that has no factor (formats/factors.cuh), and sends its
// whole K block to the TF32 fallback. K blocks differ in size between tile configurations, and
// under batch invariance (C::kInvariant) the result must not depend on that size. So the fallback
// then multiplies all weights that do have factors exactly as the fast path would, and adds only
// the others as TF32, after each K step.
#pragma once

#include <matmul/gemm/k_loop.cuh>
#include <matmul/gemm/k_quant_stage.cuh>
#include <matmul/gemm/tf32_stage.cuh>

// Accumulates one tile of y. With kShrinksM, a tile with few tokens uses a narrower MMA: kActiveM
// is the number of tokens that the instructions cover.
template <class C, bool kShrinksM>
struct Mainloop {
  using MmaOp = typename C::MmaOp;
  using W = typename C::Weight;
  using Decode = DecodeOf<C>;
  using Factor = FactorOf<C>;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using ReaderType = Reader<C>;
  using Weights = Fragments<C::kMmaTilesN>;
  static constexpr int kMmaTilesM = C::kBlockM / 8;
  // K steps whose wgmmas are committed as one batch. With 16 tokens, a single step's would finish
  // before the next step is decoded, and there would be nothing to overlap.
  static constexpr int kBatchSteps =
      kHopper && !C::kTransposed && kMmaTilesM == 2 ? C::kSteps / 2 : 1;
  // Whether the last K block stops at K, instead of multiplying the zeros beyond it. Under batch
  // invariance, that branch would make ptxas serialize every wgmma of x W, or beside a fallback.
  static constexpr bool kStopSerializes =
      C::kInvariant && (C::kTransposed || (kHopper && !Factor::kAlwaysHasFactor));
  static constexpr bool kStopsAtK =
      C::kReadMode != kReorderedX && kBatchSteps == 1 && !kStopSerializes;
  // 16-bit weights need no decoding, so they are read straight into a wgmma's operand registers.
  // That must wait until the previous batch, which is still reading those, has finished.
  static constexpr bool kReadsOperands = kHopper && kSame<typename W::Element, Plain>;

  Reader<C> reader;
  int valid_m;  // the tokens that this tile really has, up to C::kBlockM
  float accum[C::kMmaTilesN][kMmaTilesM][4] = {};

  DEVICE static ScalePath path_of(const KLoop<C>& loop) {
    return Factor::kAlwaysHasFactor ? kOneMultiply : ScalePath(uniform(loop.scales().path));
  }

  DEVICE static void multiply_m_tile(float (&accum)[4], const u32 (&weights)[2][4], Words<4> x) {
    MmaOp::add(accum, weights[0], {x.word[0], x.word[1]});
    MmaOp::add(accum, weights[1], {x.word[2], x.word[3]});
  }

  // With wgmma, this returns once the previous batch has finished, so the next is decoded while
  // this one runs. That needs two sets of weight registers, which the compiler allocates only if
  // consecutive batches are separate code. So a K block has an even number of batches, unrolled.
  template <int kActiveM, int kSteps>
  DEVICE void multiply(Weights (&batch)[kSteps], const Stage& stage, int first_step) {
    if constexpr (kHopper) {
#pragma unroll
      for (Weights& weights : batch) {
        weights.each([](u32& pair, int, int, int) { pin(pair); });
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSteps * 2 * C::kMmaTilesN; ++i) {
        const int n_tile = i % C::kMmaTilesN, k16 = i / C::kMmaTilesN % 2,
                  ahead = i / C::kMmaTilesN / 2;
        const int step = first_step + ahead;
        const u64 slab = matrix_descriptor(stage.x) + step / 2 * sizeof(stage.x[0]) / kChunkBytes;
        MmaOp::start(reinterpret_cast<float (&)[kActiveM / 8][4]>(accum[n_tile]),
                     batch[ahead].pair[n_tile][k16], slab + step % 2 * 4 + k16 * 2);
      }
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int m_tile = 0; m_tile < kActiveM / 8; ++m_tile) {
        if (m_tile == 8) __syncwarp();  // or ptxas loads all 128 tokens at once, and spills
        const Words<4> x = load_tokens(stage.x[first_step / 2], first_step % 2, m_tile);
#pragma unroll
        for (int n_tile = 0; n_tile < C::kMmaTilesN; ++n_tile) {
          multiply_m_tile(accum[n_tile][m_tile], batch[0].pair[n_tile], x);
        }
      }
    }
  }

  // After this, `accum` may be read and written.
  DEVICE void wait_for_mmas() {
    if constexpr (kHopper) {
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < C::kMmaTilesN * kMmaTilesM * 4; ++i) {
        pin(accum[i / 4 / kMmaTilesM][i / 4 % kMmaTilesM][i % 4]);
      }
    }
  }

  template <bool kBoost>
  DEVICE Weights operands_of(const typename Reader<C>::Raw& raw) const {
    Weights weights = reader.decode(raw);
    weights.each([&](u32& pair, int n_tile, int half, int k8) {
      if constexpr (kBoost) pair = multiply_pairs<typename MmaOp::Operand>(pair, Factor::kBoost);
      pair = Decode::scaled(pair, reader.scales_of(raw, n_tile, half, k8));
    });
    return weights;
  }

  // One K block whose scales all have factors. `raw` is its first step's codes and scales.
  template <int kActiveM, bool kBoost>
  DEVICE void add_k_block(const KLoop<C>& loop, typename Reader<C>::Raw raw) {
    const Stage& stage = loop.stage();
    const int steps = loop.steps();
    const auto read_next = [&](int step) {
      if (step + 1 < C::kSteps) raw = reader.next(raw, stage, loop.scales(), step + 1);
    };
#pragma unroll
    for (int first = 0; first < C::kSteps; first += kBatchSteps) {
      // In the largest tile a branch after every step also stops ptxas from hoisting too much.
      const bool may_stop = first > 0 && (first % 2 == 0 || !C::kHasProducer);
      if (kStopsAtK && may_stop && first >= steps) break;
      Weights batch[kBatchSteps];
#pragma unroll
      for (int step = first; step < first + kBatchSteps; ++step) {
        batch[step - first] = operands_of<kBoost>(raw);
        if (!kReadsOperands || step + 1 < first + kBatchSteps) read_next(step);
      }
      multiply<kActiveM>(batch, stage, first);
      if (kReadsOperands) read_next(first + kBatchSteps - 1);
      // The previous K block's last wgmma has now finished.
      if (first == 0) loop.release();
      // Otherwise ptxas hoists the loads of several steps, until the registers run out.
      if constexpr (!kHopper) __syncwarp();
    }
  }

  DEVICE void add_tf32_k_block(const KLoop<C>& loop) {
    const Tf32Stage<C> tf32{
        {reader, loop.producer.operands.weight, loop.work.template origin<C>(loop.k_block)},
        loop.stage(),
        valid_m};
    auto raw = reader.first(loop.stage(), loop.scales());
#pragma unroll 1
    for (int step = 0; step < C::kSteps; ++step) {
      if (step > 0) raw = reader.next(raw, loop.stage(), loop.scales(), step);
      if constexpr (C::kInvariant) {
        Weights fast[1] = {tf32.scaler.fast_part(raw, step)};
        multiply<C::kBlockM>(fast, loop.stage(), step);
        wait_for_mmas();
      }
      tf32.add_step(accum, reader.decode(raw), step);
      wait_for_mmas();
    }
  }

  // Divides out the power of two that moved the weights into the 16-bit type's range (kPrescale in
  // formats/factors.cuh).
  DEVICE void remove_prescale() {
#pragma unroll
    for (int i = 0; i < C::kMmaTilesN * kMmaTilesM * 4; ++i) {
      float& acc = accum[i / 4 / kMmaTilesM][i / 4 % kMmaTilesM][i % 4];
      acc = Decode::without_prescale(acc);
    }
  }

  // The usual loop. It stops at the first K block that is not on the path kOneMultiply. Only this
  // loop is instantiated for several kActiveM, since each instantiation adds much to the compile
  // time.
  template <int kActiveM>
  DEVICE void add_fast_k_blocks(KLoop<C>& loop) {
    if constexpr (kShrinksM && kActiveM >= 32 &&
                  (kActiveM == C::kBlockM || (kActiveM > 64 && C::kMmaTilesN == 1))) {
      constexpr int kShrunkM = shrunk_m(kActiveM);
      if (valid_m <= kShrunkM) return add_fast_k_blocks<kShrunkM>(loop);
    }
#pragma unroll 1
    for (; loop.k_block < loop.end; loop.advance()) {
      loop.wait_full();
      const auto raw = reader.first(loop.stage(), loop.scales());
      if (path_of(loop) != kOneMultiply) break;
      add_k_block<kActiveM, false>(loop, raw);
    }
  }

  DEVICE void add_slow_k_block(KLoop<C>& loop) {
    if constexpr (kMayBoost<Factor> && !C::kInvariant) {
      if (path_of(loop) == kTwoMultiplies) {
        return add_k_block<C::kBlockM, true>(loop, reader.first(loop.stage(), loop.scales()));
      }
    }
    wait_for_mmas();
    loop.release();
    add_tf32_k_block(loop);
  }

  DEVICE void run(KLoop<C>& loop) {
    loop.begin();
    wait_for_mmas();
    if constexpr (Factor::kAlwaysHasFactor) {
      add_fast_k_blocks<C::kBlockM>(loop);
      wait_for_mmas();
      remove_prescale();
    } else if constexpr (Factor::kPrescale == 0 || C::kInvariant) {
#pragma unroll 1
      for (;; loop.advance()) {
        add_fast_k_blocks<C::kBlockM>(loop);
        if (loop.k_block >= loop.end) break;
        add_slow_k_block(loop);
      }
      wait_for_mmas();
      remove_prescale();
    } else {
      // A TF32 K block's result might overflow if it were prescaled. So the prescale is removed at
      // the first such K block, and all later ones take the fallback too.
      add_fast_k_blocks<C::kBlockM>(loop);
      wait_for_mmas();
      remove_prescale();
#pragma unroll 1
      for (; loop.k_block < loop.end; loop.advance()) {
        loop.wait_full();
        add_slow_k_block(loop);
      }
    }
    loop.release();
  }

  // For lane 4g + t: its consecutive channels of token 8 m_tile + 2t + odd.
  DEVICE void get(float (&values)[C::kLaneChannels], int m_tile, int odd) const {
    const auto of_row = [&](int i) { return accum[i / 2][m_tile][i % 2 * 2 + odd]; };
#pragma unroll
    for (int i = 0; i < C::kLaneChannels; ++i) {
      values[i] = reader.flip() ? of_row(i ^ Reader<C>::kFlip) : of_row(i);
    }
  }
};

// The consumers' main loop for W8A8 on sm_90. Nothing needs decoding, so wgmma reads both operands
// from shared memory, and they can swap roles: here x is the A operand and W is B, as in a
// conventional GEMM. A lane then holds two tokens, and promotes (mainloop_a8.cuh) with only their
// two scales, instead of those of a quarter of the tile's tokens. The results have the same bits.
//
// Threads:  the tile is cut into "strips" of 64 tokens, the M of one wgmma, which the warpgroups
//           take round-robin. If there is only one strip, they split its channels instead. In warp
//           w of a warpgroup, lane 4g + t holds tokens 16w + g and 16w + g + 8 of a strip, and
//           channels 2t and 2t + 1 of every eight.
//
//           A warpgroup's wgmmas and its promotion of a strip take turns, and together take about
//           as long as both warpgroups' wgmmas. So any other instruction between them adds to the
//           kernel's time, and the loop is unrolled to read the scales of four K blocks at once.
// Needs:    within a K block, one scale for all the tile's even rows of W, and one for all its odd
//           rows. No split-K.
#pragma once

#include <matmul/gemm/k_loop.cuh>
#include <matmul/mma/mma_8bit.cuh>

template <class C>
struct MainloopSwapped {
  using MmaOp = typename C::MmaOp;
  using Accum = typename MmaOp::Accum;
  using Input = typename C::Input;
  using W = typename C::Weight;
  static constexpr bool kPromotes = C::kPromotes;
  static constexpr int kStripM = kWarpgroupWarps * kMmaRows;
  static constexpr bool kSplitsN = C::kBlockM == kStripM;
  static constexpr int kStrips = kSplitsN ? 1 : C::kBlockM / kStripM / C::kConsumers;
  static constexpr int kWarpgroupN = kSplitsN ? C::kBlockN / C::kConsumers : C::kBlockN;
  static constexpr int kMmaTilesN = kWarpgroupN / kMmaColumns;
  static_assert(C::kRowBytes == kSlabBytes && kWarpgroupN % kWarp == 0);
  using Strip = Accum[kMmaTilesN][4];

  // Whether x or W has a scale that changes from one K block to the next.
  static constexpr bool kHasBlockScales = Input::kHasGroups || W::Scale::kHasGroups;
  // The number of weight scales in a tile's K block. It is 2 with InterleavedHalves
  // (formats/weight.cuh), where even and odd channels come from different groups.
  static constexpr int kParities = W::Scale::kHasGroups && !W::kIsInOrder ? 2 : 1;

  // A strip's partial sums over one K block, and the scales that will promote them.
  struct Pending {
    Strip partials;
    float scales[2][kParities];  // x's times W's
  };
  // Whether there are registers for two Pendings, so that one is promoted while the next is
  // multiplied.
  static constexpr bool kOverlaps = kPromotes && kStrips == 1 && kWarpgroupN <= 64;

  const Input& x;
  const Work& work;
  int warp;
  Strip accum[kStrips] = {};
  float token_scales[kStrips][2] = {};  // per-token ones, for the epilogue

  // These three count from the start of the tile.
  DEVICE int first_channel() const { return kSplitsN ? warp / kWarpgroupWarps * kWarpgroupN : 0; }
  DEVICE int first_token(int strip) const {
    return kSplitsN ? 0 : (strip * C::kConsumers + warp / kWarpgroupWarps) * kStripM;
  }
  DEVICE int token(int strip, int half) const {
    return first_token(strip) + warp % kWarpgroupWarps * kMmaRows + half * 8 + lane_index() / 4;
  }

  template <bool kAccumulates>
  DEVICE void start(Strip& partials, const typename C::Stage& stage, int strip) const {
    constexpr int kRowChunks = kSlabBytes / kChunkBytes, kStepChunks = kStepK / kChunkBytes;
    const u64 x = matrix_descriptor(stage.x) + first_token(strip) * kRowChunks;
    const u64 weights = matrix_descriptor(stage.codes) + first_channel() * kRowChunks;
    wgmma_fence();
    MmaOp::template start_swapped<kAccumulates>(partials, x, weights);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      MmaOp::template start_swapped<true>(partials, x + step * kStepChunks,
                                          weights + step * kStepChunks);
    }
    wgmma_commit();
  }

  DEVICE static void pin_all(Strip& values) {
#pragma unroll
    for (int i = 0; i < 4 * kMmaTilesN; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  // `of_tokens` are the scales of the lane's two tokens, and `of_weights` is in shared memory.
  DEVICE void start_strip(Pending& pending, const KLoop<C>& loop, int strip,
                          const Words<2> of_tokens, const float (&of_weights)[2]) {
    const auto weight_scales = reinterpret_cast<const Words<kParities>&>(of_weights);
    start<!kPromotes>(kPromotes ? pending.partials : accum[strip], loop.stage(), strip);
#pragma unroll
    for (int i = 0; i < 2 * kParities; ++i) {
      const float of_token = float_of(of_tokens.word[i % 2]);
      const float of_weight = float_of(weight_scales.word[i / 2]);
      pending.scales[i % 2][i / 2] = !Input::kHasGroups      ? of_weight
                                     : !W::Scale::kHasGroups ? of_token
                                                             : exact_mul(of_token, of_weight);
    }
  }

  // Promotes a strip, after its wgmmas have finished.
  DEVICE void finish_strip(Pending& pending, int strip) {
    if constexpr (kPromotes) {
      pin_all(pending.partials);
#pragma unroll
      for (int i = 0; i < 4 * kMmaTilesN; ++i) {
        float& acc = accum[strip][i / 4][i % 4];
        const float product = pending.partials[i / 4][i % 4];
        acc = kHasBlockScales ? exact_fma(product, pending.scales[i % 4 / 2][i % kParities], acc)
                              : exact_add(product, acc);
      }
    }
    pin_all(accum[strip]);
  }

  // Adds one K block, or all four of a SwappedScales.
  template <int kUsedStrips, int kKBlocks>
  DEVICE void add_k_blocks(KLoop<C>& loop) {
    const u32 first = kKBlocks == 1 ? u32(loop.k_block) % kScaleKBlocks : 0;
    loop.state.advance_scales(first);
    const auto& stored = loop.shared.scales[loop.state.scales];
    loop.wait_full();
    Words<kKBlocks> of_tokens[kStrips][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kUsedStrips * Input::kHasGroups; ++i) {
      const float& own = stored.tokens[token(i / 2, i % 2)][first];
      of_tokens[i / 2][i % 2] = reinterpret_cast<const Words<kKBlocks>&>(own);
    }
    const auto start_at = [&](Pending& pending, int i, int strip) {
      start_strip(pending, loop, strip, {of_tokens[strip][0].word[i], of_tokens[strip][1].word[i]},
                  stored.weights[first + i]);
    };

    if constexpr (kOverlaps && kUsedStrips > 0) {
      Pending pending[2];
      start_at(pending[0], 0, 0);
#pragma unroll
      for (int i = 0; i < kKBlocks; ++i) {
        loop.advance();
        if (i + 1 < kKBlocks) {
          loop.wait_full();
          start_at(pending[(i + 1) % 2], i + 1, 0);
          wgmma_wait<1>();
        } else {
          wgmma_wait<0>();
        }
        loop.release();
        finish_strip(pending[i % 2], 0);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kKBlocks; ++i) {
        if (i > 0) loop.wait_full();
        Pending pending;
#pragma unroll
        for (int strip = 0; strip < kUsedStrips; ++strip) {
          if (strip > 0) finish_strip(pending, strip - 1);
          start_at(pending, i, strip);
          wgmma_wait<0>();
        }
        loop.advance();
        loop.release();
        if constexpr (kUsedStrips > 0) finish_strip(pending, kUsedStrips - 1);
      }
    }
  }

  // The number of strips that have tokens is a template argument, since a branch inside the loop
  // would delay each wgmma.
  template <int kUsedStrips>
  DEVICE void add_all(KLoop<C>& loop) {
    if constexpr (kUsedStrips > 0) {
      if (first_token(kUsedStrips - 1) >= work.tokens.count) return add_all<kUsedStrips - 1>(loop);
    }
    if constexpr (kUsedStrips == kStrips) {
#pragma unroll 1
      while (loop.k_block + kScaleKBlocks <= loop.end) {
        add_k_blocks<kStrips, kScaleKBlocks>(loop);
      }
    }
#pragma unroll 1
    while (loop.k_block < loop.end) {
      add_k_blocks<kUsedStrips, 1>(loop);
    }
  }

  DEVICE void run(KLoop<C>& loop) {
    if (loop.end == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int present = min(token(i / 2, i % 2), work.tokens.count - 1);
      if (Input::kScalesInEpilogue)
        token_scales[i / 2][i % 2] = x.scale(work.tokens.first, 0, present);
    }
    add_all<kStrips>(loop);
  }

  // For lane 4g + t: channel 8 n_tile + 2t + odd of token(strip, half).
  DEVICE float get(int strip, int half, int n_tile, int odd) const {
    const float acc = float(accum[strip][n_tile][2 * half + odd]);
    return Input::kScalesInEpilogue ? exact_mul(acc, token_scales[strip][half]) : acc;
  }
};

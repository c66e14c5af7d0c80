// The consumers' main loop for W8A8 on sm_90. Nothing needs decoding, so wgmma reads both operands
// from shared memory, and they can swap roles: here x is the A operand and W is B, as in a
// conventional GEMM. A lane then holds two tokens, and promotes (mainloop_a8.cuh) with only their
// two scales, instead of those of a quarter of the tile's tokens. The results have the same bits.
//
// Threads:  the tile is cut into "strips" of 64 tokens, the M of one wgmma, which the warpgroups
//           take round-robin. If there is only one strip, they split its channels instead. In warp
//           w of a warpgroup, lane 4g + t holds tokens 16w + g and 16w + g + 8 of a strip, and
//           channels 2t and 2t + 1 of every eight.
// Needs:    within a K block, one scale for all the tile's even rows of W, and one for all its odd
//           rows. No split-K.
#pragma once

#include <matmul/gemm/k_loop.cuh>
#include <matmul/gemm/ping_pong.cuh>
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

  // The consumers load their own scales, which costs about 3% of a large GEMM's time. A token's
  // scales are contiguous along K, so a load for a single K block would touch a cache line for each
  // token. Instead the four lanes that share a token load the scales of four K blocks, one each.
  static constexpr int kFetchedKBlocks = 4;
  struct Fetched {
    float of_tokens[kStrips][2];
    float of_weights[kParities];
  };

  // A strip's partial sums over one K block, and the scales that will promote them.
  struct Pending {
    Strip partials;
    float scales[2][kParities];
  };
  // Whether there are registers for two Pendings, so that one is promoted while the next is
  // multiplied.
  static constexpr bool kOverlaps = kPromotes && kStrips == 1 && kWarpgroupN <= 64;

  const Input& x;
  const W& weight;
  const Work& work;
  int warp;
  Strip accum[kStrips] = {};
  float token_scales[kStrips][2] = {};  // per-token ones, for the epilogue
  float scales[kStrips][2][kParities];  // x's times W's, for this lane's K block of the four

  DEVICE PingPong<C> ping_pong() const { return {warp}; }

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
    ping_pong().wait();
    wgmma_fence();
    MmaOp::template start_swapped<kAccumulates>(partials, x, weights);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      MmaOp::template start_swapped<true>(partials, x + step * kStepChunks,
                                          weights + step * kStepChunks);
    }
    ping_pong().pass_on();
    wgmma_commit();
  }

  DEVICE static void pin_all(Strip& values) {
#pragma unroll
    for (int i = 0; i < 4 * kMmaTilesN; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  // The index is clamped to the tile's last token.
  DEVICE float token_scale(int strip, int half, int k_block) const {
    return x.scale(work.tokens.first, k_block * C::kBlockK,
                   min(token(strip, half), work.tokens.count - 1));
  }

  DEVICE float weight_scale(int parity, int k_block) const {
    if constexpr (W::Scale::kHasGroups) {
      const TileOrigin at = work.origin<C>(k_block);
      const i64 index = weight.scale_index(at.expert, at.row + parity, at.column);
      return W::Scale::Encoding::decode(weight.scales.values[index]);
    } else {
      return 1.0f;
    }
  }

  DEVICE Fetched fetch(int first_k_block) const {
    const int k_block = min(first_k_block + lane_index() % kFetchedKBlocks, work.end_k_block - 1);
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      fetched.of_tokens[i / 2][i % 2] =
          Input::kHasGroups ? token_scale(i / 2, i % 2, k_block) : 1.0f;
    }
#pragma unroll
    for (int parity = 0; parity < kParities; ++parity) {
      fetched.of_weights[parity] = weight_scale(parity, k_block);
    }
    return fetched;
  }

  DEVICE void combine_scales(const Fetched& fetched) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
      for (int parity = 0; parity < kParities; ++parity) {
        scales[i / 2][i % 2][parity] =
            exact_mul(fetched.of_tokens[i / 2][i % 2], fetched.of_weights[parity]);
      }
    }
  }

  DEVICE void start_strip(Pending& pending, const KLoop<C>& loop, int strip) {
    start<!kPromotes>(kPromotes ? pending.partials : accum[strip], loop.stage(), strip);
    const int holder = lane_index() / 4 * 4 + u32(loop.k_block) % kFetchedKBlocks;
#pragma unroll
    for (int i = 0; i < 2 * kParities; ++i) {
      const float& held = scales[strip][i % 2][i / 2];
      pending.scales[i % 2][i / 2] = kHasBlockScales ? __shfl_sync(kAllLanes, held, holder) : 1.0f;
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

  // The next kFetchedKBlocks K blocks, each promoted while the following one is multiplied.
  DEVICE void add_overlapped_k_blocks(KLoop<C>& loop) {
    Pending pending[2];
    loop.wait_full();
    start_strip(pending[0], loop, 0);
#pragma unroll
    for (int i = 0; i < kFetchedKBlocks; ++i) {
      loop.advance();
      if (i + 1 < kFetchedKBlocks) {
        loop.wait_full();
        start_strip(pending[(i + 1) % 2], loop, 0);
        wgmma_wait<1>();
      } else {
        wgmma_wait<0>();
      }
      loop.release();
      finish_strip(pending[i % 2], 0);
    }
  }

  // Runs the K blocks up to `end`. The number of strips that have tokens is a template argument,
  // since a branch inside the loop would delay each wgmma.
  template <int kUsedStrips>
  DEVICE void add_k_blocks(KLoop<C>& loop, int end) {
    if constexpr (kUsedStrips > 0) {
      if (first_token(kUsedStrips - 1) >= work.tokens.count) {
        return add_k_blocks<kUsedStrips - 1>(loop, end);
      }
    }
    if constexpr (kOverlaps && kUsedStrips > 0) {
#pragma unroll 1
      while (loop.k_block + kFetchedKBlocks <= end) {
        add_overlapped_k_blocks(loop);
      }
    }
#pragma unroll 1
    while (loop.k_block < end) {
      loop.wait_full();
#pragma unroll
      for (int strip = 0; strip < kUsedStrips; ++strip) {
        Pending pending;
        start_strip(pending, loop, strip);
        wgmma_wait<0>();
        finish_strip(pending, strip);
      }
      // Empty strips still take their ping-pong turns, or the other warpgroup would wait forever.
#pragma unroll
      for (int strip = kUsedStrips; strip < kStrips; ++strip) {
        ping_pong().wait();
        ping_pong().pass_on();
      }
      loop.advance();
      loop.release();
    }
  }

  DEVICE void run(KLoop<C>& loop) {
    if (loop.end == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      if (Input::kScalesInEpilogue) token_scales[i / 2][i % 2] = token_scale(i / 2, i % 2, 0);
    }
    if (!kHasBlockScales) return add_k_blocks<kStrips>(loop, loop.end);
    Fetched upcoming = fetch(0);
#pragma unroll 1
    while (loop.k_block < loop.end) {
      combine_scales(upcoming);
      upcoming = fetch(loop.k_block + kFetchedKBlocks);
      add_k_blocks<kStrips>(loop, min(loop.k_block + kFetchedKBlocks, loop.end));
    }
  }

  // For lane 4g + t: channel 8 n_tile + 2t + odd of token(strip, half).
  DEVICE float get(int strip, int half, int n_tile, int odd) const {
    const float acc = float(accum[strip][n_tile][2 * half + odd]);
    return Input::kScalesInEpilogue ? exact_mul(acc, token_scales[strip][half]) : acc;
  }
};

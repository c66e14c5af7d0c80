// The multiplying side of tiled.cu on sm_90, where x and W are both 8-bit codes. Nothing needs
// decoding, so wgmma reads both from shared memory, and they can change places: tokens are its rows
// and outputs its columns. A lane then promotes with the scales of two tokens, where in
// byte_multiplier.cuh it loads those of a quarter of the tile, at every stage. The sums have the
// same bits either way.
//
// Threads:  two warpgroups take blocks of 64 tokens in turn, or half the outputs each if the tile
//           has one block. In warp w of a group, lane 4g + t holds tokens 16w + g and 16w + g + 8
//           of a block, for outputs 2t and 2t + 1 of every eight.
// Needs:    within a stage, one scale for all the even rows of W and one for the odd. No split.
#pragma once

#include <matmul/mma/bytes.cuh>
#include <matmul/tiled/walk.cuh>

template <class C>
struct SwappedMultiplier {
  using M = typename C::Instruction;
  using Sum = typename M::Sum;
  using Input = typename C::Input;
  static constexpr bool kPromotes = kSame<Sum, float>;
  static constexpr int kBlockTokens = kGroupWarps * kTileRows;
  static constexpr bool kHalvesOutputs = C::kTokens == kBlockTokens;
  static constexpr int kBlocks = kHalvesOutputs ? 1 : C::kTokens / kBlockTokens / C::kGroups;
  static constexpr int kOutputs = kHalvesOutputs ? C::kOutputs / C::kGroups : C::kOutputs;
  static constexpr int kOctets = kOutputs / kOctet;
  static_assert(C::kGroups == 2 && C::kTiles == 1 && C::kRowBytes == kSlabBytes);
  using Block = Sum[kOctets][4];

  // Scales of x lie along its rows, so a load for one stage would touch a cache line for each
  // token. The four lanes that share a token fetch four stages' scales instead.
  static constexpr int kFetchedStages = 4;
  using TokenScales = float[kBlocks][2];

  const Input& x;
  const Work& work;
  int warp;
  Block sums[kBlocks] = {};
  TokenScales token_scales = {};

  // All within the tile.
  DEVICE int first_output() const { return kHalvesOutputs ? warp / kGroupWarps * kOutputs : 0; }
  DEVICE int first_token(int block) const {
    return kHalvesOutputs ? 0 : (block * C::kGroups + warp / kGroupWarps) * kBlockTokens;
  }
  DEVICE int token(int block, int half) const {
    return first_token(block) + warp % kGroupWarps * kTileRows + half * 8 + lane_index() / 4;
  }

  template <bool kAdds>
  DEVICE void start(Block& products, const typename C::Stage& stage, int block) const {
    constexpr int kRowChunks = kSlabBytes / kChunkBytes, kStepChunks = kStepDepth / kChunkBytes;
    const u64 x = describe_matrix(stage.x) + first_token(block) * kRowChunks;
    const u64 weights = describe_matrix(stage.codes) + first_output() * kRowChunks;
    wgmma_fence();
    M::template start_swapped<kAdds>(products, x, weights);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      M::template start_swapped<true>(products, x + step * kStepChunks,
                                      weights + step * kStepChunks);
    }
    wgmma_commit();
  }

  DEVICE static void pin_all(Block& values) {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  DEVICE void fetch(TokenScales& scales, int first_stage) const {
    const int stage = min(first_stage + lane_index() % kFetchedStages, work.end_stage - 1);
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int below = min(token(i / 2, i % 2), work.tokens.count - 1);
      scales[i / 2][i % 2] = x.scale(work.tokens.first, stage * C::kDepth, below);
    }
  }

  // One of the scales for this stage, or 1.
  DEVICE float token_scale(const Walk<C>& walk, int block, int half) const {
    const int holder = lane_index() / 4 * 4 + u32(walk.index) % kFetchedStages;
    return Input::kHasGroups ? __shfl_sync(kAllLanes, token_scales[block][half], holder) : 1.0f;
  }

  DEVICE void add_block(const Walk<C>& walk, int block, const SwappedScales& of_weights) {
    float of_tokens[2] = {token_scale(walk, block, 0), token_scale(walk, block, 1)};
    Block products;
    start<!kPromotes>(kPromotes ? products : sums[block], walk.stage(), block);
    wgmma_wait<0>();
    if constexpr (kPromotes) {
      pin_all(products);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float factor = C::Weight::Scale::kHasGroups
                                 ? exact_mul(of_tokens[i / 2], of_weights.rows[i % 2])
                                 : of_tokens[i / 2];
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          sums[block][octet][i] = exact_fma(products[octet][i], factor, sums[block][octet][i]);
        }
      }
    }
    pin_all(sums[block]);
  }

  DEVICE void add_stages(Walk<C>& walk, int end) {
#pragma unroll 1
    while (walk.index < end) {
      walk.await_stage();
      const SwappedScales of_weights = walk.scales();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (first_token(block) < work.tokens.count) add_block(walk, block, of_weights);
      }
      walk.advance();
      walk.release();
    }
  }

  // The next scales are on their way while these stages are multiplied.
  DEVICE void add_stages_by_fetches(Walk<C>& walk) {
#pragma unroll 1
    while (walk.index < walk.end) {
      TokenScales upcoming;
      fetch(upcoming, walk.index + kFetchedStages);
      add_stages(walk, min(walk.index + kFetchedStages, walk.end));
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        token_scales[i / 2][i % 2] = upcoming[i / 2][i % 2];
      }
    }
  }

  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, int depth) {
    Walk<C> walk{shared, cursor, 0, work.end_stage, depth};
    if (walk.end == 0) return;
    fetch(token_scales, 0);
    if constexpr (Input::kHasGroups) {
      add_stages_by_fetches(walk);
    } else {
      add_stages(walk, walk.end);
    }
  }

  // For output 8 octet + 2t + odd.
  DEVICE float get(int block, int half, int octet, int odd) const {
    const float sum = float(sums[block][octet][2 * half + odd]);
    return Input::kScalesSums ? exact_mul(sum, token_scales[block][half]) : sum;
  }
};

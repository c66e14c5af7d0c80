// The multiplying side of tiled.cu on sm_90, where x and W are both 8-bit codes. Nothing needs
// decoding, so wgmma reads both from shared memory, and they can change places: tokens are its rows
// and outputs its columns. A lane then promotes with the scales of two tokens, where in
// byte_multiplier.cuh it needs those of a quarter of the tile. The sums have the same bits.
//
// Threads:  two warpgroups take blocks of 64 tokens in turn, or half the outputs each if the tile
//           has one block. In warp w of a group, lane 4g + t holds tokens 16w + g and 16w + g + 8
//           of a block, for outputs 2t and 2t + 1 of every eight.
// Needs:    within a stage, one scale for all the even rows of W and one for the odd. No split.
#pragma once

#include <matmul/mma/bytes.cuh>
#include <matmul/tiled/turns.cuh>
#include <matmul/tiled/walk.cuh>

template <class C>
struct SwappedMultiplier {
  using M = typename C::Instruction;
  using Sum = typename M::Sum;
  using Input = typename C::Input;
  using W = typename C::Weight;
  static constexpr bool kPromotes = kSame<Sum, float>;
  static constexpr int kBlockTokens = kGroupWarps * kTileRows;
  static constexpr bool kHalvesOutputs = C::kTokens == kBlockTokens;
  static constexpr int kBlocks = kHalvesOutputs ? 1 : C::kTokens / kBlockTokens / C::kGroups;
  static constexpr int kOutputs = kHalvesOutputs ? C::kOutputs / C::kGroups : C::kOutputs;
  static constexpr int kOctets = kOutputs / kOctet;
  static_assert(C::kGroups == 2 && C::kTiles == 1 && C::kSharers == 1 &&
                C::kRowBytes == kSlabBytes);
  using Block = Sum[kOctets][4];

  static constexpr bool kHasFactors = Input::kHasGroups || W::Scale::kHasGroups;
  static constexpr int kParities = W::Scale::kHasGroups && !W::kIsInOrder ? 2 : 1;

  // Scales lie along their rows, so a load for one stage would touch a cache line for each token.
  // The four lanes that share a token fetch the scales of four stages instead, one each.
  static constexpr int kFetchedStages = 4;
  struct Fetched {
    float of_tokens[kBlocks][2];
    float of_weights[kParities];
  };

  const Input& x;
  const W& weight;
  const Work& work;
  int warp;
  Block sums[kBlocks] = {};
  float token_scales[kBlocks][2] = {};   // that go on the finished sums
  float factors[kBlocks][2][kParities];  // of the products, in this lane's stage of the four

  DEVICE Turns<C> turns() const { return {warp}; }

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
    turns().await();
    wgmma_fence();
    M::template start_swapped<kAdds>(products, x, weights);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      M::template start_swapped<true>(products, x + step * kStepChunks,
                                      weights + step * kStepChunks);
    }
    turns().hand_over();
    wgmma_commit();
  }

  DEVICE static void pin_all(Block& values) {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  // Past the tile's tokens, the last one's scale stands in.
  DEVICE float token_scale(int block, int half, int stage) const {
    return x.scale(work.tokens.first, stage * C::kDepth,
                   min(token(block, half), work.tokens.count - 1));
  }

  DEVICE float weight_scale(int parity, int stage) const {
    if constexpr (W::Scale::kHasGroups) {
      const Corner at = work.corner<C>(stage);
      const i64 index = weight.scale_index(at.expert, at.row + parity, at.column);
      return W::Scale::Encoding::decode(weight.scales.values[index]);
    } else {
      return 1.0f;
    }
  }

  DEVICE Fetched fetch(int first_stage) const {
    const int stage = min(first_stage + lane_index() % kFetchedStages, work.end_stage - 1);
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      fetched.of_tokens[i / 2][i % 2] = Input::kHasGroups ? token_scale(i / 2, i % 2, stage) : 1.0f;
    }
#pragma unroll
    for (int parity = 0; parity < kParities; ++parity) {
      fetched.of_weights[parity] = weight_scale(parity, stage);
    }
    return fetched;
  }

  DEVICE void make_factors(const Fetched& fetched) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
#pragma unroll
      for (int parity = 0; parity < kParities; ++parity) {
        factors[i / 2][i % 2][parity] =
            exact_mul(fetched.of_tokens[i / 2][i % 2], fetched.of_weights[parity]);
      }
    }
  }

  DEVICE void add_block(const Walk<C>& walk, int block) {
    Block products;
    start<!kPromotes>(kPromotes ? products : sums[block], walk.stage(), block);
    const int holder = lane_index() / 4 * 4 + u32(walk.index) % kFetchedStages;
    float own[2][kParities];
#pragma unroll
    for (int i = 0; i < 2 * kParities; ++i) {
      const float& held = factors[block][i % 2][i / 2];
      own[i % 2][i / 2] = kHasFactors ? __shfl_sync(kAllLanes, held, holder) : 1.0f;
    }
    wgmma_wait<0>();
    if constexpr (kPromotes) {
      pin_all(products);
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        float& sum = sums[block][i / 4][i % 4];
        const float product = products[i / 4][i % 4];
        sum = kHasFactors ? exact_fma(product, own[i % 4 / 2][i % kParities], sum)
                          : exact_add(product, sum);
      }
    }
    pin_all(sums[block]);
  }

  // Blocks with no tokens are left out here, since a branch in the loop would delay each product.
  template <int kUsedBlocks>
  DEVICE void add_stages(Walk<C>& walk, int end) {
    if constexpr (kUsedBlocks > 0) {
      if (first_token(kUsedBlocks - 1) >= work.tokens.count) {
        return add_stages<kUsedBlocks - 1>(walk, end);
      }
    }
#pragma unroll 1
    while (walk.index < end) {
      walk.await_stage();
#pragma unroll
      for (int block = 0; block < kUsedBlocks; ++block) {
        add_block(walk, block);
      }
#pragma unroll
      for (int block = kUsedBlocks; block < kBlocks; ++block) {
        turns().await();
        turns().hand_over();
      }
      walk.advance();
      walk.release();
    }
  }

  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, int depth) {
    Walk<C> walk{shared, cursor, 0, work.end_stage, depth};
    if (walk.end == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      if (Input::kScalesSums) token_scales[i / 2][i % 2] = token_scale(i / 2, i % 2, 0);
    }
    if (!kHasFactors) return add_stages<kBlocks>(walk, walk.end);
    Fetched upcoming = fetch(0);
#pragma unroll 1
    while (walk.index < walk.end) {
      make_factors(upcoming);
      upcoming = fetch(walk.index + kFetchedStages);
      add_stages<kBlocks>(walk, min(walk.index + kFetchedStages, walk.end));
    }
  }

  // For output 8 octet + 2t + odd.
  DEVICE float get(int block, int half, int octet, int odd) const {
    const float sum = float(sums[block][octet][2 * half + odd]);
    return Input::kScalesSums ? exact_mul(sum, token_scales[block][half]) : sum;
  }
};

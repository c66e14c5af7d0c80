// A few pairs need no sorting kernel. One warp of every block deals them into the same groups, each
// of up to kTokens pairs of one expert.
#pragma once

#include <matmul/experts/indices.cuh>

struct UnsortedPairs {
  static constexpr int kBatches = 4;  // of a pair for each lane
  static constexpr int kMost = kBatches * kWarp;

  Indices indices;
  u32 per_slot;  // 2^16 over the slots that share a row of x, rounded up

  DEVICE int x_row(int pair) const { return pair * per_slot >> 16; }
};

template <int kTokens>
struct Groups {
  using LaneExperts = int[UnsortedPairs::kBatches];

  struct alignas(kTokens) Members {
    i8 pairs[kTokens];  // negative for a missing token
  };

  // How far an expert has got.
  struct alignas(2) Progress {
    u8 pairs;
    u8 last_group;
  };

  int count;
  u16 experts[UnsortedPairs::kMost];
  Members members[UnsortedPairs::kMost];
  Progress progress[kMostExperts + 1];

  // Each kTokens-th pair of an expert opens a group. Gives the number opened.
  DEVICE int deal_batch(int pair, int expert, bool is_pair, int groups_before) {
    const u32 up_to_here = kAllLanes >> (kWarp - 1 - lane_index());
    const u32 peers = __match_any_sync(kAllLanes, is_pair ? expert : -1);
    const Progress before = progress[expert];
    const int rank = before.pairs + __popc(peers & up_to_here) - 1;
    const int token = u32(rank) % kTokens;
    const u32 openers = __ballot_sync(kAllLanes, is_pair && token == 0);
    const u32 own_openers = openers & peers & up_to_here;
    const int group =
        own_openers ? groups_before + __popc(openers << __clz(own_openers)) - 1 : before.last_group;
    __syncwarp();
    if (is_pair) {
      members[group].pairs[token] = pair;
      if (token == 0) experts[group] = expert;
      if ((peers & ~up_to_here) == 0) progress[expert] = {u8(rank + 1), u8(group)};
    }
    __syncwarp();
    return __popc(openers);
  }

  DEVICE void deal(const LaneExperts& lane_experts, int pairs) {
    Members nobody;
#pragma unroll
    for (i8& pair : nobody.pairs) {
      pair = -1;
    }
#pragma unroll
    for (int batch = 0; batch < UnsortedPairs::kBatches; ++batch) {
      members[batch * kWarp + lane_index()] = nobody;
      progress[lane_experts[batch]] = {};
    }
    __syncwarp();
    int groups = 0;
#pragma unroll
    for (int batch = 0; batch < UnsortedPairs::kBatches; ++batch) {
      if (batch * kWarp >= pairs) break;
      const int pair = batch * kWarp + lane_index();
      groups += deal_batch(pair, lane_experts[batch], pair < pairs, groups);
    }
    if (lane_index() == 0) count = groups;
    __syncwarp();
  }

  // Stands for await_inputs. The kernel before this one has usually written the indices by now, so
  // the groups are dealt from a guess while it drains, and again only if the guess was wrong.
  template <class OnGuess>
  DEVICE void deal_early(const Indices& indices, OnGuess on_guess) {
    const auto pair = [&](int batch) {
      return min(batch * kWarp + lane_index(), indices.pairs - 1);
    };
    LaneExperts lane_experts;
#pragma unroll
    for (int batch = 0; batch < UnsortedPairs::kBatches; ++batch) {
      lane_experts[batch] = indices.guess_expert_of(pair(batch));
    }
    deal(lane_experts, indices.pairs);
    on_guess();
    await_inputs();
    bool is_wrong = false;
#pragma unroll
    for (int batch = 0; batch < UnsortedPairs::kBatches; ++batch) {
      const int expert = indices.expert_of(pair(batch));
      is_wrong |= expert != lane_experts[batch];
      lane_experts[batch] = expert;
    }
    __syncwarp();
    if (__ballot_sync(kAllLanes, is_wrong)) deal(lane_experts, indices.pairs);
  }
};

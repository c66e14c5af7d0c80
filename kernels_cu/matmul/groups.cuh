// So few pairs need no sorting: every block finds the same groups of up to kTokens of one expert.
// One warp does so, and its lanes have two pairs each.
#pragma once

#include <matmul/experts.cuh>

struct UnsortedPairs {
  static constexpr int kMost = 2 * kWarp;

  Indices indices;
  Divider slots;  // that share a row of x
};

template <int kTokens>
struct Groups {
  int count;
  int experts[UnsortedPairs::kMost];
  i8 x_rows[UnsortedPairs::kMost][kTokens];  // negative for a missing token
  i8 y_rows[UnsortedPairs::kMost][kTokens];

  // Each kTokens-th pair of an expert starts a group.
  DEVICE void find(const UnsortedPairs& pairs, const int (&expert)[2]) {
    const int total = pairs.indices.pairs;
    const int pair[2] = {lane_index(), kWarp + lane_index()};
    int rank[2] = {}, leader[2] = {};
    for (int other = 0; other < total; ++other) {
      const int theirs =
          __shfl_sync(kAllLanes, other < kWarp ? expert[0] : expert[1], other % kWarp);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (theirs != expert[i] || other > pair[i]) continue;
        if (rank[i]++ % kTokens == 0) leader[i] = other;
      }
    }
    const auto leads = [&](int i) { return __ballot_sync(kAllLanes, leader[i] == pair[i]); };
    const u64 leaders = leads(0) | u64(leads(1)) << kWarp;
    if (lane_index() == 0) count = __popcll(leaders);
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      x_rows[pair[i / kTokens]][i % kTokens] = y_rows[pair[i / kTokens]][i % kTokens] = -1;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair[i] >= total) continue;
      const int group = __popcll(leaders & ((u64(1) << leader[i]) - 1));
      const int token = u32(rank[i] - 1) % kTokens;
      if (token == 0) experts[group] = expert[i];
      x_rows[group][token] = pairs.slots.quotient(pair[i]);
      y_rows[group][token] = pair[i];
    }
    __syncwarp();
  }

  // Stands for await_inputs. The kernel before this one has usually written the indices by now, so
  // the groups are found from a guess while it drains, and again only if the guess was wrong.
  template <class OnGuess>
  DEVICE void find_early(const UnsortedPairs& pairs, OnGuess on_guess) {
    const Indices& indices = pairs.indices;
    const auto pair = [&](int i) { return min(i * kWarp + lane_index(), indices.pairs - 1); };
    const int guess[2] = {indices.guess_expert_of(pair(0)), indices.guess_expert_of(pair(1))};
    find(pairs, guess);
    on_guess();
    await_inputs();
    const int expert[2] = {indices.expert_of(pair(0)), indices.expert_of(pair(1))};
    const bool is_wrong = expert[0] != guess[0] || expert[1] != guess[1];
    __syncwarp();
    if (__ballot_sync(kAllLanes, is_wrong)) find(pairs, expert);
  }
};

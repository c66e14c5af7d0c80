// How tokens are sent to experts. A pair is a token and one of its slots, numbered in C order.
#pragma once

#include <common/types.cuh>

constexpr int kMostExperts = 1024;

// int32, uint32 or int64, read as words.
struct Indices {
  const u32* words;
  bool is_wide;
  int pairs;
  int experts;

  // A skipped pair gets the number one past the last expert.
  DEVICE int expert_of(int pair) const {
    const u32* index = words + (i64(pair) << is_wide);
    const u32 high = is_wide ? index[1] : 0;
    return min(high ? u32(experts) : index[0], u32(experts));
  }
};

// A run of the sorted pairs, all for one expert, and no longer than a tile.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int count;
};

// How tokens are sent to experts. A pair is a token and one of its slots, numbered in C order.
#pragma once

#include <common/ptx/memory.cuh>

constexpr int kMostExperts = 1024;

// A value that is the same in all lanes. Told so, the compiler keeps it in a register of the
// warp's.
DEVICE int uniform(int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// int32, uint32 or int64, read as words.
struct Indices {
  const u32* words;
  bool is_wide;
  int pairs;
  int experts;

  // A skipped pair gets the number one past the last expert.
  DEVICE int expert_of(int pair) const {
    const u32* index = words + (i64(pair) << is_wide);
    const u32 low = index[0], high = index[is_wide];
    return min(low | (is_wide & (high != 0) ? ~0u : 0), u32(experts));
  }

  // May come before await_inputs.
  DEVICE int guess_expert_of(int pair) const {
    return min(peek(words + (i64(pair) << is_wide)), u32(experts));
  }
};

// The next narrower product, for tiles that are far from full.
DEVICE constexpr int narrow_width(int width) {
  return (width + 16) / 32 * 16;
}

// A run of the sorted pairs, all for one expert, and no longer than a tile.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int count;
};

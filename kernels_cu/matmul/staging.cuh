// A warp's next steps of x, on their way through shared memory to stream.cuh.
//
// There a lane wants a whole block of one token, so loads from global memory are 64 bytes apart and
// cost four times their size. Copies run along the rows instead, and need no registers meanwhile.
#pragma once

#include <common/ptx/async_copy.cuh>

constexpr int kStepBlocks = 4;
constexpr int kBlockWords = 4;  // of codes; and vectors of x
constexpr int kStepVectors = kStepBlocks * kBlockWords;

// In place of a Staging: x goes straight to registers.
struct Unstaged {};

template <int kTokens>
struct Staging {
  using Ring = Words<4>[2][kTokens * kStepVectors];

  Ring& ring;
  const Words<4>* x;
  int tokens;
  int blocks;

  // Swizzled, so that eight lanes share no bank whether they copy or read.
  DEVICE static u32 place(u32 token, u32 vector) {
    return token * kStepVectors + (vector ^ vector / 8 * 2 ^ token % 2);
  }

  // The step that has `blocks_left` to the end of K, with zeros for what x does not have.
  DEVICE void start(int slot, int blocks_left) const {
    const int vector = lane_index() % kStepVectors, first = lane_index() / kStepVectors;
    const int block = blocks - blocks_left;
    const bool in_row = vector / kBlockWords < blocks_left;
    const Words<4>* source = x + (i64(first) * blocks + block) * kBlockWords + vector;
    Words<4>* target = ring[slot] + place(first, vector);
#pragma unroll
    for (int token = 0; token < kTokens; token += kWarp / kStepVectors) {
      const bool present = in_row && first + token < tokens;
      copy_async(target + token * kStepVectors,
                 present ? source + i64(token) * blocks * kBlockWords : x, present);
    }
  }

  // Of the block that lane 4g + t takes: block t of token 8 octet + g.
  DEVICE Words<4> read(int slot, int octet, int word) const {
    const u32 first = place(lane_index() / kStepBlocks, lane_index() % kStepBlocks * kBlockWords);
    return ring[slot][8 * octet * kStepVectors + (first ^ word)];
  }
};

// The slow product, for weights that a 16-bit type cannot hold. They are scaled in float32, and
// multiplied as TF32, which has float16's precision and float32's range.
//
// Even that range ends before the scales' does. So the very small and the very large scales each
// take a pass of their own, moved toward 1, and its sums are moved back.
#pragma once

#include <common/ptx/exact.cuh>
#include <common/vector.cuh>
#include <matmul/mma/mma.cuh>

// Registers take no run-time index.
DEVICE u32 word_at(Words<4> words, int index) {
  return index < 2 ? (index == 0 ? words.word[0] : words.word[1])
                   : (index == 2 ? words.word[2] : words.word[3]);
}

// Depths 2t and 2t + 1 of rows g and g + 8, for lane 4g + t.
template <class T>
struct WidePairs {
  static constexpr int kFarExponent = 90;
  static constexpr int kMove = 60;

  u32 elements[2];     // a pair for each row
  float scales[2][2];  // by row and depth

  // -1 for very small, 1 for very large or NaN, and 0 otherwise.
  DEVICE static int size_of(float scale) {
    const u32 magnitude = bits_of(scale) & kMagnitudeBits;
    if (magnitude > bits_of(power_of_two(kFarExponent))) return 1;
    return magnitude != 0 && magnitude < bits_of(power_of_two(-kFarExponent)) ? -1 : 0;
  }

  struct Pass {
    u32 weights[4];
    float back;

    // `x` is the same two depths of token g.
    DEVICE void add_to(float (&sums)[4], u32 x) const {
      float products[4] = {};
      mma_16x8x8_tf32(products, weights,
                      {bits_of(first_of_pair<T>(x)), bits_of(second_of_pair<T>(x))});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = exact_fma(products[i], back, sums[i]);
      }
    }
  };

  // Calls visit(pass) for each size of scale that the warp has.
  template <class Visit>
  DEVICE void each_pass(Visit visit) const {
#pragma unroll 1
    for (int size = -1; size <= 1; ++size) {
      Pass pass{{}, power_of_two(size * kMove)};
      bool is_needed = false;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = scales[i % 2][i / 2];
        if (size_of(scale) != size) continue;
        is_needed = true;
        const u32 pair = elements[i % 2];
        const float element = i / 2 ? second_of_pair<T>(pair) : first_of_pair<T>(pair);
        pass.weights[i] =
            to_tf32(exact_mul(element, exact_mul(scale, power_of_two(-size * kMove))));
      }
      if (__ballot_sync(kAllLanes, is_needed)) visit(pass);
    }
  }
};

// The fallback for weights that the 16-bit type cannot hold (formats/factors.cuh). They are scaled
// in float32 and multiplied as TF32, which has the precision of float16 and the range of float32.
// It is several times slower than the usual path.
//
// An element times an extreme scale can leave even float32's range. So very small and very large
// scales each get an MMA pass of their own, in which they are multiplied by 2^60 or 2^-60, and the
// pass's result is multiplied by the inverse.
#pragma once

#include <common/ptx/exact.cuh>
#include <common/vector.cuh>
#include <matmul/mma/mma.cuh>

// Returns words.word[index], by select instructions. A run-time index would move the array to local
// memory.
DEVICE u32 word_at(Words<4> words, int index) {
  return index < 2 ? (index == 0 ? words.word[0] : words.word[1])
                   : (index == 2 ? words.word[2] : words.word[3]);
}

// One lane's part of an m16n8k8 A operand: lane 4g + t has k = 2t and 2t + 1, of rows g and g + 8.
template <class T>
struct Tf32Weights {
  static constexpr int kExtremeExponent = 90;
  static constexpr int kRescale = 60;

  u32 elements[2];     // a pair for each row
  float scales[2][2];  // by row and by k

  // -1 for very small, 1 for very large or NaN, and 0 otherwise.
  DEVICE static int range_of(float scale) {
    const u32 magnitude = bits_of(scale) & kMagnitudeBits;
    if (magnitude > bits_of(power_of_two(kExtremeExponent))) return 1;
    return magnitude != 0 && magnitude < bits_of(power_of_two(-kExtremeExponent)) ? -1 : 0;
  }

  // The A operand for one range of scales. Weights whose scales lie in another range are 0.
  struct Pass {
    u32 weights[4];
    float undo_rescale;

    // `x` is the pair at the same two k, of token g.
    DEVICE void add_to(float (&accum)[4], u32 x) const {
      float products[4] = {};
      mma_16x8x8_tf32(products, weights,
                      {bits_of(first_of_pair<T>(x)), bits_of(second_of_pair<T>(x))});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        accum[i] = exact_fma(products[i], undo_rescale, accum[i]);
      }
    }
  };

  // Calls visit(pass) for each range of scales that some lane of the warp has.
  template <class Visit>
  DEVICE void each_pass(Visit visit) const {
#pragma unroll 1
    for (int range = -1; range <= 1; ++range) {
      Pass pass{{}, power_of_two(range * kRescale)};
      bool is_needed = false;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = scales[i % 2][i / 2];
        if (range_of(scale) != range) continue;
        is_needed = true;
        const u32 pair = elements[i % 2];
        const float element = i / 2 ? second_of_pair<T>(pair) : first_of_pair<T>(pair);
        pass.weights[i] =
            to_tf32(exact_mul(element, exact_mul(scale, power_of_two(-range * kRescale))));
      }
      if (__ballot_sync(kAllLanes, is_needed)) visit(pass);
    }
  }
};

// The same for weights that are scaled already, and far from the ends of float32's range, so that
// one pass takes them all.
template <class T>
struct ScaledTf32Weights {
  float values[2][2];  // by row and by k

  template <class Visit>
  DEVICE void each_pass(Visit visit) const {
    visit(typename Tf32Weights<T>::Pass{{to_tf32(values[0][0]), to_tf32(values[1][0]),
                                         to_tf32(values[0][1]), to_tf32(values[1][1])},
                                        1.0f});
  }
};

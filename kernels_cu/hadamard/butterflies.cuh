// The butterfly stages of the fast Walsh-Hadamard transform, in float32. Stage b replaces each two
// values whose indices differ only in bit b with their sum and their difference. Bits 0 to 2 index
// a thread's vector, and bits 3 to 7 the lanes of a warp, so the whole warp must call.
#pragma once

#include <common/ptx/exact.cuh>
#include <common/ptx/mma.cuh>
#include <common/vector.cuh>

constexpr int kVectorBits = 3;
constexpr int kWarpBits = 8;

DEVICE void butterfly(float& low, float& high) {
  const float sum = exact_add(low, high);
  high = exact_sub(low, high);
  low = sum;
}

// Runs stages [kFirst, kEnd).
template <int kFirst, int kEnd>
DEVICE Floats warp_stages(Floats values) {
  static_assert(kEnd <= kWarpBits);
#pragma unroll
  for (int bit = kFirst; bit < kEnd; ++bit) {
    if (bit < kVectorBits) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (!(i >> bit & 1)) butterfly(values[i], values[i | 1 << bit]);
      }
    } else {
      const int distance = (1 << bit) / kVector;
      const float sign = lane_index() & distance ? -1.0f : 1.0f;
      values = values.map([&](float value) {
        return exact_fma(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
      });
    }
  }
  return values;
}

// Runs stages 0 to 4 of 16-bit values on the tensor cores, which multiply by 1 or -1 exactly and
// accumulate in float32.
//
// Four lanes hold 32 values. With no data movement, those are two rows of an mma's A operand: index
// bit 1 selects the row, and bits 0, 2, 3 and 4 are K. Each of two mmas gives the results for one
// value of bit 2, in the lanes where they belong. Stage 1 then runs in registers.
template <class T>
DEVICE Floats five_stages(Vector<T> vector) {
  constexpr u32 kBothSigns = 0x80008000;
  const int column = lane_index() / 4;
  const int shared_bits = lane_index() % 4 & column / 2;
  const float sign = shared_bits == 1 || shared_bits == 2 ? -1.0f : 1.0f;
  const u32 entries = pack_pair<T>(sign, column % 2 ? -sign : sign);

  Floats values;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
    mma_16x8x16<T>(sums, vector.bits.word, {entries, half ? entries ^ kBothSigns : entries});
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[4 * half + i] = sums[i];
    }
  }
  return warp_stages<1, 2>(values);
}

// warp_stages on freshly loaded values, using the tensor cores where they apply.
template <int kFirst, int kEnd, class T>
DEVICE Floats first_stages(Vector<T> vector) {
  constexpr bool kHasMma = CQ_TURING ? kSame<T, f16> : !Vector<T>::kWide;
  if constexpr (kHasMma && kFirst == 0 && kEnd >= 5) {
    return warp_stages<5, kEnd>(five_stages(vector));
  } else {
    return warp_stages<kFirst, kEnd>(vector.floats());
  }
}

// The elementwise maximum of two packed pairs of 16-bit values. Like fmaxf, it ignores a NaN.
#pragma once

#include <common/ptx/convert.cuh>

template <class T>
DEVICE u32 max_pairs(u32 a, u32 b) {
  u32 larger;
  if constexpr (CQ_TURING) {
    float halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto widen = [&](u32 pair) {
        const u16 bits = pair >> 16 * half;
        return kSame<T, f16> ? f16_to_float(bits) : float_of(u32(bits) << 16);
      };
      asm("max.f32 %0, %1, %2;" : "=f"(halves[half]) : "f"(widen(a)), "f"(widen(b)));
    }
    larger = pack_pair<T>(halves[0], halves[1]);
  } else if constexpr (kSame<T, f16>) {
    asm("max.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  } else {
    asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  }
  return larger;
}

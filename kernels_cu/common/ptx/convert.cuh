// Conversions and packed 16-bit arithmetic. All round to nearest and keep subnormals. A pair is two
// values packed in one register, with the first in the low bits.
#pragma once

#include <common/ptx/exact.cuh>

DEVICE float f16_to_float(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

DEVICE float double_to_float(double value) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
  return result;
}

// For sm_75, which converts one value at a time, and to bfloat16 not at all. NaN becomes 0x7FFF.
template <class T>
DEVICE u32 rounded_half(float value) {
  if constexpr (kSame<T, f16>) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
  } else {
    const u32 bits = bits_of(value), rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (bits & kMagnitudeBits) > kInfinityBits ? 0x7FFF : rounded >> 16;
  }
}

// For sm_75: a * b + c on pairs of bfloat16, by way of float32.
DEVICE u32 fma_bf16_pairs_in_float(u32 a, u32 b, u32 c) {
  const auto of_half = [&](int half) {
    const auto widen = [&](u32 pair) { return float_of(half ? pair & 0xFFFF0000 : pair << 16); };
    return rounded_half<bf16>(exact_fma(widen(a), widen(b), widen(c)));
  };
  return of_half(0) | of_half(1) << 16;
}

// a * b + c.
template <class T>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kSame<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else if constexpr (CQ_TURING) {
    result = fma_bf16_pairs_in_float(a, b, c);
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
DEVICE u32 pack_pair(float first, float second) {
  u32 pair;
  if constexpr (CQ_TURING) {
    pair = rounded_half<T>(first) | rounded_half<T>(second) << 16;
  } else if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  constexpr u32 kNegativeZeros = 0x80008000;  // sm_80 has an FMA for bf16, but no multiply
  u32 product;
  if constexpr (kSame<T, f16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    product = fma_pairs<T>(a, b, kNegativeZeros);
  }
  return product;
}

// FP8 in hardware, from sm_89. Encoding saturates, and NaN becomes 0x7F.
constexpr bool kHasFp8Conversion = CQ_ARCH >= 89;

template <int kExponentBits>
DEVICE u16 pack_fp8_pair(float first, float second) {
  u16 pair;
  if constexpr (kExponentBits == 4) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

DEVICE u32 e4m3_pair_to_f16(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

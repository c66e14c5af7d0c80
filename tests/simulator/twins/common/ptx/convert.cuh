#pragma once

#include <common/types.cuh>

template <class T>
constexpr int kHalfExponentBits = kSame<T, f16> ? 5 : 8;

// One of a pair of 16-bit values.
template <class T>
double half_of_pair(u32 pair, int half) {
  return sim::from_half(pair >> 16 * half, kHalfExponentBits<T>);
}

template <class T>
u32 pair_of_halves(double first, double second) {
  return sim::to_half(first, kHalfExponentBits<T>) | sim::to_half(second, kHalfExponentBits<T>)
                                                         << 16;
}

inline float f16_to_float(u16 bits) {
  return half_of_pair<f16>(bits, 0);
}
inline float double_to_float(double value) {
  return sim::exact_narrow(value);
}

template <class T>
u32 pack_pair(float first, float second) {
  return pair_of_halves<T>(sim::from_float(first), sim::from_float(second));
}

template <class T>
u32 multiply_pairs(u32 a, u32 b) {
  return pair_of_halves<T>(half_of_pair<T>(a, 0) * half_of_pair<T>(b, 0),
                           half_of_pair<T>(a, 1) * half_of_pair<T>(b, 1));
}

template <class T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto of_half = [&](int half) {
    return half_of_pair<T>(a, half) * half_of_pair<T>(b, half) + half_of_pair<T>(c, half);
  };
  return pair_of_halves<T>(of_half(0), of_half(1));
}

constexpr bool kHasFp8Conversion = CQ_ARCH >= 89;

template <int kExponentBits>
u16 pack_fp8_pair(float first, float second) {
  const auto encode = [](float value) {
    constexpr u32 kLargest = kExponentBits == 4 ? 0x7E : 0x7B;
    if (value != value) return 0x7Fu;
    const u32 magnitude = sim::narrow(__builtin_fabs(value), kExponentBits, 7 - kExponentBits);
    return min(magnitude, kLargest) | bits_of(value) >> 31 << 7;
  };
  return encode(first) | encode(second) << 8;
}

inline u32 e4m3_pair_to_f16(u16 codes) {
  const auto decode = [](u32 code) {
    const double magnitude =
        (code & 0x7F) == 0x7F ? __builtin_nan("") : sim::widen(code & 0x7F, 4, 3);
    return code & 0x80 ? -magnitude : magnitude;
  };
  return pair_of_halves<f16>(decode(codes), decode(codes >> 8));
}

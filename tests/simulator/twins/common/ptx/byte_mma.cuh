// Sums are exact here, where the FP8 tensor cores truncate.
#pragma once

#include <common/ptx/wgmma.cuh>

template <int kExponentBits>
double byte_value(u8 code) {
  if constexpr (kExponentBits == 0) return i8(code);
  return half_of_pair<f16>(kExponentBits == 4 ? e4m3_pair_to_f16(code) : code << 8, 0);
}

template <int kA, int kB, class Sum>
void mma_16x8x32(Sum (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  float products[4] = {};  // of int8, within 2^19
  add_products(products, a, b, [](u32 row, u32 column) {
    double sum = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      sum += byte_value<kA>(row >> shift) * byte_value<kB>(column >> shift);
    }
    return sum;
  });
  for (int i = 0; i < 4; ++i) {
    sums[i] += Sum(products[i]);
  }
}

template <int kA, int kB, bool kAdds, class Sum, int kOctets>
void byte_wgmma(Sum (&sums)[kOctets][4], const u32 (&a)[4], u64 b) {
  for (int octet = 0; octet < kOctets; ++octet) {
    for (Sum& sum : sums[octet]) {
      if (!kAdds) sum = 0;
    }
    mma_16x8x32<kA, kB>(sums[octet], a, {word_of_b(b, octet, 0), word_of_b(b, octet, 1)});
  }
}

template <int kA, int kB, bool kAdds, class Sum, int kOctets>
void shared_byte_wgmma(Sum (&sums)[kOctets][4], u64 a, u64 b) {
  const int top = threadIdx.x / 32 % 4 * 2;  // of this warp's two octets of rows
  const u32 rows[4] = {word_of_b(a, top, 0), word_of_b(a, top + 1, 0), word_of_b(a, top, 1),
                       word_of_b(a, top + 1, 1)};
  byte_wgmma<kA, kB, kAdds>(sums, rows, b);
}

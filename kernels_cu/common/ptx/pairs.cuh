// More packed 16-bit arithmetic, for dequantizing weights.
#pragma once

#include <common/ptx/convert.cuh>

template <class T>
DEVICE u32 subtract_pairs(u32 a, u32 b) {
  constexpr u32 kMinusOnes = 0xBF80BF80;  // sm_80 has an FMA for bf16, but no subtraction
  u32 difference;
  if constexpr (kSame<T, f16>) {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else if constexpr (CQ_ARCH >= 90) {
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else {
    difference = fma_pairs<T>(b, kMinusOnes, a);
  }
  return difference;
}

// Copies one half of a pair to both halves. Written this way, it folds into the packed instruction
// that reads it and costs nothing.
DEVICE u32 broadcast_half(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  u32 twice;
  asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(halves[half]));
  return twice;
}

// __byte_perm without the masking of its selector, so a digit of 8 + i fills a byte with the sign
// bit of byte i.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

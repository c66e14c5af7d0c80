// Bit logic that the compiler would otherwise split into two instructions.
#pragma once

#include <common/types.cuh>

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(ones), "r"(zeros));
  return result;
}

#pragma once

#include <common/types.cuh>

inline u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  return (ones & mask) | (zeros & ~mask);
}

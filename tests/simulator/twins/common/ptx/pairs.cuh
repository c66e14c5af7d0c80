#pragma once

#include <common/ptx/convert.cuh>

template <class T>
u32 subtract_pairs(u32 a, u32 b) {
  return pair_of_halves<T>(half_of_pair<T>(a, 0) - half_of_pair<T>(b, 0),
                           half_of_pair<T>(a, 1) - half_of_pair<T>(b, 1));
}

inline u32 broadcast_half(u32 pair, int half) {
  return (pair >> 16 * half & 0xFFFF) * 0x10001;
}

inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 bytes = __byte_perm(low, high, selector & 0x7777);
  for (int i = 0; i < 4; ++i) {
    const u32 byte = 0xFFu << 8 * i;
    if (selector >> 4 * i & 8) bytes = bytes >> 8 * i & 0x80 ? bytes | byte : bytes & ~byte;
  }
  return bytes;
}

#pragma once

#include <common/ptx/convert.cuh>

template <class T>
u32 larger_pairs(u32 a, u32 b) {
  const auto larger = [&](int half) {
    const double other = half_of_pair<T>(b, half);
    return other != other || half_of_pair<T>(a, half) > other ? a : b;
  };
  return (larger(0) & 0xFFFF) | (larger(1) & 0xFFFF0000);
}

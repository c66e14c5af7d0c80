#pragma once

#include <common/types.cuh>

using sim::exact_div;
using sim::exact_fma;
using sim::exact_max;
using sim::exact_min;
using sim::truncated_fma;

inline float exact_mul(float a, float b) {
  return exact_fma(a, b, -0.0f);
}
inline float exact_add(float a, float b) {
  return exact_fma(a, 1.0f, b);
}
inline float exact_sub(float a, float b) {
  return exact_fma(b, -1.0f, a);
}
inline float exact_reciprocal(float value) {
  return exact_div(1.0f, value);
}

inline float saturated_abs_fma(float a, float b, float c) {
  const float sum = exact_fma(__builtin_fabsf(a), b, c);
  return sum != sum ? 0.0f : exact_min(exact_max(sum, 0.0f), 1.0f);
}

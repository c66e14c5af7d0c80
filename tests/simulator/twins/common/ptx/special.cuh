#pragma once

#include <common/types.cuh>

constexpr float kLog2E = 1.44269504f;

extern "C" double exp2(double);

inline float fast_exp2(float value) {
  return exp2(value);
}
inline float fast_reciprocal(float value) {
  return 1.0f / value;
}

// The special function unit: one instruction each, good to about 2 ulp. Subnormals count as zero.
#pragma once

#include <common/types.cuh>

constexpr float kLog2E = 1.44269504f;

DEVICE float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Float32 arithmetic that keeps subnormals. CuPy compiles with -ftz=true, which flushes them in
// every operator and intrinsic, negation and comparison included, but leaves inline PTX alone.
#pragma once

#include <common/types.cuh>

DEVICE float exact_mul(float a, float b) {
  float result;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float exact_add(float a, float b) {
  float result;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float exact_sub(float a, float b) {
  float result;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float exact_div(float a, float b) {
  float result;
  asm("div.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float exact_reciprocal(float value) {
  float result;
  asm("rcp.rn.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float exact_fma(float a, float b, float c) {
  float result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// Rounded toward zero.
DEVICE float truncated_fma(float a, float b, float c) {
  float result;
  asm("fma.rz.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// Unlike fminf and fmaxf, these give NaN if either operand is NaN.
DEVICE float exact_min(float a, float b) {
  float result;
#if CQ_TURING
  asm("min.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  if (a != a || b != b) result = float_of(kNanBits);
#else
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
#endif
  return result;
}

DEVICE float exact_max(float a, float b) {
  float result;
#if CQ_TURING
  asm("max.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  if (a != a || b != b) result = float_of(kNanBits);
#else
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
#endif
  return result;
}

// |a| * b + c, clamped to 0..1. NaN gives 0.
DEVICE float saturated_abs_fma(float a, float b, float c) {
  float result;
  asm("{ .reg .f32 magnitude; abs.f32 magnitude, %1; fma.rn.sat.f32 %0, magnitude, %2, %3; }"
      : "=f"(result)
      : "f"(a), "f"(b), "f"(c));
  return result;
}

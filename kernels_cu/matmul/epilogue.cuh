// What follows the sums of a product: bias, and the one rounding.
#pragma once

#include <common/ptx/exact.cuh>
#include <common/vector.cuh>

// The bias is read once for each result, so its type is a run-time matter.
struct Bias {
  enum Type : int { kNone, kFloat32, kFloat16, kBfloat16 };

  const void* values;
  Type type;

  DEVICE float at(i64 index) const {
    if (type == kFloat32) return static_cast<const float*>(values)[index];
    if (type == kNone) return 0.0f;
    const u16 bits = static_cast<const u16*>(values)[index];
    return type == kFloat16 ? to_float(f16{bits}) : to_float(bf16{bits});
  }
};

template <class T>
struct Output {
  void* values;
  bool is_float32;

  DEVICE void store(i64 index, float value) const {
    if (is_float32) {
      static_cast<float*>(values)[index] = value;
    } else {
      static_cast<T*>(values)[index] = from_float<T>(value);
    }
  }
};

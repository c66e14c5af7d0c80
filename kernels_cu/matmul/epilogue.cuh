// What follows the sums of a product: an outer scale, bias, and the one rounding.
// An epilogue has
//   void store(row, output, outputs, values, is_present)
// for a run of two or four outputs. `is_present` says whether it starts in y. Only the store itself
// depends on that: a branch round each run would keep the work on several from overlapping.
#pragma once

#include <activations/functions.cuh>
#include <common/ptx/exact.cuh>
#include <common/ptx/mma.cuh>
#include <common/vector.cuh>

// Whether an epilogue also has end_tile, which the tiled kernel calls after a tile's stores.
template <class Epilogue>
constexpr bool kEndsTiles = false;

// A bias or routing weights. Each is read once for many products, so its type is a run-time matter.
struct AnyFloats {
  enum Type : int { kNone, kFloat32, kFloat16, kBfloat16 };

  const void* values;
  Type type;

  // Loading is apart from converting, so that a kernel need not wait for it.
  DEVICE u32 load(i64 index) const {
    u32 bits = 0;
    if (type == kFloat32) bits = static_cast<const u32*>(values)[index];
    if (type > kFloat32) bits = static_cast<const u16*>(values)[index];
    return bits;
  }

  DEVICE float convert(u32 bits) const {
    return type == kFloat16 ? f16_to_float(bits) : float_of(type == kBfloat16 ? bits << 16 : bits);
  }

  DEVICE float at(i64 index) const { return convert(load(index)); }

  // 16-bit words in a value.
  DEVICE int halves() const { return type == kFloat32 ? 2 : type != kNone; }
};

// An output, from its sum.
template <class W>
DEVICE float finished(float sum, float outer_scale, float bias) {
  return exact_add(W::Scale::kScalesSums ? exact_mul(sum, outer_scale) : sum, bias);
}

// The values are pinned, or the compiler would make them inside a branch on `is_present`.
template <class Y, int kCount>
DEVICE void store_run(Y* target, const float (&values)[kCount], bool is_present = true) {
  if constexpr (kCount == 1) {
    float value = values[0];
    pin(value);
    if (is_present) *target = from_float<Y>(value);
  } else {
    Words<kCount * sizeof(Y) / sizeof(u32)> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kSame<Y, float>) {
        words.word[i] = bits_of(values[i]);
      } else if (i % 2) {
        words.word[i / 2] = pack_pair<Y>(values[i - 1], values[i]);
      }
    }
#pragma unroll
    for (u32& word : words.word) {
      pin(word);
    }
    if (is_present) *reinterpret_cast<decltype(words)*>(target) = words;
  }
}

// kAligned promises that the outputs are a multiple of four.
template <class Y, bool kAligned>
struct StoreProduct {
  Y* y;

  template <int kRun>
  DEVICE void store(u32 row, int output, int outputs, const float (&values)[kRun],
                    bool is_present = true) const {
    Y* target = y + output + u64(row) * u32(outputs);
    if constexpr (kAligned) {
      store_run(target, values, is_present);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (is_present && output + i < outputs) target[i] = from_float<Y>(values[i]);
      }
    }
  }
};

// Outputs alternate between the two sides of a gate, and are rounded to T before it.
template <class T, class Gating>
struct StoreGated {
  T* y;
  Gating gate;

  template <int kRun>
  DEVICE void store(u32 row, int output, int outputs, const float (&values)[kRun],
                    bool is_present = true) const {
    float gated[kRun / 2];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const u32 sides = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      gated[i] = gate(first_of_pair<T>(sides), second_of_pair<T>(sides));
    }
    store_run(y + (output >> 1) + u64(row) * u32(outputs >> 1), gated, is_present);
  }
};

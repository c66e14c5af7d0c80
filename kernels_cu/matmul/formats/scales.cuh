// Where a weight's scales and zero points are, and where each applies.
//
// A group is the weights under one scale. A span is the run along K for which a kernel fetches a
// scale: it divides the group, and is known when compiling because it sizes registers.
#pragma once

#include <common/ptx/exact.cuh>
#include <common/vector.cuh>
#include <quantize/rules.cuh>

// Encodings, beside those of rules.cuh.

template <class T>
struct HalfScale {
  using Stored = u16;
  DEVICE static float decode(u32 stored) { return to_float(T{u16(stored)}); }
};

// For weights whose only scales are outer ones.
struct NoScale {
  using Stored = u8;
  DEVICE static float decode(u32) { return 1.0f; }
};

// Layouts of the groups' scales.

// A byte for each span of each row, so that one load fetches several.
template <int kSpanLength>
struct ByteRuns {
  static constexpr int kSpan = kSpanLength;
  static constexpr bool kIsDense = true;

  int per_row;
  int rows;

  DEVICE i64 row_start(int expert, int row) const { return (i64(expert) * rows + row) * per_row; }
  DEVICE u32 rows_apart(int first_row, int row) const { return u32(row - first_row) * per_row; }
  DEVICE int column(int depth) const { return u32(depth) / kSpan; }
};

// Groups of 2^row_shift rows by 2^depth_shift values.
template <int kSpanLength>
struct Grid {
  static constexpr int kSpan = kSpanLength;
  static constexpr bool kIsDense = false;

  int per_row;
  int rows;  // of scales, for each expert
  int row_shift;
  int depth_shift;

  DEVICE i64 row_start(int expert, int row) const {
    return (i64(expert) * rows + (row >> row_shift)) * per_row;
  }
  DEVICE u32 rows_apart(int first_row, int row) const {
    return u32((row >> row_shift) - (first_row >> row_shift)) * per_row;
  }
  DEVICE int column(int depth) const { return depth >> depth_shift; }
};

// An outer scale is a float32 over a whole row or tensor. It is cheapest on the finished sums, but
// in x W a row lies along the sum, and its scale must go on the weights.

struct NoOuter {};

struct OuterOnSums {
  Scalar<float> first;
  bool is_per_row;

  // `row` counts through all experts.
  DEVICE float at(i64 row) const { return is_per_row ? first.pointer[row] : first.get(); }
};

struct OuterOnWeights {
  const float* per_row;
};

template <class StoredAs, class LaidOut, class OuterScale>
struct Scales {
  using Encoding = StoredAs;
  using Layout = LaidOut;
  using Stored = typename Encoding::Stored;
  static constexpr bool kHasGroups = !kSame<Encoding, NoScale>;
  static constexpr bool kScalesSums = kSame<OuterScale, OuterOnSums>;
  static constexpr bool kJoinsOuter = kSame<OuterScale, OuterOnWeights>;

  // How what `fetch` gives is encoded.
  using Fetched = typename Choose<kJoinsOuter, Float32Scale, Encoding>::Type;

  const Stored* values;
  Layout layout;
  OuterScale outer;

  // All that multiplies a weight before the sum. `row` counts through all experts.
  DEVICE u32 fetch(const Stored* stored, i64 row) const {
    if constexpr (kJoinsOuter) {
      return bits_of(exact_mul(Encoding::decode(*stored), outer.per_row[row]));
    } else {
      return *stored;
    }
  }
};

// The code that stands for 0.

struct NoZero {
  DEVICE u32 at(i64) const { return 0; }
};

template <int kCode>
struct FixedZero {
  DEVICE u32 at(i64) const { return kCode; }
};

// Laid out as the scales are.
struct ZeroPoints {
  const u8* codes;

  DEVICE u32 at(i64 index) const { return codes[index]; }
};

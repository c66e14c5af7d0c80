// The two kinds of x: 16-bit values, and 8-bit codes under float32 scales.
#pragma once

#include <matmul/formats/decoders.cuh>

struct PlainInput {
  static constexpr int kValueBytes = 2;
  static constexpr bool kHasGroups = false;
  static constexpr bool kScalesSums = false;

  const Words<4>* values;  // [rows, depth]

  // Eight values, as pairs of T.
  template <class T>
  DEVICE static Words<4> widened(Words<4> values, u32) {
    return values;
  }
};

constexpr int kInputGroup = 128;

// Where the scales of 8-bit inputs apply.
enum InputScaling {
  kPerToken,         // or for the whole tensor: on the finished sums
  kPerGroup,         // of kInputGroup values
  kPerGroupAndTile,  // the same, where one weight scale covers each stage and is folded into them
};

template <class Element, InputScaling kScaling>
struct ByteInput {
  static constexpr int kValueBytes = 1;
  static constexpr bool kHasGroups = kScaling != kPerToken;
  static constexpr bool kScalesSums = !kHasGroups;
  static constexpr bool kTakesWeightScale = kScaling == kPerGroupAndTile;

  const Words<4>* values;
  Scalar<float> first_scale;
  int scales_per_row;  // 0 for one in all

  // Of the row that lies `below` another by less than a tile, which takes little arithmetic.
  DEVICE float scale(u32 row, int depth, u32 below = 0) const {
    const u32 group = kHasGroups ? u32(depth) / kInputGroup : 0;
    const float* of_row = first_scale.pointer + (u64(row) * u32(scales_per_row) + group);
    return kHasGroups || first_scale.pointer ? of_row[below * scales_per_row] : first_scale.value;
  }

  // Eight codes, under a group's scale that is in both halves of `factors`.
  template <class T>
  DEVICE static Words<4> widened(Words<2> codes, u32 factors) {
    Words<4> pairs = Decoder<Element, T>::octet(codes);
#pragma unroll
    for (u32& pair : pairs.word) {
      if constexpr (kHasGroups) pair = multiply_pairs<T>(pair, factors);
    }
    return pairs;
  }
};

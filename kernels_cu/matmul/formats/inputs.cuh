// The two kinds of x, [M, K]: 16-bit values (W4A16 and W8A16, or weight-only quantization), and
// 8-bit codes with float32 scales (W4A8 and W8A8).
#pragma once

#include <matmul/formats/decoders.cuh>

struct Input16Bit {
  static constexpr int kValueBytes = 2;
  static constexpr bool kHasGroups = false;
  static constexpr bool kScalesInEpilogue = false;

  const Words<4>* values;

  // Eight values as pairs of T, which they are already.
  template <class T>
  DEVICE static Words<4> to_16_bits(Words<4> values, u32) {
    return values;
  }
};

// The one group size that the kernels take for x.
constexpr int kInputGroupSize = 128;

// What one scale of an 8-bit x covers.
enum InputScaleScope {
  kPerToken,  // or per tensor. Either is applied in the epilogue
  kPerGroup,  // applied after each K block
  // As kPerGroup, where one scale also covers a K block's whole tile of W. The producer multiplies
  // the two, so that the consumers apply only one.
  kPerGroupWithWeightScale,
};

template <class Element, InputScaleScope kScope>
struct Input8Bit {
  static constexpr int kValueBytes = 1;
  static constexpr bool kHasGroups = kScope != kPerToken;
  static constexpr bool kScalesInEpilogue = !kHasGroups;
  static constexpr bool kFoldsWeightScale = kScope == kPerGroupWithWeightScale;

  const Words<4>* values;
  // Points to the array of scales, or holds a per-tensor scale that was passed by value.
  Scalar<float> first_scale;
  int scales_per_row;  // 0 for a per-tensor scale

  // Where the scale of x[row + row_offset, k] is. `row_offset` stays within a tile, so lanes that
  // share `row` need only 32-bit arithmetic of their own.
  DEVICE const float* scale_address(u32 row, int k, u32 row_offset) const {
    const u32 group = kHasGroups ? u32(k) / kInputGroupSize : 0;
    const float* of_row = first_scale.pointer + (u64(row) * u32(scales_per_row) + group);
    return of_row + row_offset * scales_per_row;
  }

  DEVICE float scale(u32 row, int k, u32 row_offset = 0) const {
    const float* address = scale_address(row, k, row_offset);
    return kHasGroups || first_scale.pointer ? *address : first_scale.value;
  }

  // For the GEMV kernels: eight codes as pairs of T. `factors` holds their group's scale in both
  // halves, and is ignored for per-token scales.
  template <class T>
  DEVICE static Words<4> to_16_bits(Words<2> codes, u32 factors) {
    Words<4> pairs = Decoder<Element, T>::decode8(codes);
#pragma unroll
    for (u32& pair : pairs.word) {
      if constexpr (kHasGroups) pair = multiply_pairs<T>(pair, factors);
    }
    return pairs;
  }
};

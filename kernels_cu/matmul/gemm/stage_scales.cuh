// The scales that the producer writes to shared memory for each stage, beside x and the codes.
#pragma once

#include <matmul/formats/inputs.cuh>
#include <matmul/formats/weight.cuh>

// For a 16-bit x: a plane of 16-bit factors (formats/factors.cuh), [spans, rows of W], and a second
// plane for zero points or addends if there are any.
template <class W, int kWeightRows, int kRowSpans, bool kTransposed>
struct alignas(16) FactorScales {
  // Padded against bank conflicts.
  static constexpr int kPitch = kWeightRows + (W::kSpan == 16 ? 8 : 16);
  static constexpr int kPlane = kRowSpans * kPitch;
  static constexpr bool kHasTwoPlanes = W::kHasZeroPoints || W::kHasAddends;

  u16 planes[W::Scale::kHasGroups ? (1 + kHasTwoPlanes) * kPlane : 8];
  ScalePath path;

  // The byte offset of a scale in its plane. Rows are ordered so that a lane gets a K step's scales
  // with one load. In x W, lane 4g + t needs those of rows 2t and 2t + 1 of every eight.
  DEVICE static u32 offset_of(u32 row, u32 span) {
    const u32 by_lane = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return (span * kPitch + (kTransposed ? by_lane : row)) * sizeof(u16);
  }

  template <class Value>
  DEVICE Value& at(int plane, u32 offset) const {
    return *(Value*)(reinterpret_cast<const u8*>(planes + plane * kPlane) + offset);
  }

  // Writes the scales of an even row and of the next one.
  DEVICE void write(u32 offset, PairScales scales) {
    at<u32>(0, offset) = scales.factors;
    if constexpr (kHasTwoPlanes) at<u32>(1, offset) = scales.zeros;
  }

  template <int kCount>
  DEVICE void read(PairScales* scales, u32 offset) const {
    Words<kCount> factors{}, zeros{};
    if constexpr (W::Scale::kHasGroups) factors = at<Words<kCount>>(0, offset);
    if constexpr (kHasTwoPlanes) zeros = at<Words<kCount>>(1, offset);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scales[i] = {factors.word[i], zeros.word[i]};
    }
  }
};

// For q5_0, q5_k and q6_k: the same, and the codes' high bits, of which a row has kRowBytes.
template <class Factors, int kWeightRows, int kRowBytes, int kLaneRows>
struct WithHighBits : Factors {
  static constexpr int kPieceBytes = kRowBytes < kChunkBytes ? kRowBytes : kChunkBytes;
  static constexpr int kPieces = kRowBytes / kPieceBytes;

  alignas(16) u8 high[kWeightRows * kRowBytes];

  // A warp reads every kLaneRows-th row at once, so those are made adjacent, against bank
  // conflicts.
  DEVICE static u32 high_offset(u32 row, u32 byte) {
    const u32 slot = row % kLaneRows * (kWeightRows / kLaneRows) + row / kLaneRows;
    return (byte / kPieceBytes * kWeightRows + slot) * kPieceBytes + byte % kPieceBytes;
  }
};

// For an 8-bit x: the scale of one row of W in one K block.
struct alignas(8) RowScale {
  float scale;
  u32 table_offsets;  // for 4-bit codes: see formats/to_e4m3.cuh
};

// The scales of a lane's two tokens in one MMA tile.
struct TokenScales {
  float values[2];
};

// For an 8-bit x: the scales, by token and by row of W, with which mainloop_a8.cuh promotes a K
// block's partial sums.
template <class Input, class W, int kBlockM, int kWeightRows>
struct alignas(16) PromotionScales {
  static constexpr bool kHasRowScales = W::Scale::kHasGroups && !Input::kFoldsWeightScale;
  // Applying both a token's scale and a row's doubles the work of promotion. So if x has per-group
  // scales, the producer "folds" mxfp4's scales where it can: it picks lookup tables
  // (formats/to_e4m3.cuh) whose E4M3 values include the scales, and sets the row's scale to 1. See
  // folded_or_shared_exponent in producer_scales_a8.cuh.
  static constexpr bool kFoldsRowScales = W::Scale::Layout::kIsDense && Input::kHasGroups;

  float tokens[kBlockM];
  RowScale rows[kHasRowScales ? kWeightRows : 2];

  // A token's index in `tokens`. Lane 4g + t needs tokens 2t and 2t + 1 of every eight, and this
  // order lets it load four of them at once.
  DEVICE static int offset_of(u32 token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }

  DEVICE TokenScales of_tokens(int m_tile) const {
    const Words<4> four =
        reinterpret_cast<const Words<4>*>(tokens)[m_tile / 2 * 4 + lane_index() % 4];
    return {float_of(four.word[m_tile % 2 * 2]), float_of(four.word[m_tile % 2 * 2 + 1])};
  }
};

// For mainloop_swapped.cuh: the scales of four K blocks, for each token and for the tile's even and
// odd rows of W. See producer_scales_swapped.cuh.
constexpr int kScaleKBlocks = 4;

template <class Input, int kBlockM>
struct alignas(128) SwappedScales {
  float tokens[Input::kHasGroups ? kBlockM : 1][kScaleKBlocks];
  float weights[kScaleKBlocks][2];
};

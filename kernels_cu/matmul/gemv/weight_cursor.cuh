// One lane's position in its rows of W, from which it loads a chunk (16 bytes) of each row at a
// time, together with the chunk's scales and zero points.
#pragma once

#include <common/ptx/lines.cuh>
#include <common/ptx/memory.cuh>
#include <common/ptx/mma.cuh>
#include <matmul/formats/weight.cuh>

// Consecutive rows of one expert, counted in the Weight's row order.
struct RowRange {
  int expert;
  int first;
  int count;
};

// A chunk of codes, with the scale and zero point of each span in it (formats/scales.cuh).
// k_quant_cursor.cuh has the other form of this and of WeightCursor. `Decode` is a Dequantizer.
template <class W, bool = kIsKQuant<typename W::Element>>
struct Chunk {
  static constexpr int kSpans = W::kChunkValues > W::kSpan ? W::kChunkValues / W::kSpan : 1;
  // A "vector" is 8 consecutive values along K.
  static constexpr int kVectors = W::kChunkValues / kVector;
  static constexpr int kVectorWords = W::kBits * kVector / 32;
  // Two adjacent one-byte scales come in one 16-bit load.
  static constexpr bool kScalesShareLoad = W::Scale::Layout::kIsDense && kSpans == 2;

  Words<4> codes;
  u32 scales[kScalesShareLoad ? 1 : kSpans];
  u32 zeros[kSpans];

  DEVICE static int span_of(int vector) { return vector * kSpans / kVectors; }

  DEVICE u32 scale(int span) const {
    return kScalesShareLoad ? scales[0] >> 8 * span & 0xFF : scales[span];
  }

  DEVICE Words<kVectorWords> codes_for(int vector) const {
    Words<kVectorWords> part;
#pragma unroll
    for (int i = 0; i < kVectorWords; ++i) {
      part.word[i] = codes.word[vector * kVectorWords + i];
    }
    return part;
  }

  // What stands in past the end of K. Its scales have factors, so it needs no TF32 fallback.
  template <class Decode>
  DEVICE static Chunk padding() {
    return {{}, {Decode::Factor::kPaddingScale}};
  }

  template <class Decode>
  DEVICE bool has_factor() const {
    return Decode::Factor::has_factor(scale(0)) & Decode::Factor::has_factor(scale(kSpans - 1));
  }

  // Each half of the result is for one span.
  template <class Decode>
  DEVICE PairScales pair_scales() const {
    using Factor = typename Decode::Factor;
    constexpr bool kHasTwo = kSpans == 2;
    const u32 zero_pair = Decode::zero_pair(zeros[0], kHasTwo ? zeros[kHasTwo] : 0);
    if constexpr (kScalesShareLoad) {
      static_assert(Factor::kByteGap == 1);
      return {Factor::of_bytes(scales[0], kOneMultiply), zero_pair};
    } else {
      return {Factor::of(scales[0], kHasTwo ? scales[kHasTwo] : 0), zero_pair};
    }
  }

  template <class Codes>
  DEVICE Words<4> decode8(int vector) const {
    return Codes::decode8(codes_for(vector));
  }
};

// kStreaming promises that no cache line of W is read in two different K steps, so loads need not
// leave it in the cache.
template <class W, int kLaneRows, bool kStreaming, bool = kIsKQuant<typename W::Element>>
struct WeightCursor {
  using Stored = typename W::Scale::Stored;
  using Layout = typename W::Scale::Layout;
  using Columns = u32[Chunk<W>::kSpans];  // of a chunk's spans, in the matrix of scales
  static constexpr bool kIsGrid = W::Scale::kHasGroups && !Layout::kIsDense;

  const Words<4>* codes;
  const Stored* scales;
  const u8* zeros;
  Layout layout;
  u32 chunk_index[kLaneRows];  // from `codes`. It also indexes DenseByteScales
  u32 scale_row[kLaneRows];    // from `scales` and `zeros`
  int chunk;

  // `row_of(i)` is this lane's i-th row within the range. Rows past its end repeat the last one.
  template <class RowOf>
  DEVICE WeightCursor(const W& weight, RowRange range, int first_chunk, RowOf row_of)
      : layout(weight.scales.layout), chunk(first_chunk) {
    const int first = weight.stored_row(range.first);
    const i64 first_scale = layout.row_start(range.expert, first);
    codes = weight.row_codes(range.expert, range.first);
    scales = weight.scales.values + first_scale;
    if constexpr (W::kHasZeroPoints) zeros = weight.zeros.codes + first_scale;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int stored_offset = weight.stored_row(min(row_of(i), range.count - 1));
      chunk_index[i] = u32(stored_offset) * weight.chunks + first_chunk;
      scale_row[i] = layout.row_offset(first, first + stored_offset);
      if constexpr (kIsGrid) pin(scale_row[i]);
    }
    // Keeps the compiler from adding base and offset again at every load, which would cost a
    // twelfth of a step's instructions and some registers.
    codes = pointer_in_register(codes);
    if constexpr (W::Scale::kHasGroups) scales = pointer_in_register(scales);
    if constexpr (W::kHasZeroPoints) zeros = pointer_in_register(zeros);
  }

  DEVICE void load_scales(Chunk<W>& target, int row, int ahead, const Columns& columns) const {
    if constexpr (Chunk<W>::kScalesShareLoad) {
      target.scales[0] = (reinterpret_cast<const u16*>(scales) + chunk_index[row])[ahead];
    } else if constexpr (Layout::kIsDense) {
      constexpr int kSpanChunks = W::kSpan / W::kChunkValues;
      target.scales[0] = (scales + chunk_index[row] / kSpanChunks)[ahead / kSpanChunks];
    } else if constexpr (W::Scale::kHasGroups) {
#pragma unroll
      for (int span = 0; span < Chunk<W>::kSpans; ++span) {
        const u32 index = scale_row[row] + columns[span];
        target.scales[span] = scales[index];
        if constexpr (W::kHasZeroPoints) target.zeros[span] = zeros[index];
      }
    }
  }

  // Loads the chunk that lies `ahead` chunks past the cursor, in each of the lane's kCount rows
  // from `first_row`. Unless `present`, it leaves `targets` as they are.
  template <int kCount>
  DEVICE void load(Chunk<W> (&targets)[kCount], int first_row, int ahead, bool present) const {
    Columns columns;
#pragma unroll
    for (int span = 0; span < Chunk<W>::kSpans; ++span) {
      columns[span] = layout.column((chunk + ahead) * W::kChunkValues + span * W::kSpan);
      if constexpr (kIsGrid) pin(columns[span]);  // or it is recomputed for each row
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!present) continue;
      const Words<4>* source = codes + chunk_index[first_row + i] + ahead;
      targets[i].codes = kStreaming ? load_once(source) : load_with_line(source);
      load_scales(targets[i], first_row + i, ahead, columns);
    }
  }

  DEVICE void advance(int chunks) {
    chunk += chunks;
#pragma unroll
    for (u32& index : chunk_index) {
      index += chunks;
    }
  }
};

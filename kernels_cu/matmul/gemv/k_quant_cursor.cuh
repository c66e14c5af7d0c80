// weight_cursor.cuh's Chunk and WeightCursor for K-quants (formats/k_quants.cuh).
//
// Needs:    a cursor moves by whole blocks, so that a lane always takes the same run of a block.
#pragma once

#include <matmul/gemv/weight_cursor.cuh>

template <class W>
struct Chunk<W, true> {
  using Element = typename W::Element;
  using High = Words<Element::kHighWords == 2 ? 2 : 1>;
  static constexpr int kVectors = kRunValues / kVector;

  Words<4> low;
  High high;
  // With long blocks, two adjacent lanes need the same two words of the header. The even one loads
  // the runs' bytes, and the odd one the block's scales, since an exchange costs less than a
  // scattered load.
  u32 header;

  DEVICE static int span_of(int vector) { return vector * kVector / W::kSpan; }

  template <class Decode>
  DEVICE static Chunk padding() {
    return {};
  }

  // The main loop takes every chunk, and finds out afterwards: see GemvWarp::has_overflowed.
  template <class Decode>
  DEVICE bool has_factor() const {
    return true;
  }

  // The whole warp must call this.
  DEVICE typename Element::Scales scales() const {
    if constexpr (Element::kHasHighInHeader) {
      return {header};
    } else {
      const u32 other = __shfl_xor_sync(kAllLanes, header, 1);
      const bool is_odd = lane_index() % 2;
      return {is_odd ? header : other, is_odd ? other >> 16 : header};
    }
  }

  template <class Decode>
  DEVICE PairScales pair_scales() const {
    const u32 factors = Decode::Codes::factors_of(scales());
    return {factors, broadcast_half(factors, 1)};
  }

  template <class Codes>
  DEVICE Words<4> decode8(int vector) const {
    const auto pair = [&](int t) {
      return Codes::decode_pair(low.word[t], high.word[Element::high_index(t)], t, vector);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

template <class W, int kLaneRows, bool kStreaming>
struct WeightCursor<W, kLaneRows, kStreaming, true> {
  using Element = typename W::Element;
  using High = typename Chunk<W>::High;

  static constexpr int kBlockRuns = Element::kBlockRuns;

  // Each of these is the lane's own part of block 0.
  const u8* low;
  const u8* high;
  const u32* header;
  u32 blocks[kLaneRows];  // the index of the current block in each row, counted from block 0

  template <class RowOf>
  DEVICE WeightCursor(const W& weight, RowRange range, int first_chunk, RowOf row_of) {
    const u32 run = u32(first_chunk) % kBlockRuns, per_row = u32(weight.chunks) / kBlockRuns;
    const auto* codes = reinterpret_cast<const u8*>(weight.row_codes(range.expert, range.first));
    const u32* headers = weight.scales.values + weight.scale_index(range.expert, range.first, 0);
    low = pointer_in_register(codes + run * kChunkBytes);
    if constexpr (W::kHasHighInRows) {
      high = pointer_in_register(codes + Element::kLowBytes + run * sizeof(High));
    }
    header =
        pointer_in_register(headers + (Element::kHasHighInHeader || run % 2 ? 0 : 1 + run / 2));
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 stored_offset = weight.stored_row(min(row_of(i), range.count - 1));
      blocks[i] = stored_offset * per_row + u32(first_chunk) / kBlockRuns;
    }
  }

  template <int kCount>
  DEVICE void load(Chunk<W> (&targets)[kCount], int first_row, int ahead, bool present) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!present) continue;
      const u64 block = u64(blocks[first_row + i]) + ahead / kBlockRuns;
      const u8* source = low + block * Element::kBlockBytes;
      targets[i].low = kStreaming ? load_once(source) : load_with_line(source);
      if constexpr (W::kHasHighInRows) {
        targets[i].high = *reinterpret_cast<const High*>(high + block * Element::kBlockBytes);
      }
      if constexpr (Element::kHasHighInHeader) {
        const Words<2> both = reinterpret_cast<const Words<2>*>(header)[block];
        targets[i].header = both.word[0], targets[i].high = {both.word[1]};
      } else {
        targets[i].header = header[block * Element::kHeaderWords];
      }
    }
  }

  DEVICE void advance(int chunks) {
#pragma unroll
    for (u32& block : blocks) {
      block += chunks / kBlockRuns;
    }
  }
};

// A packed weight matrix W, or a stack of them for experts. The main loops see a quantization
// format only through the `Weight` type. decoders.cuh defines "code", "element" and "pair", and
// scales.cuh defines "group" and "span".
//
// Layout:   codes are [experts, rows, chunks], where a "chunk" is 16 bytes: one vector load. Scales
//           and zero points are laid out as their policies say (scales.cuh). A K-quant's rows also
//           hold high bits, which `chunks` does not count (k_quants.cuh).
#pragma once

#include <matmul/formats/k_quants.cuh>

// Row orders. Each maps the index of a row, as a kernel counts them, to its index in memory.

struct AsStored {
  DEVICE static int stored(int row, int) { return row; }
};

// Even rows come from the first half of the matrix and odd rows from the second. For a fused gate
// and up projection (gate_up) with the gate's rows first, one thread then holds both inputs of each
// gated activation.
struct InterleavedHalves {
  DEVICE static int stored(int row, int rows) { return (row >> 1) + (row & 1) * (rows >> 1); }
};

template <class ElementType, class ScalePolicy, class ZeroPolicy, class RowOrder>
struct Weight {
  using Element = ElementType;
  using Scale = ScalePolicy;
  using Zero = ZeroPolicy;
  using Order = RowOrder;
  static constexpr int kBits = Decoder<Element, bf16>::kBits;
  static constexpr int kChunkValues = 8 * kChunkBytes / kBits;
  static constexpr int kSpan = Scale::Layout::kSpan;
  static constexpr bool kHasZeroPoints = kSame<Zero, ZeroPoints>;
  using Block = BlockTraits<Element>;
  static constexpr bool kHasAddends = Block::kHasMinimum;
  static constexpr int kHighBits = Block::kHighWords;  // of each code, which lie outside its chunk
  static constexpr bool kHasHighInRows = kHighBits > 0 && !Block::kHasHighInHeader;
  // This is about the order of rows. The GEMM's ReadMode kInOrder is about the order along K.
  static constexpr bool kIsInOrder = kSame<Order, AsStored>;

  const Words<4>* codes;
  Scale scales;
  Zero zeros;
  int rows;
  int chunks;

  // The offset of a column's code in its row.
  DEVICE static int byte_of(int column) {
    if constexpr (kBits > 8) {
      return column * (kBits / 8);
    } else if constexpr (kHasHighInRows) {
      return u32(column) / 2 +
             u32(column) / Block::kBlockValues * (Block::kBlockBytes - Block::kLowBytes);
    } else {
      return u32(column) / (8 / kBits);
    }
  }

  // A chunk's index in its row in memory.
  DEVICE static int stored_chunk(int chunk) {
    return kHasHighInRows ? chunk + u32(chunk) / Block::kBlockRuns * (2 * kHighBits) : chunk;
  }

  DEVICE int columns() const { return chunks * kChunkValues; }
  DEVICE int stored_row(int row) const { return Order::stored(row, rows); }

  // The row's index in memory, counted across all experts.
  DEVICE i64 row_index(int expert, int row) const { return i64(expert) * rows + stored_row(row); }

  DEVICE const Words<4>* row_codes(int expert, int row) const {
    return codes + row_index(expert, row) * stored_chunk(chunks);
  }

  DEVICE i64 scale_index(int expert, int row, int column) const {
    return scales.layout.row_start(expert, stored_row(row)) + scales.layout.column(column);
  }
};

// The factors (factors.cuh) and zero points that turn decoded pairs into operands. Each word holds
// two, for two rows or two spans.
struct PairScales {
  u32 factors;
  // Half<T>::kMagic + zero point, since the Int4 decoder gives kMagic + code. For q4_k and q5_k it
  // is the addend instead.
  u32 zeros;

  // One of the two, copied to both halves.
  DEVICE PairScales of_half(int half) const {
    return {broadcast_half(factors, half), broadcast_half(zeros, half)};
  }
};

// Joins a Weight's decoder, factors and zero points, to make MMA operands of type T.
template <class W, class T>
struct Dequantizer {
  using Codes = Decoder<typename W::Element, T>;
  using Fetched = typename W::Scale::Fetched;
  using Factor = Factors<Fetched, Codes, T>;

  // Fills the decoder's table in shared memory, if it has one. All kThreads threads of the CTA call
  // this before they decode anything. Returns whether a barrier must follow.
  template <int kThreads>
  DEVICE static bool prepare() {
    if constexpr (kHasTable<Codes>) Codes::template fill_table<kThreads>();
    return kHasTable<Codes>;
  }

  DEVICE static u32 zero_pair(u32 first, u32 second) {
    return first + (second << 16) + pair_of(Half<T>::kMagic);
  }

  DEVICE static u32 minus_zero_point(u32 pair, u32 zeros) {
    if constexpr (kSame<typename W::Zero, NoZero>) {
      return pair;
    } else if constexpr (W::kHasZeroPoints) {
      return subtract_pairs<T>(pair, zeros);
    } else {
      const u32 zero = typename W::Zero{}.at(0);
      return subtract_pairs<T>(pair, zero_pair(zero, zero));
    }
  }

  DEVICE static u32 scaled(u32 pair, PairScales scales) {
    pair = minus_zero_point(pair, scales.zeros);
    if constexpr (W::kHasAddends) return fma_pairs<T>(pair, scales.factors, scales.zeros);
    return W::Scale::kHasGroups ? multiply_pairs<T>(pair, scales.factors) : pair;
  }

  // The true values of the elements, for the TF32 fallback, which scales them in float32.
  DEVICE static u32 unscaled(u32 pair, u32 zeros) {
    pair = minus_zero_point(pair, zeros);
    return Codes::kShift ? multiply_pairs<T>(pair, pair_of(Half<T>::power(Codes::kShift))) : pair;
  }

  DEVICE static float without_prescale(float acc) {
    return Factor::kPrescale ? exact_mul(acc, power_of_two(-Factor::kPrescale)) : acc;
  }
};

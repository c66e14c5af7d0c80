// Turns codes, in the order that checkpoints store them, into pairs of 16-bit values for the
// tensor cores. Decoder<Element, T> has
//   kBits                    of a code
//   kSmallest, kLargest      the magnitudes of its elements, leaving out 0
//   kShift                   decoded values are the elements over 2^kShift
//   octet(codes)             eight consecutive codes, as four pairs in an order that suits it
//   in_order(x)              eight values of x in that order, which a dot product is blind to
//   columns(word)            a word holds 16 bits of two rows: a pair for each column
//   bytes(a, b, index)       4 bits: byte `index` of two words, as a pair each
//   pair(codes)              8 bits: the low two bytes
#pragma once

#include <common/ptx/logic.cuh>
#include <common/ptx/pairs.cuh>
#include <common/vector.cuh>
#include <matmul/formats/half.cuh>
#include <quantize/elements.cuh>

struct Int4;

template <class Element, class T>
struct Decoder;

// Pair k holds codes k and k + 4 of a word, which stand 16 bits apart already.
struct FourApart {
  static constexpr int kBits = 4;

  DEVICE static Words<4> in_order(Words<4> x) {
    return {__byte_perm(x.word[0], x.word[2], kLowHalves),
            __byte_perm(x.word[0], x.word[2], kHighHalves),
            __byte_perm(x.word[1], x.word[3], kLowHalves),
            __byte_perm(x.word[1], x.word[3], kHighHalves)};
  }
};

// A __byte_perm selector that takes byte `index` of the first word where `pattern` has 0, and of
// the second where it has 4.
DEVICE u32 same_byte_of_each(u32 pattern, int index) {
  return pattern + 0x1111 * index;
}

// A code's sign and three low bits are laid over the sign and the lowest exponents of T.
template <class T>
struct Decoder<E2M1, T> : FourApart {
  static constexpr float kSmallest = 0.5f, kLargest = 6.0f;
  static constexpr int kShift = Half<T>::kExponentBias - 1;
  static constexpr u32 kKept = pair_of(0x8000 | 7 << (Half<T>::kMantissaBits - 1));

  // Each select puts the signs and magnitudes of two pairs the right distance apart at once.
  DEVICE static Words<4> columns(u32 codes) {
    if constexpr (kSame<T, bf16>) {
      const u32 high = select_bits(0x88008800, codes, codes >> 6);
      const u32 low = select_bits(0x88008800, codes << 8, codes << 2);
      return {(low << 4) & kKept, low & kKept, (high << 4) & kKept, high & kKept};
    } else {
      const u32 even = select_bits(0x80808080, codes << 4, codes << 1);
      const u32 odd = select_bits(0x80808080, codes, codes >> 3);
      return {(even << 8) & kKept, (odd << 8) & kKept, even & kKept, odd & kKept};
    }
  }

  DEVICE static Words<4> octet(Words<1> codes) { return columns(codes.word[0]); }

  // The first select lays the low codes in the low half, and the high codes 16 bits above them.
  DEVICE static Words<2> bytes(u32 first, u32 second, int index) {
    if constexpr (kSame<T, bf16>) {
      const u32 bytes = __byte_perm(first, second, same_byte_of_each(0x0040, index));
      const u32 codes = select_bits(0xF0000F00, bytes, bytes << 12);
      const u32 both = select_bits(0x88008800, codes, codes >> 6);
      return {both & kKept, (both << 4) & kKept};
    } else {
      const u32 bytes = __byte_perm(first, second, same_byte_of_each(0x4040, index));
      const u32 codes = select_bits(0xFFFF0000, bytes, bytes << 4);
      const u32 both = select_bits(0x80808080, codes, codes >> 3);
      return {(both << 8) & kKept, both & kKept};
    }
  }
};

// Gives Half<T>::kCounting plus the code. Subtracting the zero point takes that away too.
template <class T>
struct Decoder<Int4, T> : FourApart {
  static constexpr float kSmallest = 1.0f, kLargest = 15.0f;
  static constexpr int kShift = 0;

  DEVICE static u32 low_nibbles(u32 codes) {
    return select_bits(pair_of(0xF), codes, pair_of(Half<T>::kCounting));
  }

  DEVICE static Words<4> columns(u32 codes) {
    return {low_nibbles(codes), low_nibbles(codes >> 4), low_nibbles(codes >> 8),
            low_nibbles(codes >> 12)};
  }

  DEVICE static Words<4> octet(Words<1> codes) { return columns(codes.word[0]); }

  DEVICE static Words<2> bytes(u32 first, u32 second, int index) {
    const u32 bytes = __byte_perm(first, second, same_byte_of_each(0x4040, index));
    const u32 codes = select_bits(0xFFFF0000, bytes >> 4, bytes);
    return {low_nibbles(codes), low_nibbles(codes >> 8)};
  }
};

// `columns` for a decoder whose pairs are bytes: the two codes of a column go into one byte first.
template <class Codes>
DEVICE Words<4> columns_by_bytes(u32 codes) {
  const u32 swapped = select_bits(0x0000FFFF, codes >> 12, codes << 12);
  const Words<4> pairs = Codes::octet({select_bits(0xF0F00F0F, codes, swapped)});
  return {pairs.word[0], pairs.word[2], pairs.word[1], pairs.word[3]};
}

// A table in registers. Four codes are the selector of a byte permutation, which reaches eight
// bytes: so the low and the high bytes of the values are looked up apart, in each half of the
// table.
template <class T>
struct Decoder<NF4, T> {
  static constexpr int kBits = 4;
  static constexpr float kSmallest = 0.0795f, kLargest = 1.0f;
  static constexpr int kShift = 0;

  // Byte kByte of four values from kFirst.
  template <int kFirst, int kByte>
  static constexpr u32 kTable =
      (nearest_half<T>(kNf4ValueBits[kFirst]) >> 8 * kByte & 0xFF) |
      (nearest_half<T>(kNf4ValueBits[kFirst + 1]) >> 8 * kByte & 0xFF) << 8 |
      (nearest_half<T>(kNf4ValueBits[kFirst + 2]) >> 8 * kByte & 0xFF) << 16 |
      (nearest_half<T>(kNf4ValueBits[kFirst + 3]) >> 8 * kByte & 0xFF) << 24;

  template <int kByte>
  DEVICE static u32 look_up(u32 within_half, u32 halves) {
    return permute(permute(kTable<0, kByte>, kTable<4, kByte>, within_half),
                   permute(kTable<8, kByte>, kTable<12, kByte>, within_half), halves);
  }

  // Codes 4 * quad to 4 * quad + 3 of a word.
  DEVICE static Words<2> four(u32 codes, int quad) {
    const u32 within_half = (codes & 0x77777777) >> 16 * quad;
    const u32 halves = select_bits(0x44444444, codes >> 1, 0x32103210) >> 16 * quad;
    const u32 low = look_up<0>(within_half, halves), high = look_up<1>(within_half, halves);
    return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  }

  DEVICE static Words<4> octet(Words<1> codes) {
    const Words<2> first = four(codes.word[0], 0), second = four(codes.word[0], 1);
    return {first.word[0], first.word[1], second.word[0], second.word[1]};
  }

  DEVICE static Words<4> in_order(Words<4> x) { return x; }

  DEVICE static Words<4> columns(u32 codes) { return columns_by_bytes<Decoder>(codes); }

  DEVICE static Words<2> bytes(u32 first, u32 second, int index) {
    return four(__byte_perm(first, second, same_byte_of_each(0x0040, index)), 0);
  }
};

// The same from a table of all 256 pairs in shared memory, for a third of the logic instructions.
// Each lane has a copy in a bank of its own, which makes 32 KiB.
struct TabledNF4;

template <class T>
struct Decoder<TabledNF4, T> : Decoder<NF4, T> {
  static constexpr int kEntries = 256;
  static constexpr int kEntryVectors = kWarp / 4;
  static constexpr int kEntryShift = 7;  // from a byte of codes to its offset

  DEVICE static Words<4>* table() {
    __shared__ Words<4> vectors[kEntries * kEntryVectors];
    return vectors;
  }

  template <int kThreads>
  DEVICE static void fill_table() {
#pragma unroll
    for (int first = 0; first < kEntries; first += kThreads) {
      const int entry = first + threadIdx.x;
      if (entry >= kEntries) return;
      const u32 pair = Decoder<NF4, T>::four(entry, 0).word[0];
#pragma unroll
      for (int i = 0; i < kEntryVectors; ++i) {
        table()[entry * kEntryVectors + (i ^ entry % kEntryVectors)] = {pair, pair, pair, pair};
      }
    }
  }

  DEVICE static u32 pair_at(u32 offset) {
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(table()) + offset);
  }

  DEVICE static Words<4> octet(Words<1> codes) {
    const auto pair = [&](int byte) {
      const u32 word = codes.word[0];
      const u32 moved = byte ? word >> (8 * byte - kEntryShift) : word << kEntryShift;
      return pair_at(select_bits(0xFF << kEntryShift, moved, lane_index() * sizeof(u32)));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  DEVICE static Words<4> columns(u32 codes) { return columns_by_bytes<Decoder>(codes); }

  DEVICE static Words<2> bytes(u32 first, u32 second, int index) {
    const auto pair = [&](u32 word) {
      const u32 entry = __byte_perm(word, 0, 0x4440 + index);
      return pair_at((entry << kEntryShift) + lane_index() * sizeof(u32));
    };
    return {pair(first), pair(second)};
  }
};

template <class Codes>
constexpr bool kHasTable = false;
template <class T>
constexpr bool kHasTable<Decoder<TabledNF4, T>> = true;

// What 8-bit elements have in common. `Self::two(codes, first, second)` decodes two bytes of a
// word.
template <class Self>
struct ByteDecoder {
  static constexpr int kBits = 8;
  static constexpr int kShift = 0;

  DEVICE static u32 pair(u32 codes) { return Self::two(codes, 0, 1); }

  DEVICE static Words<4> octet(Words<2> codes) {
    return {Self::two(codes.word[0], 0, 1), Self::two(codes.word[0], 2, 3),
            Self::two(codes.word[1], 0, 1), Self::two(codes.word[1], 2, 3)};
  }

  DEVICE static Words<4> in_order(Words<4> x) { return x; }

  DEVICE static Words<2> columns(u32 codes) {
    const u32 by_column = __byte_perm(codes, 0, 0x3120);
    return {Self::two(by_column, 0, 1), Self::two(by_column, 2, 3)};
  }
};

// Bytes `first` and `second` of `codes`, each under the lowest byte of `above`.
DEVICE u32 under_byte(u32 above, u32 codes, int first, int second) {
  return __byte_perm(codes, above, 0x4040 + first + (second << 8));
}

// The same bytes, each over a byte of zeros.
DEVICE u32 over_zeros(u32 codes, int first, int second) {
  return __byte_perm(codes, 0, 0x0404 + (first << 4) + (second << 12));
}

// Both are counted from Half<T>::kCounting: the low seven bits, less the sign bit's 128.
template <class T>
struct Decoder<Int8, T> : ByteDecoder<Decoder<Int8, T>> {
  static constexpr float kSmallest = 1.0f, kLargest = 128.0f;

  DEVICE static u32 two(u32 codes, int first, int second) {
    const u32 counted = under_byte(Half<T>::kCounting >> 8, codes, first, second);
    if constexpr (kSame<T, f16>) {
      return subtract_pairs<T>(counted ^ pair_of(0x80), pair_of(Half<T>::kCounting | 0x80));
    } else {
      return subtract_pairs<T>(counted & pair_of(0xFF7F), counted & pair_of(0xFF80));
    }
  }
};

// float16 values with few enough bits to be exact in T. Infinity and NaN are kept.
template <class T>
DEVICE u32 from_f16_pair(u32 pair) {
  if constexpr (kSame<T, f16>) {
    return pair;
  } else {
    return __byte_perm(bits_of(first_of_pair<f16>(pair)), bits_of(second_of_pair<f16>(pair)),
                       kHighHalves);
  }
}

template <class T>
struct Decoder<E4M3, T> : ByteDecoder<Decoder<E4M3, T>> {
  static constexpr float kSmallest = 0x1p-9f, kLargest = 448.0f;

  // The two bytes are neighbours.
  DEVICE static u32 two(u32 codes, int first, int) {
    return from_f16_pair<T>(E4M3::decode_pair(u16(codes >> 8 * first)));
  }
};

template <class T>
struct Decoder<E5M2, T> : ByteDecoder<Decoder<E5M2, T>> {
  static constexpr float kSmallest = 0x1p-16f, kLargest = 57344.0f;

  DEVICE static u32 two(u32 codes, int first, int second) {
    return from_f16_pair<T>(over_zeros(codes, first, second));
  }
};

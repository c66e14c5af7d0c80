// Decodes MXFP4 weights, as the checkpoint stores them, into tensor core operands.
//
// A code's sign and three low bits, laid over the sign and lowest exponents of T, make a "tiny"
// value: the element times a small power of two. One multiplication by a factor made from the scale
// byte then gives the weight, exactly, if T can hold both the factor and the weight.
#pragma once

#include <common/ptx/logic.cuh>
#include <common/vector.cuh>
#include <quantize/rules.cuh>

constexpr int kBlock = 32;  // weights under one scale
constexpr int kBlockBytes = 16;
constexpr int kUnitScale = 127;
constexpr u32 kTwice = 0x00010001;  // times a 16-bit value, gives a pair of it

struct Weights {
  const Words<4>* codes;  // [experts, rows, blocks]
  const u8* scales;       // the same
  int rows;
  int blocks;
};

// The factor for scale byte e has exponent field e + kOffset.
template <class T>
struct WeightFormat;

template <>
struct WeightFormat<bf16> {
  static constexpr int kMantissaBits = 7;
  static constexpr int kOffset = 126;
  static constexpr int kLowest = 0;
  static constexpr int kLowestBoosted = 0;
  static constexpr int kHighestBoosted = 252;
};

template <>
struct WeightFormat<f16> {
  static constexpr int kMantissaBits = 10;
  static constexpr int kOffset = -98;
  static constexpr int kLowest = 104;
  static constexpr int kLowestBoosted = 111;
  static constexpr int kHighestBoosted = 140;
};

// Above this scale byte the factor overflows, in either type.
constexpr int kHighestDirect = 128;

// How a set of scales is applied.
enum Scaling : u32 {
  kDirect,   // one multiplication
  kBoosted,  // by a constant first, so that the factors can be smaller
  kWide,     // T cannot hold the weights, so each block's sums are scaled in float32
};

template <class T>
struct Factors : WeightFormat<T> {
  using Format = WeightFormat<T>;
  static constexpr int kBoostBits = Format::kHighestBoosted - kHighestDirect;
  static constexpr u32 kOne = kSame<T, bf16> ? 0x3F80 : 0x3C00;
  static constexpr u32 kBoost = (kOne + (kBoostBits << Format::kMantissaBits)) * kTwice;
  static constexpr u32 kUnit = ((kUnitScale + Format::kOffset) << Format::kMantissaBits) * kTwice;

  DEVICE static Scaling scaling(int lowest, int highest) {
    if (lowest >= Format::kLowest && highest <= kHighestDirect) return kDirect;
    return lowest >= Format::kLowestBoosted && highest <= Format::kHighestBoosted ? kBoosted
                                                                                  : kWide;
  }

  // From two scale bytes, 16 bits apart. Under kWide they are left as they are.
  DEVICE static u32 of(u32 scales, Scaling scaling) {
    const int offset = scaling == kWide ? 0 : Format::kOffset - (scaling == kBoosted) * kBoostBits;
    const u32 unit = scaling == kWide ? 1 : 1 << Format::kMantissaBits;
    return scales * unit + offset * unit * kTwice;
  }
};

// The bits of a pair of tiny values.
template <class T>
constexpr u32 kTinyBits = (0x8000 | 7 << (WeightFormat<T>::kMantissaBits - 1)) * kTwice;

// Eight codes as four tiny pairs. Pair k holds codes k and k + 4, which stand 16 bits apart
// already. Each select puts the signs and magnitudes of two pairs the right distance apart at once.
template <class T>
DEVICE Words<4> decode_word(u32 codes) {
  constexpr u32 kKept = kTinyBits<T>;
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

// Eight activations in the order of decode_word. A dot product does not mind, if both sides agree.
DEVICE Words<4> in_decoded_order(Words<4> values) {
  return {__byte_perm(values.word[0], values.word[2], kLowHalves),
          __byte_perm(values.word[0], values.word[2], kHighHalves),
          __byte_perm(values.word[1], values.word[3], kLowHalves),
          __byte_perm(values.word[1], values.word[3], kHighHalves)};
}

// Byte `index` of each of two words as a tiny pair, for activations that cannot be reordered. The
// first select lays the low codes in the low half, and the high codes 16 bits above them.
template <class T>
DEVICE Words<2> decode_bytes(u32 first, u32 second, int index) {
  constexpr u32 kKept = kTinyBits<T>;
  if constexpr (kSame<T, bf16>) {
    const u32 bytes = __byte_perm(first, second, 0x0040 + 0x1111 * index);
    const u32 codes = select_bits(0xF0000F00, bytes, bytes << 12);
    const u32 both = select_bits(0x88008800, codes, codes >> 6);
    return {both & kKept, (both << 4) & kKept};
  } else {
    const u32 bytes = __byte_perm(first, second, 0x4040 + 0x1111 * index);
    const u32 codes = select_bits(0xFFFF0000, bytes, bytes << 4);
    const u32 both = select_bits(0x80808080, codes, codes >> 3);
    return {(both << 8) & kKept, both & kKept};
  }
}

// Decodes MXFP4 weights, as the checkpoint stores them, into tensor core operands.
#pragma once

#include <common/ptx/logic.cuh>
#include <common/vector.cuh>
#include <quantize/rules.cuh>

constexpr int kBlock = 32;  // weights under one scale
constexpr int kBlockBytes = 16;
constexpr u32 kUnitScale = 127;

// A code's three low bits, laid over T's lowest exponents, are its value times 1 / kToUnits.
// T holds every weight exactly under the scale bytes from kLowest to kHighest.
template <class T>
struct WeightFormat;

template <>
struct WeightFormat<bf16> {
  static constexpr int kMagnitudeShift = 6;
  static constexpr u32 kToUnits = 0x7E807E80;  // 2^126
  static constexpr u32 kLowest = 0;
  static constexpr u32 kHighest = 252;
};

template <>
struct WeightFormat<f16> {
  static constexpr int kMagnitudeShift = 9;
  static constexpr u32 kToUnits = 0x74007400;  // 2^14
  static constexpr u32 kLowest = 104;
  static constexpr u32 kHighest = 140;
};

template <class T>
DEVICE bool scale_fits(u32 scale) {
  return scale - WeightFormat<T>::kLowest <= WeightFormat<T>::kHighest - WeightFormat<T>::kLowest;
}

// A scale that fits, twice over.
template <class T>
DEVICE u32 scale_pair(u32 scale) {
  if constexpr (kSame<T, bf16>) {
    return max(scale * 0x00800080, 0x00400040u);
  } else {
    const float value = float_of(scale << kFloatMantissaBits);
    return pack_pair<f16>(value, value);
  }
}

// Eight codes as four pairs of unscaled elements. Pair k holds codes k and k + 4, which stand 16
// bits apart already. A dot product does not mind, if its other side is put in the same order.
template <class T>
DEVICE Words<4> decode_word(u32 codes) {
  constexpr int kShift = WeightFormat<T>::kMagnitudeShift;
  constexpr u32 kKept = 0x80008000 | 0x00070007 << kShift;
  // Each select puts two codes' signs and magnitudes the right distance apart at once.
  Words<4> pairs;
  if constexpr (kSame<T, bf16>) {
    const u32 high = select_bits(0x88008800, codes, codes >> 6);
    const u32 low = select_bits(0x88008800, codes << 8, codes << 2);
    pairs = {(low << 4) & kKept, low & kKept, (high << 4) & kKept, high & kKept};
  } else {
    const u32 even = select_bits(0x80808080, codes << 4, codes << 1);
    const u32 odd = select_bits(0x80808080, codes, codes >> 3);
    pairs = {(even << 8) & kKept, (odd << 8) & kKept, even & kKept, odd & kKept};
  }
#pragma unroll
  for (u32& pair : pairs.word) {
    pair = multiply_pairs<T>(pair, WeightFormat<T>::kToUnits);
  }
  return pairs;
}

// Eight activations in the order of decode_word.
DEVICE Words<4> in_decoded_order(Words<4> values) {
  return {__byte_perm(values.word[0], values.word[2], kLowHalves),
          __byte_perm(values.word[0], values.word[2], kHighHalves),
          __byte_perm(values.word[1], values.word[3], kLowHalves),
          __byte_perm(values.word[1], values.word[3], kHighHalves)};
}

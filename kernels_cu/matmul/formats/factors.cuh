// Turns scales into factors: 16-bit values by which decoded codes become the operands of the tensor
// cores. Factors<Encoding, Codes, T>, where Codes is a Decoder, has
//   kBias                    operands are the weights times 2^kBias, which the sums shed at the end
//   kAlwaysDirect            whether every scale has a factor
//   is_direct(scale)         whether this one has: T holds it, and every weight that it makes
//   kFiller                  such a scale, for places outside the matrix
//   of(first, second)        the factors of two such scales, as a pair
// and for scales that are bytes, on two of them kByteGap bytes apart in a word,
//   of_bytes(two, scaling)
#pragma once

#include <matmul/formats/decoders.cuh>
#include <matmul/formats/scales.cuh>

// How a set of scales is applied.
enum Scaling : u32 {
  kDirect,   // one multiplication
  kBoosted,  // by a constant first, so that the factors can be smaller
  kWide,     // T cannot hold the weights, so they are scaled in float32: see mma/wide.cuh
};

// Ordinary weights are near the bottom of float16's range. This moves those up to 16 to its top.
template <class Codes, class T>
constexpr int kBiasIntoRange = kSame<T, f16> && Codes::kShift == 0 ? 12 : 0;

// Scales of any size. The factor is rounded to T, and so is the weight.
template <class Encoding, class Codes, class T>
struct Factors {
  static constexpr int kBias = kBiasIntoRange<Codes, T>;
  static constexpr int kExponent = Codes::kShift + kBias;
  static constexpr bool kAlwaysDirect = kSame<T, bf16> && kExponent == 0;  // float32's own range
  static constexpr u32 kFiller = 0;

  static constexpr double kLeast = two_to(1 - Half<T>::kExponentBias);    // normal value of T
  static constexpr double kMost = 1.98 * two_to(Half<T>::kExponentBias);  // with room to round
  static constexpr double kSmallestDecoded = Codes::kSmallest * two_to(-Codes::kShift);
  static constexpr double kLargestDecoded = Codes::kLargest * two_to(-Codes::kShift);
  static constexpr float kLowest =
      kLeast / (kSmallestDecoded < 1 ? kSmallestDecoded : 1) * two_to(-kExponent);
  static constexpr float kHighest =
      kMost / (kLargestDecoded > 1 ? kLargestDecoded : 1) * two_to(-kExponent);

  DEVICE static bool is_direct(u32 scale) {
    const u32 size = bits_of(Encoding::decode(scale)) & kMagnitudeBits;
    return kAlwaysDirect | (size == 0) | ((size >= bits_of(kLowest)) & (size <= bits_of(kHighest)));
  }

  DEVICE static float factor(u32 scale) {
    const float value = Encoding::decode(scale);
    return kExponent ? exact_mul(value, power_of_two(kExponent)) : value;
  }

  DEVICE static u32 of(u32 first, u32 second) {
    if constexpr (kSame<Encoding, HalfScale<T>> && kExponent == 0) {
      return first | second << 16;
    } else {
      return pack_pair<T>(factor(first), factor(second));
    }
  }
};

// Powers of two, under which every weight is exact.
template <class Codes, class T>
struct Factors<E8M0Scale, Codes, T> {
  static constexpr int kBias = kBiasIntoRange<Codes, T>;
  static constexpr bool kAlwaysDirect = false;
  static constexpr int kByteGap = 2;

  // The factor of scale byte e has the exponent field e + kOffset.
  static constexpr int kOffset = Half<T>::kExponentBias - kFloatBias + Codes::kShift + kBias;
  static constexpr int kTopField = 2 * Half<T>::kExponentBias;

  // floor(log2(value))
  DEVICE static constexpr int exponent_of(double value) {
    return value < 1 ? exponent_of(2 * value) - 1 : value < 2 ? 0 : exponent_of(value / 2) + 1;
  }
  DEVICE static constexpr int at_least(int bound, int value) {
    return value < bound ? bound : value;
  }

  // A factor must be normal and finite. A weight may be subnormal, if it loses no bit.
  static constexpr int kLowBit = exponent_of(Codes::kSmallest) - Codes::kShift;
  static constexpr int kHighBit = exponent_of(Codes::kLargest) - Codes::kShift;
  static constexpr int kLowest =
      at_least(0, at_least(1, 1 - Half<T>::kMantissaBits - kLowBit) - kOffset);
  static constexpr int kHighest = kTopField - at_least(0, kHighBit) - kOffset;
  static constexpr u32 kFiller = kHighest;

  // Where decoded values are so small that the factor overflows before the weight does.
  static constexpr int kBoostBits = at_least(0, -kHighBit);
  static constexpr int kLowestBoosted = at_least(kLowest, 1 + kBoostBits - kOffset);
  static constexpr u32 kBoost = pair_of(Half<T>::power(kBoostBits));

  DEVICE static bool is_direct(u32 scale) { return scale - kLowest <= kHighest - kLowest; }

  DEVICE static Scaling scaling(int lowest, int highest) {
    if (lowest >= kLowest && highest <= kHighest) return kDirect;
    return lowest >= kLowestBoosted && highest <= kHighest + kBoostBits ? kBoosted : kWide;
  }

  DEVICE static u32 of_bytes(u32 two, Scaling scaling) {
    constexpr u32 kField = 1 << Half<T>::kMantissaBits;
    return two * kField + pair_of((kOffset - (scaling == kBoosted) * kBoostBits) * kField);
  }

  DEVICE static u32 of(u32 first, u32 second) { return of_bytes(first | second << 16, kDirect); }
};

// An E4M3 scale times an E2M1 element has six significant bits, and is exact in either type.
template <class Codes, class T>
struct Factors<E4M3Scale, Codes, T> {
  static constexpr int kBias = -7;  // so that T holds the factor of 448
  static constexpr bool kAlwaysDirect = true;
  static constexpr int kByteGap = 1;
  static constexpr u32 kFiller = 0;

  DEVICE static bool is_direct(u32) { return true; }

  DEVICE static u32 of_bytes(u32 two, Scaling) {
    return multiply_pairs<T>(Decoder<E4M3, T>::pair(two),
                             pair_of(Half<T>::power(Codes::kShift + kBias)));
  }

  DEVICE static u32 of(u32 first, u32 second) { return of_bytes(first | second << 8, kDirect); }
};

template <class Codes, class T>
struct Factors<NoScale, Codes, T> {
  static_assert(Codes::kShift == 0);
  static constexpr int kBias = 0;
  static constexpr bool kAlwaysDirect = true;
  static constexpr u32 kFiller = 0;

  DEVICE static bool is_direct(u32) { return true; }
  DEVICE static u32 of(u32, u32) { return 0; }
};

// Whether some scales are kBoosted.
template <class F>
constexpr bool kMayBoost = false;
template <class Codes, class T>
constexpr bool kMayBoost<Factors<E8M0Scale, Codes, T>> =
    Factors<E8M0Scale, Codes, T>::kBoostBits > 0;

// What the GEMV and GEMM kernels need of K-quants (quantize/k_quants.cuh).
//
// To the main loops a K-quant is a 4-bit format whose chunk is the nibbles of one run. The run's
// high bits and its two bytes of scales travel beside that chunk.
//
// With a minimum, a weight is (code - middle) * factor + addend, where the addend is the value of
// the middle code. It is usually small, so rounding it to 16 bits costs much less than rounding the
// minimum would.
#pragma once

#include <matmul/formats/factors.cuh>
#include <quantize/k_quants.cuh>

// A K-quant's traits, which have these values for any other element.
template <class Element>
struct BlockTraits {
  static constexpr bool kIsKQuant = false, kHasMinimum = false, kHasHighInHeader = false;
  static constexpr int kHighWords = 0, kBlockRuns = 1;
};

template <int kBits, int kBlock>
struct BlockTraits<KQuant<kBits, kBlock>> : KQuant<kBits, kBlock> {
  static constexpr bool kIsKQuant = true;
};

template <class Element>
constexpr bool kIsKQuant = BlockTraits<Element>::kIsKQuant;

template <int kCodeBits, int kBlock, class T>
struct Decoder<KQuant<kCodeBits, kBlock>, T> {
  using Element = KQuant<kCodeBits, kBlock>;
  static constexpr int kBits = 4;  // in a chunk
  static constexpr int kShift = 0;

  // Codes 8 * k8 + 2t and the next, from word t of a run's nibbles, as Half<T>::kMagic + code.
  DEVICE static u32 decode_pair(u32 low, u32 high, int t, int k8) {
    const u32 codes = Element::codes_of(low, high, t, k8 / 2) >> k8 % 2 * 8;
    return select_bits(pair_of(Element::kCodeMask), codes, pair_of(Half<T>::kMagic));
  }

  DEVICE static Words<4> in_order(Words<4> x) { return x; }

  // With a minimum: the run's factor and its addend. Without: the factors of its two halves.
  DEVICE static u32 factors_of(typename Element::Scales scales) {
    const float first = scales.scale(0);
    return pack_pair<T>(first, Element::kHasMinimum
                                   ? exact_fma(first, Element::kMiddle, -scales.minimum())
                                   : scales.scale(1));
  }

  // For the TF32 fallback: a weight in float32. `index` picks a code of a decoded pair, and `half`
  // is the half of the run in which that lies.
  DEVICE static float weight_of(u32 pair, int index, typename Element::Scales scales, int half) {
    constexpr u32 kZero = Half<T>::kMagic + (Element::kHasMinimum ? 0 : Element::kMiddle);
    pair = subtract_pairs<T>(pair, pair_of(kZero));
    const float element = index ? second_of_pair<T>(pair) : first_of_pair<T>(pair);
    return Element::kHasMinimum ? exact_fma(element, scales.scale(0), -scales.minimum())
                                : exact_mul(element, scales.scale(half));
  }
};

// The encoding and the layout of the headers, as formats/scales.cuh has them for other formats.
struct KQuantScale {
  using Stored = u32;
};

template <class Element>
struct KQuantHeaders {
  static constexpr int kSpan = Element::kGroup;
  static constexpr bool kIsDense = false;

  int per_row;  // words
  int rows;

  DEVICE i64 row_start(int expert, int row) const { return (i64(expert) * rows + row) * per_row; }
  DEVICE int column(int k) const { return u32(k) / Element::kBlockValues * Element::kHeaderWords; }
};

// Every factor, addend and weight is a multiple of 2^-24, as float16's subnormals are, so none
// underflows and there is no prescale. bfloat16 holds the largest too.
//
// In float16 a block has factors if d and dmin are under 2 in magnitude, which keeps all three
// under 2^14 whatever its other bytes are. That is stricter than need be, but it is the top bit of
// each exponent, so one instruction tests a header's first word, or the OR of many. The GEMV
// kernels need no such test, since they look for overflow in their sums.
template <int kBits, int kBlock, class T>
struct Factors<KQuantScale, Decoder<KQuant<kBits, kBlock>, T>, T> {
  static constexpr int kPrescale = 0;
  static constexpr bool kAlwaysHasFactor = kSame<T, bf16>;
  static constexpr u32 kTwo = Half<f16>::power(1);
  static constexpr u32 kLargeBits = KQuant<kBits, kBlock>::kHasMinimum ? pair_of(kTwo) : kTwo;

  DEVICE static bool has_factor(u32 outer) { return kAlwaysHasFactor || !(outer & kLargeBits); }
};

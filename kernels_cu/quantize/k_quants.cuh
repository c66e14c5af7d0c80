// GGUF's K-quants, q4_k, q5_k and q6_k, in the order that `load` gives their bytes.
//
// Layout:   a "block" is 256 consecutive values of a row, and a "run" is 32 of those. A block's
//           codes are the low nibbles of its eight runs, 16 bytes for each, and then their high
//           bits, 0, 4 or 8 bytes for each. Word t of a run's nibbles holds values 2t and 2t + 1 of
//           every eight, which are the ones that lane 4g + t gives to an MMA:
//
//             nibble     0    1     2    3     4    5     6    7
//             value      0   16     8   24     1   17     9   25      plus 2t
//
//           The high bits of the code in nibble p of byte b of word t are in byte b too, in field
//           2t + p, counting fields through the run's one or two words.
//
//           Scales are an array of their own, with a "header" of five words for each block. The
//           first has the float16 values d and dmin, and the others have two bytes for each run:
//             q4_k, q5_k   scale and minimum:       value = d * scale * code - dmin * minimum
//             q6_k         a signed scale for each 16:   value = d * scale * (code - 32)
//
//           q5_0 is KQuant<5, 32>, whose block is a single run. Its codes are only the nibbles, and
//           its header has two words: d in the low half of the first, and then the high bits.
//             q5_0         value = d * (code - 16)
#pragma once

#include <common/ptx/convert.cuh>
#include <common/ptx/exact.cuh>
#include <common/ptx/logic.cuh>

constexpr int kRunValues = 32;

template <int kBits, int kBlockLength = 256>
struct KQuant {
  static constexpr int kBlockValues = kBlockLength;
  static constexpr int kBlockRuns = kBlockValues / kRunValues;
  static constexpr int kHighWords = kBits - 4;  // for each run
  static constexpr bool kHasHighInHeader = kBlockRuns == 1;
  static constexpr int kHeaderWords = kHasHighInHeader ? 2 : 5;
  static constexpr int kLowBytes = kBlockValues / 2;
  static constexpr int kBlockBytes = kHasHighInHeader ? kLowBytes : kBlockValues * kBits / 8;
  static constexpr int kGroup = kBits == 6 ? 16 : 32;  // the values that share a scale
  static constexpr bool kHasMinimum = kBits < 6 && !kHasHighInHeader;
  static constexpr int kMiddle = 1 << (kBits - 1);  // of the codes
  static constexpr u32 kCodeMask = (1 << kBits) - 1;

  // Which of a run's words of high bits goes with word t of its nibbles.
  DEVICE static int high_index(int t) { return t * kHighWords / 4; }

  // The four codes whose low bits are nibble p of each byte of word t. Each is in the low bits of a
  // byte, and the bits above it are arbitrary.
  DEVICE static u32 codes_of(u32 low, u32 high, int t, int p) {
    if constexpr (kHighWords == 0) {
      return low >> 4 * p;
    } else {
      const u32 field = (2 * t + p) * kHighWords % 8;
      return select_bits(0x0F0F0F0F, low >> 4 * p, __funnelshift_r(high, high, field - 4));
    }
  }

  // What a run takes from its header: the first word, and its own two bytes. Both products are
  // exact in float32.
  struct Scales {
    u32 outer;
    u32 inner;

    // `half` picks the first or the second 16 values.
    DEVICE float scale(int half) const {
      if (kHasHighInHeader) return first_of_pair<f16>(outer);
      const int byte = kHasMinimum ? int(inner & 0xFF) : int(i8(inner >> 8 * half));
      return exact_mul(first_of_pair<f16>(outer), float(byte));
    }

    DEVICE float minimum() const {
      return exact_mul(second_of_pair<f16>(outer), float(inner >> 8 & 0xFF));
    }
  };
};

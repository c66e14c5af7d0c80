// Turns 4-bit codes into E4M3 for the 8-bit tensor cores. Four codes in their stored order are the
// selector of a byte permutation, which looks them up in a table held in registers. Which table
// depends on the scales, so a block keeps them all in shared memory. ToE4M3<Element> has
//   Table                        and `entry(index)`, which makes one
//   four(codes, table)           the low four codes, as bytes
//   table_offset(tables, step)   in bytes, from the word that the loader left for a row and a stage
#pragma once

#include <matmul/formats/decoders.cuh>

constexpr int kTables = 16;

template <class Element>
struct ToE4M3;

// A row's 128 values share the largest of their four scales, which goes on their sum. Table d holds
// the elements under a scale 2^d below that. They are exact up to d = 13, and 0 from 15.
//
// A code's sign makes the permutation give 0, so one lookup finds the positive elements, and
// another finds the negative ones by the inverted codes. A table's bytes must be under 128 for
// that, so those are stored halved.
template <>
struct ToE4M3<E2M1> {
  struct alignas(16) Table {
    Words<2> positive;
    Words<2> negative;  // from the largest down
  };
  static constexpr int kHeadroom = 6;  // the largest element times 2^6 is within E4M3

  DEVICE static Table entry(int index) {
    constexpr u32 kEvenBytes = 0xFEFEFEFE, kSigns = 0x80808080, kReversed = 0x0123;
    const float unit = index == kTables - 1 ? 0.0f : power_of_two(kHeadroom - index);
    const Floats magnitudes{{0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f}};
    const Words<2> bytes = E4M3::encode(magnitudes.map([&](float each) { return each * unit; }));
    const u32 low = bytes.word[0] & kEvenBytes, high = bytes.word[1] & kEvenBytes;
    const auto negated = [](u32 four) { return __byte_perm(four | kSigns, 0, kReversed) / 2; };
    return {{low, high}, {negated(high), negated(low)}};
  }

  DEVICE static u32 four(u32 codes, Table table) {
    const u32 inverted = codes * 0xFFFF + 0xFFFF;  // the low half; this spares the busy logic unit
    return permute(table.positive.word[0], table.positive.word[1], codes) +
           2 * permute(table.negative.word[0], table.negative.word[1], inverted);
  }

  DEVICE static u32 table_offset(u32 tables, int step) {
    return __byte_perm(tables, 0, 0x4440 + step);
  }
};

// Table z holds each code less the zero point z: integers within 15, which are exact.
template <>
struct ToE4M3<Int4> {
  using Table = Words<4>;

  DEVICE static Table entry(int zero) {
    const Floats codes{{0.0f, 1.0f, 2.0f, 3.0f, 4.0f, 5.0f, 6.0f, 7.0f}};
    const auto half = [&](int first) {
      return E4M3::encode(codes.map([&](float code) { return code + float(first - zero); }));
    };
    const Words<2> low = half(0), high = half(8);
    return {low.word[0], low.word[1], high.word[0], high.word[1]};
  }

  DEVICE static u32 four(u32 codes, Table table) {
    const u32 within_half = codes & 0x7777;
    return permute(permute(table.word[0], table.word[1], within_half),
                   permute(table.word[2], table.word[3], within_half),
                   select_bits(0x4444, codes >> 1, 0x3210));
  }

  DEVICE static u32 table_offset(u32 tables, int) { return tables; }
};

template <class Element>
DEVICE auto* e4m3_tables() {
  __shared__ typename ToE4M3<Element>::Table tables[kTables];
  return tables;
}

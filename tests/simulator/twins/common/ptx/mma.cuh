#pragma once

#include <common/ptx/convert.cuh>

// `dot` multiplies a word of a by a word of b.
template <class Dot>
void add_products(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2], Dot dot) {
  struct Operands {
    u32 a[4];
    u32 b[2];
  };
  const auto lanes = sim::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const int lane = simulated_lane();
  for (int i = 0; i < 4; ++i) {
    double sum = sim::from_float(sums[i]);
    for (int t = 0; t < 4; ++t) {
      const Operands row = lanes[lane / 4 * 4 + t];
      const Operands column = lanes[(lane % 4 * 2 + i % 2) * 4 + t];
      sum += dot(row.a[i / 2], column.b[0]) + dot(row.a[2 + i / 2], column.b[1]);
    }
    sums[i] = sim::exact_narrow(sum);
  }
}

template <class T>
void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  add_products(sums, a, b, [](u32 row, u32 column) {
    return half_of_pair<T>(row, 0) * half_of_pair<T>(column, 0) +
           half_of_pair<T>(row, 1) * half_of_pair<T>(column, 1);
  });
}

template <bool kTransposed>
Words<4> load_matrices(const void* start, int offset) {
  const void* row = static_cast<const u8*>(start) + offset;
  struct Row {
    u16 value[8];
  };
  const auto rows = sim::exchange(__builtin_bit_cast(Row, *static_cast<const Words<4>*>(row)));
  const int g = simulated_lane() / 4;
  Words<4> matrices{};
  for (int i = 0; i < 8; ++i) {
    const int first = i / 2 * 8;
    const int other = simulated_lane() % 4 * 2 + i % 2;
    const u32 value = kTransposed ? rows[first + other].value[g] : rows[first + g].value[other];
    matrices.word[i / 2] |= value << i % 2 * 16;
  }
  return matrices;
}

constexpr u32 kTf32Bits = 0xFFFFE000;

inline u32 to_tf32(float value) {
  const bool is_finite = (bits_of(value) & kMagnitudeBits) < kInfinityBits;
  return (bits_of(value) + is_finite * 0x1000) & kTf32Bits;
}

inline void mma_16x8x8_tf32(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const auto value = [](u32 bits) { return sim::from_float(float_of(bits & kTf32Bits)); };
  add_products(sums, a, b, [&](u32 row, u32 column) { return value(row) * value(column); });
}

inline void pin(float&) {}
inline void pin(u32&) {}
inline void pin(int&) {}

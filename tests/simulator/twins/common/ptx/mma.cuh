#pragma once

#include <common/ptx/convert.cuh>

template <class T>
void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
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
      for (int k = 0; k < 4; ++k) {
        sum += half_of_pair<T>(row.a[k / 2 * 2 + i / 2], k % 2) *
               half_of_pair<T>(column.b[k / 2], k % 2);
      }
    }
    sums[i] = sim::exact_narrow(sum);
  }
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

template <class T>
u32 multiply_by_half(u32 pair, u32 factors, int which) {
  return multiply_pairs<T>(pair, (factors >> 16 * which & 0xFFFF) * 0x10001);
}

inline void pin(float&) {}
inline void pin(u32&) {}

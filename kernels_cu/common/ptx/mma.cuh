// mma.sync and ldmatrix: the warp-wide tensor core instructions.
#pragma once

#include <common/ptx/barrier.cuh>
#include <common/ptx/convert.cuh>

// accum[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a:      rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8, with k and k + 1 in each word
//   b:      column g at k = 2t and 2t + 8, likewise
//   accum:  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <class T>
DEVICE void mma_16x8x16(float (&accum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (CQ_TURING) {
    static_assert(kSame<T, f16>, "sm_75 has no bfloat16 MMA");
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  } else if constexpr (kSame<T, f16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// ldmatrix: loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r gives the
// address of row r of matrix i. Word i of lane 4g + t receives elements (g, 2t) and (g, 2t + 1) of
// that matrix, or of its transpose. A constant `offset`, in bytes, costs no register.
template <bool kTransposed>
DEVICE Words<4> load_matrices(const void* row, int offset) {
  Words<4> m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
                 : "r"(shared_address(row) + offset)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.word[0]), "=r"(m.word[1]), "=r"(m.word[2]), "=r"(m.word[3])
                 : "r"(shared_address(row) + offset)
                 : "memory");
  }
  return m;
}

// Rounds to the 10 mantissa bits of TF32. The tensor cores would otherwise truncate.
DEVICE u32 to_tf32(float value) {
  u32 bits = bits_of(value);
  if constexpr (!CQ_TURING) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// accum[16 x 8] += a[16 x 8] b[8 x 8]. Laid out as in mma_16x8x16, with k = t and k = t + 4 in a
// word each. sm_75 has no TF32, and multiplies in float32 without the tensor cores.
DEVICE void mma_16x8x8_tf32(float (&accum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if CQ_TURING
  const auto from = [](int lane, u32 word) { return float_of(__shfl_sync(kAllLanes, word, lane)); };
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, row = i / 2 % 2, column = lane_index() % 4 * 2 + i % 2;
      accum[i % 4] = exact_fma(from(lane_index() / 4 * 4 + t, a[2 * half + row]),
                               from(4 * column + t, b[half]), accum[i % 4]);
    }
  }
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

// A compiler barrier for one register: its value is computed before this point and used after it.
DEVICE void pin(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}

DEVICE void pin(u32& value) {
  asm volatile("" : "+r"(value)::"memory");
}

DEVICE void pin(int& value) {
  asm volatile("" : "+r"(value)::"memory");
}

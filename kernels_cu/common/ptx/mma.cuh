// The warp-wide tensor core product of sm_80 and later, and what brings it its operands.
#pragma once

#include <common/ptx/barrier.cuh>
#include <common/ptx/convert.cuh>

// sums[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a:     rows g, g + 8, g, g + 8 at depths 2t, 2t, 2t + 8, 2t + 8, a pair of depths to a word
//   b:     column g at depths 2t and 2t + 8, likewise
//   sums:  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <class T>
DEVICE void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (kSame<T, f16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address of row r
// of matrix i, and word i of lane 4g + t gets (g, 2t) and (g, 2t + 1) of it, or of its transpose.
// A constant `offset`, in bytes, costs no register.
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

// Rounded to the 10 mantissa bits of TF32, which the tensor cores would cut it to.
DEVICE u32 to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// sums[16 x 8] += a[16 x 8] b[8 x 8]. As in mma_16x8x16, with one depth to a word: t, then t + 4.
DEVICE void mma_16x8x8_tf32(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Keeps the compiler from moving the making or the use of a value across this point.
DEVICE void pin(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}

DEVICE void pin(u32& value) {
  asm volatile("" : "+r"(value)::"memory");
}

DEVICE void pin(int& value) {
  asm volatile("" : "+r"(value)::"memory");
}

// The tensor core instruction for each combination of operand types.
//
// The kernels compute y transposed: W is the MMA's A operand, and x its B operand. Only A can come
// from registers in wgmma, and the weights are decoded in registers. The instruction is also
// narrower along B (n = 8) than along A (m = 16), so a batch of few tokens wastes less of it. One
// warp's MMA tile is thus 16 channels (along the GEMM's N) by 8 tokens (along its M).
//
// Comments describe fragments by "lane 4g + t", where g = lane / 4 and t = lane % 4, as the PTX
// manual does.
#pragma once

#include <common/ptx/mma.cuh>
#include <common/ptx/wgmma.cuh>

constexpr bool kHopper = CQ_ARCH == 90;  // has wgmma and TMA
constexpr bool kHasClusters = CQ_ARCH >= 90;
constexpr int kMmaRows = 16;    // channels in an MMA tile
constexpr int kMmaColumns = 8;  // tokens in an MMA tile

// The most registers that a thread can have if this many threads share an SM.
DEVICE constexpr int registers_each(int threads) {
  return 65536 / threads / 8 * 8;
}

// A is the type of the decoded weights, and B that of x. See also mma_8bit.cuh.
template <class A, class B, class Accum>
struct Mma;

template <class T>
struct Mma<T, T, float> {
  using Operand = T;

  // mma.sync, by one warp, with both operands in registers.
  DEVICE static void add(float (&accum)[4], const u32 (&weights)[4], const u32 (&x)[2]) {
    mma_16x8x16<T>(accum, weights, x);
  }

  // wgmma, by a warpgroup. `x` describes a matrix in shared memory. It runs asynchronously.
  template <int kMmaTilesM>
  DEVICE static void start(float (&accum)[kMmaTilesM][4], const u32 (&weights)[4], u64 x) {
    wgmma<T>(accum, weights, x);
  }
};

// A tensor core instruction, by the types of its operands. Weights are its rows, so that a few
// tokens, as its columns, waste little of it.
#pragma once

#include <common/ptx/mma.cuh>
#include <common/ptx/wgmma.cuh>

constexpr bool kHopper = CQ_ARCH == 90;  // has wgmma and TMA
constexpr int kTileRows = 16;            // of one warp's MMA
constexpr int kOctet = 8;                // its columns; and the values in 16 bytes of x

// A thread's share of the registers, among all the threads on a multiprocessor.
DEVICE constexpr int registers_each(int threads) {
  return 65536 / threads / 8 * 8;
}

// A is what weights are decoded to, and B what x is when it is multiplied. See also bytes.cuh.
template <class A, class B, class Sum>
struct Mma;

template <class T>
struct Mma<T, T, float> {
  using Operand = T;

  // By a warp, with both sides in registers.
  DEVICE static void add(float (&sums)[4], const u32 (&weights)[4], const u32 (&x)[2]) {
    mma_16x8x16<T>(sums, weights, x);
  }

  // By a warpgroup, with x in shared memory. It only starts the product.
  template <int kOctets>
  DEVICE static void start(float (&sums)[kOctets][4], const u32 (&weights)[4], u64 x) {
    wgmma<T>(sums, weights, x);
  }
};

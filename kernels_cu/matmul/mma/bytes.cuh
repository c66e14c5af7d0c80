// Mma for 8-bit operands, whose depth is 32.
#pragma once

#include <common/ptx/byte_mma.cuh>
#include <matmul/mma/mma.cuh>
#include <quantize/elements.cuh>

template <class Element>
constexpr int kExponentBitsOf = kSame<Element, E4M3>   ? 4
                                : kSame<Element, E5M2> ? 5
                                                       : 0;

template <class A, class B, class SumType>
struct ByteMma {
  using Operand = A;
  using Sum = SumType;
  static constexpr int kA = kExponentBitsOf<A>, kB = kExponentBitsOf<B>;

  DEVICE static void add(Sum (&sums)[4], const u32 (&weights)[4], const u32 (&x)[2]) {
    mma_16x8x32<kA, kB>(sums, weights, x);
  }

  template <bool kAdds, int kOctets>
  DEVICE static void start(Sum (&sums)[kOctets][4], const u32 (&weights)[4], u64 x) {
    byte_wgmma<kA, kB, kAdds>(sums, weights, x);
  }

  // With tokens as the rows, and both sides in shared memory.
  template <bool kAdds, int kOctets>
  DEVICE static void start_swapped(Sum (&sums)[kOctets][4], u64 x, u64 weights) {
    shared_byte_wgmma<kB, kA, kAdds>(sums, x, weights);
  }
};

template <>
struct Mma<Int8, Int8, int> : ByteMma<Int8, Int8, int> {};
template <>
struct Mma<E4M3, E4M3, float> : ByteMma<E4M3, E4M3, float> {};
template <>
struct Mma<E4M3, E5M2, float> : ByteMma<E4M3, E5M2, float> {};
template <>
struct Mma<E5M2, E4M3, float> : ByteMma<E5M2, E4M3, float> {};
template <>
struct Mma<E5M2, E5M2, float> : ByteMma<E5M2, E5M2, float> {};

// Types and constants for every kernel. No CUDA header is included, so NVRTC needs no toolkit.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};
template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

struct Nothing {};

// sm_75 lacks cp.async, mbarriers, bfloat16 and TF32. The helpers in ptx/ stand in for them, so
// that kernels need not know.
#define CQ_TURING (CQ_ARCH < 80)

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr u32 kAllLanes = 0xFFFFFFFF;

// The fields of a float32.
constexpr int kFloatMantissaBits = 23;
constexpr int kFloatBias = 127;
constexpr u32 kSignBit = 0x80000000;
constexpr u32 kMagnitudeBits = 0x7FFFFFFF;
constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FFFFFFF;
constexpr float kFloatMax = 3.40282347e38f;

DEVICE u32 bits_of(float value) {
  return __float_as_uint(value);
}
DEVICE float float_of(u32 bits) {
  return __uint_as_float(bits);
}
DEVICE float power_of_two(int exponent) {
  return float_of(u32(exponent + kFloatBias) << kFloatMantissaBits);
}

DEVICE int lane_index() {
  return threadIdx.x % kWarp;
}

// Raw bytes in registers, aligned for the widest access that they allow.
template <int kCount>
struct alignas(kCount >= 4 ? 16 : 4 * kCount) Words {
  u32 word[kCount];
};

// Division by a launch constant as a multiplication and a shift. It is exact below 2^63.
struct Divider {
  i64 divisor;
  u64 magic;
  int shift;

  DEVICE i64 quotient(i64 dividend) const { return __umul64hi(u64(dividend) << 1, magic) >> shift; }

  // The quotient in the dividend's own type. The u32 form takes a quarter of the instructions, and
  // needs both the dividend and the divisor to be below 2^31.
  DEVICE i64 quotient_of(i64 dividend) const { return quotient(dividend); }
  DEVICE u32 quotient_of(u32 dividend) const {
    return __umulhi(dividend << 1, u32(magic >> 32) + 1) >> shift;
  }
};

// A 0-d operand, in device memory or passed by value from the host.
template <class T>
struct Scalar {
  const T* pointer;
  T value;

  DEVICE T get() const { return pointer ? *pointer : value; }
};

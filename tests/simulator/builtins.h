// CUDA's keywords and built-in functions for g++, and the entry point around a kernel.
#pragma once

#include "scheduler.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

extern "C" {
float fmaf(float, float, float);
float floorf(float);
float rintf(float);
}

inline float fabsf(float a) {
  return a == 0.0f ? 0.0f : __builtin_fabsf(a);
}
inline float fminf(float a, float b) {
  return b != b || a < b ? a : b;
}
inline float fmaxf(float a, float b) {
  return b != b || a > b ? a : b;
}
inline float copysignf(float a, float b) {
  return __builtin_copysignf(a, b);
}
inline unsigned __float_as_uint(float a) {
  return __builtin_bit_cast(unsigned, a);
}
inline float __uint_as_float(unsigned a) {
  return __builtin_bit_cast(float, a);
}

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}

inline unsigned __umulhi(unsigned a, unsigned b) {
  return (unsigned long long)a * b >> 32;
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}

inline int __ffs(unsigned bits) {
  return bits ? __builtin_ctz(bits) + 1 : 0;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return result;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a & 0xFFFF, b & 0xFFFF) | max(a >> 16, b >> 16) << 16;
}

inline unsigned atomicMax(unsigned* address, unsigned value) {
  const unsigned old = *address;
  *address = max(old, value);
  return old;
}

inline int atomicAdd(int* address, int value) {
  return (*address += value) - value;
}

inline int __popcll(unsigned long long bits) {
  return bits ? 1 + __popcll(bits & (bits - 1)) : 0;
}

inline int __ffsll(unsigned long long bits) {
  return bits ? __builtin_ctzll(bits) + 1 : 0;
}

inline void __syncthreads() {
  sim::sync_block();
}

// Warp functions take the whole warp: the mask is not read.
inline int simulated_lane() {
  return sim::thread_in_block() % sim::kLanes;
}

inline void __syncwarp() {
  sim::exchange(0);
}

template <class T>
T __shfl_sync(unsigned, T value, unsigned source, int width = sim::kLanes) {
  return sim::exchange(value)[simulated_lane() / width * width + source % width];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return sim::exchange(value)[simulated_lane() ^ distance];
}

template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  const int lane = simulated_lane();
  return sim::exchange(value)[lane >= distance ? lane - distance : lane];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = sim::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < sim::kLanes; ++lane) {
    bits |= unsigned(votes[lane]) << lane;
  }
  return bits;
}

inline unsigned __match_any_sync(unsigned, int value) {
  const auto values = sim::exchange(value);
  unsigned bits = 0;
  for (int lane = 0; lane < sim::kLanes; ++lane) {
    bits |= unsigned(values[lane] == value) << lane;
  }
  return bits;
}

inline int __popc(unsigned bits) {
  return __popcll(bits);
}

inline int __clz(unsigned bits) {
  return bits ? __builtin_clz(bits) : 32;
}

inline bool __all_sync(unsigned mask, bool vote) {
  return __ballot_sync(mask, !vote) == 0;
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto values = sim::exchange(value);
  for (int lane = 0; lane < sim::kLanes; ++lane) {
    value = max(value, values[lane]);
  }
  return value;
}

namespace sim {

template <class T>
[[gnu::no_sanitize_address]] T read_parameter(void** address) {
  T value;
  __builtin_memcpy(&value, *address, sizeof(T));
  return value;
}

template <class... Parameters>
void invoke(void (*kernel)(Parameters...), void** values) {
  // Braces fix the order in which the arguments are read.
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  Call{kernel, read_parameter<Parameters>(values++)...};
}

// Writes the size of each parameter, and gives their number.
template <class... Parameters>
[[gnu::no_sanitize_address]] int parameter_sizes(void (*)(Parameters...), int* sizes) {
  ((*sizes++ = sizeof(Parameters)), ...);
  return sizeof...(Parameters);
}

}  // namespace sim

// The linker's names for the start of this library, of its static shared memory, and for its end.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];
extern "C" __attribute__((visibility("default"))) char* const static_memory[] = {__ehdr_start,
                                                                                 __bss_start, _end};

#define EXPORT_KERNEL(...)                                                            \
  extern "C" __attribute__((visibility("default"))) void run_thread(void** values) {  \
    sim::invoke(__VA_ARGS__, values);                                                 \
  }                                                                                   \
  extern "C" __attribute__((visibility("default"))) int parameter_sizes(int* sizes) { \
    return sim::parameter_sizes(__VA_ARGS__, sizes);                                  \
  }

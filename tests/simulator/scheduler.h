// The simulator's scheduler, as kernels and PTX twins see it. Each CUDA thread is a fiber that runs
// until it has to wait. The blocks of one cluster run together, and clusters one after another.
#pragma once

struct dim3 {
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

constexpr int kLanes = 32;
constexpr int kLaneBytes = 64;

// Ends the launch with an error.
[[noreturn]] void fail(const char* message);

// Lets other threads run. A loop of these with no `progress` anywhere is reported as a deadlock.
void yield();
void progress();

int thread_in_block();
int cluster_rank();
int cluster_size();

// A block can reach only the dynamic shared memory of another, and not its __shared__ variables.
unsigned char* dynamic_shared(int rank);
unsigned long dynamic_shared_bytes();

void sync_block();
void sync_cluster();

// Waits for the whole warp. Lane i's bytes are then at i * kLaneBytes, until the next but one call.
const unsigned char* exchange(const void* mine, int bytes);

template <class T>
struct Lanes {
  const unsigned char* bytes;

  [[gnu::no_sanitize_address]] T operator[](int lane) const {
    T value;
    __builtin_memcpy(&value, bytes + lane * kLaneBytes, sizeof(T));
    return value;
  }
};

template <class T>
Lanes<T> exchange(const T& mine) {
  static_assert(sizeof(T) <= kLaneBytes);
  return {exchange(&mine, sizeof(T))};
}

// Kernels run with subnormals flushed, as CuPy compiles them. These keep them.
float exact_fma(float a, float b, float c);
float truncated_fma(float a, float b, float c);
float exact_div(float a, float b);
float exact_min(float a, float b);
float exact_max(float a, float b);
float exact_narrow(double value);

// Floats narrower than float32, with IEEE's bias and subnormals. `narrow` rounds to nearest even.
// It does not look at the largest exponent: a code past the format's range means overflow.
unsigned narrow(double magnitude, int exponent_bits, int mantissa_bits);
double widen(unsigned magnitude, int exponent_bits, int mantissa_bits);

// f16 has 5 exponent bits, and bf16 has 8.
unsigned short to_half(double value, int exponent_bits);
double from_half(unsigned short bits, int exponent_bits);
double from_float(float value);

}  // namespace sim

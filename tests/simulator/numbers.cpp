// The arithmetic behind the PTX twins.
#include <xmmintrin.h>

#include <algorithm>
#include <cmath>

#include "scheduler.h"

namespace sim {
namespace {

const float kGpuNan = __builtin_bit_cast(float, 0x7FFFFFFFu);

// Volatile operands and results keep the operation between the two changes of mode.
template <class Result, class Operation>
Result keeping_subnormals(Operation operation) {
  constexpr unsigned kFlushSubnormals = 0x8040;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode & ~kFlushSubnormals);
  volatile Result result = operation();
  _mm_setcsr(mode);
  return result == result ? Result(result) : kGpuNan;
}

}  // namespace

float exact_fma(volatile float a, volatile float b, volatile float c) {
  return keeping_subnormals<float>([&] { return std::fma(float(a), float(b), float(c)); });
}

float truncated_fma(float a, float b, float c) {
  const unsigned rounding = _MM_GET_ROUNDING_MODE();
  _MM_SET_ROUNDING_MODE(_MM_ROUND_TOWARD_ZERO);
  volatile float result = exact_fma(a, b, c);
  _MM_SET_ROUNDING_MODE(rounding);
  return result;
}

float exact_div(volatile float a, volatile float b) {
  return keeping_subnormals<float>([&] { return a / b; });
}

float exact_narrow(volatile double value) {
  return keeping_subnormals<float>([&] { return float(value); });
}

double from_float(volatile float value) {
  return keeping_subnormals<double>([&] { return double(value); });
}

float exact_min(float a, float b) {
  if (a != a || b != b) return kGpuNan;
  const double x = from_float(a), y = from_float(b);
  return exact_narrow(x < y || (x == y && std::signbit(x)) ? x : y);
}

float exact_max(float a, float b) {
  return a != a || b != b ? kGpuNan : -exact_min(-a, -b);
}

unsigned narrow(double magnitude, int exponent_bits, int mantissa_bits) {
  const int lowest = 2 - (1 << (exponent_bits - 1));
  magnitude = std::min(magnitude, 0x1p200);
  const int exponent = std::max(std::ilogb(magnitude), lowest);
  const double steps = std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
  return ((exponent - lowest) << mantissa_bits) + unsigned(steps);
}

double widen(unsigned magnitude, int exponent_bits, int mantissa_bits) {
  const int lowest = 2 - (1 << (exponent_bits - 1));
  const int binade = std::max(int(magnitude >> mantissa_bits) - 1, 0);
  const auto unit = static_cast<unsigned long>(lowest + binade - mantissa_bits + 1023) << 52;
  return (magnitude - (binade << mantissa_bits)) * __builtin_bit_cast(double, unit);
}

unsigned short to_half(double value, int exponent_bits) {
  if (value != value) return 0x7FFF;
  const int mantissa_bits = 15 - exponent_bits;
  const unsigned infinity = 0x7FFF >> mantissa_bits << mantissa_bits;
  const unsigned magnitude = narrow(std::fabs(value), exponent_bits, mantissa_bits);
  return std::signbit(value) << 15 | std::min(magnitude, infinity);
}

double from_half(unsigned short bits, int exponent_bits) {
  const int mantissa_bits = 15 - exponent_bits;
  const unsigned infinity = 0x7FFF >> mantissa_bits << mantissa_bits;
  const unsigned code = bits & 0x7FFF;
  if (code > infinity) return kGpuNan;
  const double magnitude = code == infinity ? INFINITY : widen(code, exponent_bits, mantissa_bits);
  return bits >> 15 ? -magnitude : magnitude;
}

}  // namespace sim

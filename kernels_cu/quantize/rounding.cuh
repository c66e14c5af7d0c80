// Rounding modes, as a step before an element's own rounding to nearest.
#pragma once

#include <quantize/elements.cuh>

struct Nearest {
  using State = Nothing;

  DEVICE State begin() const { return {}; }

  template <class Element>
  DEVICE Floats apply(State, const Floats& values, i64) const {
    return values;
  }
};

// Moves each value to one of the two elements around it, the nearer one more often. The random
// bits are SplitMix64's, started from the hashed seed and counted by the value's index.
template <class Seed>
struct Stochastic {
  using State = u64;
  static constexpr u64 kIncrement = 0x9E3779B97F4A7C15;
  static constexpr int kRandomBits = 24;

  Scalar<Seed> seed;

  DEVICE static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  DEVICE State begin() const { return mix(seed.get()); }

  template <class Element>
  DEVICE Floats apply(State key, const Floats& values, i64 index) const {
    Floats result;
    const u64 first = key + (index + 1) * kIncrement;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      result[i] = round<Element>(values[i], mix(first + i * kIncrement) >> (64 - kRandomBits));
    }
    return result;
  }

  template <class Element>
  DEVICE static float round(float value, u32 draw) {
    float magnitude = fabsf(value);
    int spacing = 0;  // as an exponent
    if constexpr (!kSame<Element, Int8>) {
      magnitude = exact_min(magnitude, Element::kLargest);
      const int exponent = int(bits_of(magnitude) >> kFloatMantissaBits) - kFloatBias;
      spacing = max(exponent, Element::kMinExponent) - Element::kMantissaBits;
    }
    const float steps = magnitude * power_of_two(-spacing);
    const float below = floorf(steps);
    const bool up = float(draw + 1) <= (steps - below) * (1 << kRandomBits);
    return copysignf((below + (up ? 1.0f : 0.0f)) * power_of_two(spacing), value);
  }
};

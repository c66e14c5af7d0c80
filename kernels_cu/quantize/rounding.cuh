// Rounding modes, as a step before an element's own rounding to nearest.
#pragma once

#include <quantize/elements.cuh>

struct Nearest {
  using State = Nothing;

  DEVICE State begin() const { return {}; }

  template <class Element>
  DEVICE Floats apply(State, const Floats& values, Fragment) const {
    return values;
  }
};

// Adds noise of up to half a step either way, so that rounding to nearest then picks one of the two
// elements around a value, the nearer one more often. Value i draws the 16 bits of quarter i % 4 of
// output i / 4 of SplitMix64, which starts from the hashed seed.
template <class Seed>
struct Stochastic {
  using State = u64;
  static constexpr u64 kIncrement = 0x9E3779B97F4A7C15;
  static constexpr int kDrawBits = 16;
  static constexpr int kDraws = 64 / kDrawBits;  // in one output

  Scalar<Seed> seed;

  DEVICE static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  DEVICE State begin() const { return mix(seed.get()); }

  // The draws of four values of a fragment, from its value `first` on.
  DEVICE static u64 draws(State key, Fragment at, int first) {
    const u64 counter = key + (u64(at.index) / kDraws + first / kDraws + 1) * kIncrement;
    const int skipped = at.aligned ? 0 : u64(at.index) % kDraws * kDrawBits;
    if (skipped == 0) return mix(counter);
    return mix(counter) >> skipped | mix(counter + kIncrement) << (64 - skipped);
  }

  // Strictly within half of `step`, so that an element stays itself: draws are made odd.
  DEVICE static float noise(u64 draws, int which, float step) {
    constexpr float kBase = 0x1p23f;
    constexpr float kMiddle = kBase + (1 << (kDrawBits - 1));
    const u32 pair = u32(draws >> which / 2 * 32) | 0x00010001;
    const float based = float_of(__byte_perm(pair, bits_of(kBase), which % 2 ? 0x7632 : 0x7610));
    const float unit = step / (1 << kDrawBits);
    return fmaf(based, unit, -kMiddle * unit);
  }

  template <class Element>
  DEVICE Floats apply(State key, const Floats& values, Fragment at) const {
    const u64 outputs[] = {draws(key, at, 0), draws(key, at, kDraws)};
    Floats result;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      result[i] = disturbed<Element>(values[i], outputs[i / kDraws], i % kDraws);
    }
    return result;
  }

  template <class Element>
  DEVICE static float disturbed(float value, u64 draws, int which) {
    if constexpr (kSame<Element, Int8>) {  // of any range, where a sum would lose the noise
      const float below = floorf(fabsf(value));
      const bool up = fabsf(value) - below + noise(draws, which, 1.0f) > 0.5f;
      return copysignf(below + (up ? 1.0f : 0.0f), value);
    } else {
      const float magnitude = exact_min(fabsf(value), Element::kLargest);
      const float binade = float_of(bits_of(magnitude) & kInfinityBits);
      const float moved = fmaf(noise(draws, which, power_of_two(-Element::kMantissaBits)),
                               fmaxf(binade, power_of_two(Element::kMinExponent)), magnitude);
      return copysignf(exact_max(moved, binade), value);  // steps are finer below the binade
    }
  }
};

// A factor for each row of an activation, and that factor's gradient. Each of these has
//   Loaded load(at)
//   float apply(loaded, value)
//   void add_gradient(at, share)    by whole warps: a fragment's sum of grad times the result
#pragma once

#include <common/ptx/exact.cuh>
#include <common/reduce.cuh>
#include <common/vector.cuh>

// Over each aligned run of kLanes lanes, in an order that never changes.
template <int kLanes>
DEVICE float ordered_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

struct Unscaled {
  using Loaded = Nothing;

  DEVICE Loaded load(Fragment) const { return {}; }
  DEVICE static float apply(Loaded, float value) { return value; }
  DEVICE void add_gradient(Fragment, float) const {}
};

template <class S>
struct RowScale {
  using Loaded = S;

  const S* scales;

  DEVICE Loaded load(Fragment at) const { return at.count > 0 ? scales[at.row] : S{}; }
  DEVICE static float apply(S scale, float value) { return exact_mul(value, to_float(scale)); }
  DEVICE void add_gradient(Fragment, float) const {}
};

// Leaves one partial sum for every 128 columns, for sum_rows to finish. The driver must keep those
// columns in 16 neighbouring lanes; the sums are then the same under every driver and sink.
template <class S>
struct RowScaleWithGradient : RowScale<S> {
  static constexpr int kLanes = 16;

  float* sums;
  i64 sums_per_row;

  DEVICE void add_gradient(Fragment at, float share) const {
    const float sum = ordered_sum<kLanes>(share);
    if (at.count > 0 && lane_index() % kLanes == 0) {
      sums[at.row * sums_per_row + u64(at.column) / (kLanes * kVector)] = sum;
    }
  }
};

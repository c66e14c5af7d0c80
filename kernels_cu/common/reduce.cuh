// Integer maxima across threads. Every thread of the group must call, and each gets the result.
#pragma once

#include <common/types.cuh>

// Over each aligned run of kLanes lanes.
template <int kLanes>
DEVICE u32 lanes_max(u32 value) {
  if constexpr (kLanes == kWarp) {
    value = __reduce_max_sync(kAllLanes, value);
  } else {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
  return value;
}

// Over the threads that share threadIdx.y, which are whole warps. At most once in a kernel.
DEVICE u32 team_max(u32 value) {
  __shared__ u32 warp_maxima[kMaxThreads / kWarp];
  const int warps = blockDim.x / kWarp;
  value = lanes_max<kWarp>(value);
  if (warps == 1) return value;

  u32* team = warp_maxima + threadIdx.y * warps;
  if (lane_index() == 0) team[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lanes_max<kWarp>(lane_index() < warps ? team[lane_index()] : 0);
}

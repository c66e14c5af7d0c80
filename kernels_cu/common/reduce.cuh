// Integer max reductions across threads. Every thread involved must call, and each gets the result.
#pragma once

#include <common/types.cuh>

// Reduces over every kLanes adjacent lanes of a warp.
template <int kLanes>
DEVICE u32 lanes_max(u32 value) {
  constexpr bool kHasInstruction = kLanes == kWarp && !CQ_TURING;
#if !CQ_TURING
  if constexpr (kHasInstruction) value = __reduce_max_sync(kAllLanes, value);
#endif
  if constexpr (!kHasInstruction) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
  return value;
}

// Reduces over a team: the threads that share threadIdx.y, which must be whole warps. A kernel may
// call this only once, because nothing guards the reuse of its shared memory.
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

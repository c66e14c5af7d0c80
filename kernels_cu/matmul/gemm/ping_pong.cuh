// Ping-pong scheduling for FP8 tiles with two consumer warpgroups. They take turns on the tensor
// cores, so that one promotes its partial sums (mainloop_a8.cuh) while the other multiplies.
//
// Needs:    both warpgroups take the same number of turns.
#pragma once

#include <matmul/gemm/config.cuh>

template <class C>
struct PingPong {
  // Two cases are faster without it: mainloop_swapped.cuh, and int4 weights in tiles of up to 64
  // tokens.
  static constexpr bool kIsFaster =
      C::kReadMode != kSwapped && (C::kBlockM > 64 || !kSame<typename C::Weight::Element, Int4>);
  static constexpr bool kEnabled = kHopper && C::kPromotes && kIsFaster && C::kConsumers == 2;

  int warp;

  // Called once, before the first tile. It gives warpgroup 0 the first turn.
  DEVICE void begin() const {
    if (warp >= kWarpgroupWarps) pass_on();
  }

  // Called once, after the last tile. It consumes the last signal, so that no barrier is left
  // pending.
  DEVICE void end() const {
    if (warp < kWarpgroupWarps) wait();
  }

  DEVICE void wait() const {
    if constexpr (kEnabled) await_signal<2 * kWarpgroupThreads>(warp / kWarpgroupWarps);
  }

  // Called when all of a turn's wgmmas have been issued.
  DEVICE void pass_on() const {
    if constexpr (kEnabled) send_signal<2 * kWarpgroupThreads>(1 - warp / kWarpgroupWarps);
  }
};

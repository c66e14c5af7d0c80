// A consumer warp's progress through one tile's K blocks, and its side of the full and empty
// barriers.
#pragma once

#include <matmul/gemm/producer.cuh>

template <class C>
struct KLoop {
  // A stage outlives its K block if a wgmma may still be reading it, or its scales are yet to be
  // applied (mainloop_a8.cuh). Otherwise `advance` returns it to the producer at once.
  static constexpr bool kReleasesLate = kHopper || C::kIsA8;

  Producer<C, false> producer;  // for its operands, and to load if C has no producer warpgroup
  const Work& work;
  typename C::PipelineState& state;
  typename C::Shared& shared = producer.shared;
  int k_block = C::kReadMode == kSwapped ? 0 : work.first_k_block;  // which never splits K
  int end = work.end_k_block;
  int k = producer.shape.k;
  int previous_stage = -1;

  DEVICE const typename C::Stage& stage() const { return shared.stages[state.stage]; }
  DEVICE const typename C::StageScales& scales() const { return shared.scales[state.stage]; }
  // K steps from the start of this K block to the end of K.
  DEVICE int steps() const { return (k - k_block * C::kBlockK + kStepK - 1) / kStepK; }

  DEVICE void wait_full() const { shared.full[state.stage].wait(state.phase); }

  // Without a producer warpgroup, the consumer warps take turns to fill the stage that is `ahead`
  // of the current one. The other warp on the same scheduler keeps the tensor core busy meanwhile.
  DEVICE void fill_ahead(int ahead) const {
    const u32 target = k_block + ahead;
    if (target >= end || target % C::kConsumerWarps != uniform(threadIdx.x / kWarp)) return;
    const bool wraps = state.stage + ahead >= C::kStages;
    // Made opaque, or the loads' addresses would be hoisted out of the main loop, and spill.
    Work own = work;
    own.first_channel = kept_in_register(work.first_channel);
    own.tokens.first = kept_in_register(work.tokens.first);
    producer.fill({state.stage + ahead - wraps * C::kStages, state.phase ^ wraps}, own, target);
  }

  DEVICE void begin() const {
    if constexpr (!C::kHasProducer) {
#pragma unroll 1
      for (int ahead = 0; ahead < C::kStages - 1; ++ahead) {
        fill_ahead(ahead);
      }
    }
  }

  DEVICE void advance() {
    if constexpr (kReleasesLate) {
      previous_stage = state.stage;
    } else {
      shared.empty[state.stage].arrive();
    }
    // That is the stage of the previous K block, which the other warps have most likely left.
    if constexpr (!C::kHasProducer) fill_ahead(C::kStages - 1);
    state.advance();
    ++k_block;
  }

  // Returns the previous stage to the producer. With multicast, both CTAs' producers write to it,
  // so a lane tells each.
  DEVICE void release() const {
    if (!kReleasesLate || (C::kReadMode != kSwapped && previous_stage < 0)) return;
    if constexpr (C::kMulticast > 1) {
      __syncwarp();
      if (lane_index() < C::kMulticast) shared.empty[previous_stage].arrive_in_cta(lane_index());
    } else {
      shared.empty[previous_stage].arrive();
    }
  }
};

// For mma.sync: 64 bytes of each of eight tokens from a slab of x, as the B operands of two MMAs.
// `half` selects the first or the second 64 bytes of the slab's rows.
DEVICE Words<4> load_tokens(const u8* slab, int half, int m_tile) {
  const u32 offset = swizzled<kSlabBytes>(lane_index() % 8, half * 4 + lane_index() / 8);
  return load_matrices<false>(slab + offset, m_tile * kMmaColumns * kSlabBytes);
}

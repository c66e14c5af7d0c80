// GEMM: y = x W^T + bias, or x W + bias, with one weight matrix, or as a grouped GEMM over the
// experts of a mixture-of-experts (MoE) layer. The kernel is persistent and warp-specialized. C is
// its GemmConfig (config.cuh, which also defines the terms used in this folder).
//
// Layout:   x is [M, K] and y is [M, N]. W (formats/weight.cuh) is [experts, N, K] in x W^T, and
//           [experts, K, N] in x W.
// Threads:  the last warpgroup is the producer (producer.cuh). It fills a ring of stages in shared
//           memory, by TMA on sm_90 and by cp.async elsewhere. The other warpgroups are consumers
//           (consumer.cuh). They decode weights, multiply by wgmma on sm_90 and by mma.sync
//           elsewhere, and run the epilogue. With mma.sync, tiles of 128 tokens have no producer
//           warpgroup (k_loop.cuh). Large GEMMs store y by TMA (buffered_stores.cuh).
//
//           blockIdx.y is the cluster, which takes tiles as scheduler.cuh says, and blockIdx.x is
//           the CTA's rank in it. A cluster has one of two uses. With few tiles, its CTAs split one
//           tile's K (split_k.cuh). With many, two CTAs take the same tokens, and each loads half
//           of x and multicasts it. That saves L2 traffic and so power, which is what limits a
//           large GEMM. Without clusters, blockIdx.x splits K too, and sum_splits.cu reduces.
// Needs:    x and W aligned to 16 bytes. With split-K, a cluster for each tile.
#include <common/ptx/memory.cuh>
#include <matmul/gemm/consumer.cuh>
#include <matmul/gemm/consumer_swapped.cuh>
#include <matmul/gemm/producer.cuh>
#include <matmul/gemm/quantize_gated.cuh>

// On sm_90 the producer can hand registers over to the consumers (setmaxnreg). This decides whether
// it must, from an estimate of a consumer's needs: its accumulators, the weights of two steps and
// the codes of a third, and a margin for addresses and the epilogue. With an 8-bit x it holds fewer
// weights, but also the partial sums that await promotion (mainloop_a8.cuh).
template <class C, class Tokens>
struct Registers {
  // All counts are registers per thread. kProducer and kConsumer are those after setmaxnreg.
  static constexpr int kAtLaunch = registers_each(C::kThreads * C::kCtasPerSm);
  static constexpr int kPartials = C::kIsA8 ? (C::kBlockM < 128 ? C::kBlockM / 2 : 64) - 16 : 0;
  static constexpr int kAccumulators = C::kBlockM * C::kBlockN / (C::kConsumerWarps * kWarp);
  static constexpr int kWeights = C::kIsA8 || C::kMmaTilesN == 1 ? 24 : C::kTransposed ? 48 : 64;
  static constexpr int kWanted = kAccumulators + kWeights + kPartials + (Tokens::kRouted ? 64 : 48);
  static constexpr bool kReallocates = kHopper && kWanted > kAtLaunch;
  static constexpr int kProducer = kAccumulators >= 128 || C::kCtasPerSm > 1 ? 40 : 56;
  static constexpr int kConsumer = (kAtLaunch + (kAtLaunch - kProducer) / C::kConsumers) / 8 * 8;
};

template <class C>
using ResultMap = typename Choose<C::kBuffersStores, TensorMap, Nothing>::Type;

template <class C, class Tokens, class Epilogue>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    gemm(const __grid_constant__ Operands<typename C::Input, typename C::Weight> operands,
         const __grid_constant__ AnyFloats bias, const __grid_constant__ Tokens tokens,
         const __grid_constant__ Epilogue epilogue, const __grid_constant__ GemmShape shape,
         const __grid_constant__ ResultMap<C> y_map) {
  auto& shared = with_address_in_register(dynamic_shared<typename C::Shared>());
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp == C::kHasProducer * C::kConsumerWarps && lane_index() < C::kStages) {
    shared.full[lane_index()].init(kWarp);
    shared.empty[lane_index()].init(C::kConsumerWarps *
                                    (C::kMulticast > 1 ? C::kMulticast : kWarp));
    shared.x_landed[lane_index()].init(1);
    if (lane_index() == 0) shared.partials_landed.init(1);
    if constexpr (C::kBuffersStores) {
      if (lane_index() == 0) {
        shared.results_full.init(C::kConsumerWarps * kWarp);
        shared.results_empty.init(1);
      }
    }
    fence_async_proxy();
    if constexpr (kHopper) {
      if (lane_index() == 0) operands.template prefetch_maps<Tokens::kRouted>();
    }
  }
  if constexpr (C::kIsA8) {
    fill_e4m3_tables<C>();
  } else {
    DecodeOf<C>::template prepare<C::kThreads>();
  }
  // Under programmatic dependent launch (PDL), everything before await_inputs overlaps the previous
  // kernel. A grouped GEMM (Tokens::kRouted) waits earlier, since the previous kernel is the sort
  // that lists its tiles (experts/sort.cu).
  if (Tokens::kRouted) await_inputs();
  const Work first = Work::at<C>(blockIdx.y, tokens, shape);
  const Producer<C, Tokens::kRouted> producer{operands, shape, shared};
  if (!Tokens::kRouted) producer.prefetch(first);
  if constexpr (C::kMulticast > 1) {
    // The other CTA must not signal this one's barriers before they are initialized.
    release_shared_to_cluster();
    cluster_arrive();
  }
  __syncthreads();
  if constexpr (C::kMulticast > 1) cluster_wait();
  if (!Tokens::kRouted) await_inputs();

  using R = Registers<C, Tokens>;
  if (C::kHasProducer && warp >= C::kConsumerWarps) {
    if constexpr (R::kReallocates) shrink_registers<R::kProducer>();
    producer.run(warp - C::kConsumerWarps, first, tokens);
    if constexpr (C::kBuffersStores) {
      if (threadIdx.x == C::kThreads - 1)
        BufferedStores<C>{shared}.drain(y_map, first, tokens, shape);
    }
  } else {
    if constexpr (R::kReallocates) grow_registers<R::kConsumer>();
    using ConsumerType =
        typename Choose<C::kReadMode == kSwapped, ConsumerSwapped<C, Tokens, Epilogue>,
                        Consumer<C, Tokens, Epilogue>>::Type;
    const ConsumerType consumer{operands, bias, tokens, epilogue, shape, shared, warp};
    typename C::PipelineState state;
    PingPong<C>{warp}.begin();
    // Rebuilt here: keeping `first` live across the producer/consumer split would spill.
    const Work consumer_first = Work::at<C>(uniform(blockIdx.y), tokens, shape);
    each_tile<C>(consumer_first, tokens, shape,
                 [&](const Work& work) { consumer.compute(state, work); });
    PingPong<C>{warp}.end();
    if constexpr (C::kMulticast > 1) {
      // A CTA must not exit while the other may still arrive on its barriers.
      cluster_arrive();
      cluster_wait();
    }
  }
}

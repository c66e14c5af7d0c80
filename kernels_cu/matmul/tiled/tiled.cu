// y = x W^T + bias, or x W + bias, in tiles, for one matrix or for experts.
//
// Layout:   x is [tokens, depth], W is [experts, N, K] (formats/weight.cuh), and y is
//           [tokens, outputs].
// Threads:  the last warpgroup fills a ring of stages in shared memory (loader.cuh), and the others
//           multiply (multiplier.cuh; for 8-bit inputs, byte_multiplier.cuh or swapped.cuh), with
//           TMA and wgmma on sm_90, and with cp.async and mma.sync elsewhere. If tiles are few, the
//           blocks of a cluster share one, and add their sums in order of rank through each other's
//           shared memory. If they are many, two blocks with the same tokens may each load half of
//           x for both.
// Needs:    x and W aligned to 16 bytes. If the depth is split, a cluster for each tile.
#include <common/ptx/cluster.cuh>
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/tiled/byte_multiplier.cuh>
#include <matmul/tiled/loader.cuh>
#include <matmul/tiled/multiplier.cuh>
#include <matmul/tiled/quantize_gated.cuh>
#include <matmul/tiled/swapped.cuh>

// What a multiplying warp does with each tile: sums, bias, and the epilogue.
template <class C, class Tokens, class Epilogue>
struct Finisher {
  using W = typename C::Weight;

  const typename C::Input& x;
  const W& weight;
  const AnyFloats& bias;
  const Tokens& tokens;
  const Epilogue& epilogue;
  const TiledShape& shape;
  typename C::Shared& shared;
  int warp;

  static constexpr int kWidth = C::kTokens;
  // An expert's last tile is seldom full, but the largest tiles have no registers for a choice.
  static constexpr bool kNarrows = Tokens::kRouted && (C::kTiles == 1 || kWidth < 128);
  using Sums =
      typename Choose<C::kOnBytes, ByteMultiplier<C, kNarrows>, Multiplier<C, kNarrows>>::Type;

  typename Sums::Reading reader{warp};

  // The sums of a whole tile fit where its stages were.
  static constexpr bool kCanSplit =
      kHopper && !Tokens::kRouted && C::kSharers == 1 &&
      sizeof(shared.stages) >= C::kTokens * C::kOutputs * sizeof(float);

  DEVICE void compute(typename C::Cursor& cursor, const Work& work) const {
    const int output = work.first_output + (warp * 8 + lane_index() / 4) * C::kRun;
    u32 biases[C::kRun] = {};
    float outer_scales[C::kRun] = {};
    int rows[(kWidth + kWarp - 1) / kWarp];
    const auto load_for_epilogue = [&] {
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) {
        if (output + i < shape.outputs && !tokens.is_skipped(work.tokens)) {
          const i64 index = i64(work.tokens.expert) * shape.outputs + weight.stored_row(output + i);
          biases[i] = bias.load(index);
          if constexpr (W::Scale::kScalesSums) outer_scales[i] = weight.scales.outer.at(index);
        }
      }
#pragma unroll
      for (int first = 0; first < kWidth; first += kWarp) {
        const int token = min(first + lane_index(), work.tokens.count - 1);
        rows[first / kWarp] = tokens.y_row(work.tokens.first + token);
      }
    };
    constexpr bool kHasSpareRegisters = C::kOnBytes
                                            ? kWidth < 256 || (!Tokens::kRouted && W::kBits == 4)
                                            : !Tokens::kRouted || C::kTiles == 1;
    if (kHasSpareRegisters) load_for_epilogue();
    Sums multiplier{reader, work.tokens.count};
    multiplier.run(shared, cursor, weight, work, shape.depth);
    if (!kHasSpareRegisters) load_for_epilogue();

    const int count = output < shape.outputs ? work.tokens.count : 0;
    float addends[C::kRun];
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      addends[i] = bias.convert(biases[i]);
    }
    const auto store = [&](int token, int row, float (&values)[C::kRun]) {
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) {
        values[i] = finished<W>(values[i], outer_scales[i], addends[i]);
      }
      if (token < count) epilogue.store(row, output, shape.outputs, values);
    };
    if (kCanSplit && gridDim.x > 1) {
      add_splits(multiplier, [&](int token, float (&values)[C::kRun]) {
        store(token, work.tokens.first + token, values);
      });
      return;
    }
    // Made here, or the compiler would keep every token's number through the main loop.
    const int first_token = kept_in_register(token_of(0));
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int token = first_token + i / 2 * 8 + i % 2;
      float values[C::kRun];
      multiplier.get(values, i / 2, i % 2);
      const int row = Tokens::kRouted ? __shfl_sync(kAllLanes, rows[i / 8], u32(token) % kWarp)
                                      : work.tokens.first + token;
      store(token, row, values);
    }
    if constexpr (kEndsTiles<Epilogue>) epilogue.template end_tile<C>(work, shape.outputs);
  }

  // A lane's i-th token.
  DEVICE static int token_of(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

  // Every block lays out its sums, then finishes its share of the tokens.
  template <class Store>
  DEVICE void add_splits(const Sums& multiplier, Store store) const {
    constexpr int kThreads = C::kWarps * kWarp;
    constexpr int kMostSplits = 8;
    auto* partial = reinterpret_cast<Words<C::kRun>*>(shared.stages) + threadIdx.x;
    sync_some<kThreads>();
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      float values[C::kRun];
      multiplier.get(values, i / 2, i % 2);
      store_run(reinterpret_cast<float*>(partial + i * kThreads), values);
    }
    if constexpr (kCanSplit) {
      release_shared_to_cluster();
      cluster_arrive();
      cluster_wait();
#pragma unroll 2
      for (int i = blockIdx.x; i < kWidth / 4; i += gridDim.x) {
        Words<C::kRun> parts[kMostSplits] = {};
#pragma unroll
        for (int rank = 0; rank < kMostSplits; ++rank) {
          if (rank < gridDim.x) parts[rank] = in_block(partial[i * kThreads], rank);
        }
        float values[C::kRun] = {};
#pragma unroll
        for (int j = 0; j < kMostSplits * C::kRun; ++j) {
          float& value = values[j % C::kRun];
          value = exact_add(value, float_of(parts[j / C::kRun].word[j % C::kRun]));
        }
        store(token_of(i), values);
      }
      // No block may leave while another reads its memory.
      cluster_arrive();
      cluster_wait();
    }
  }
};

// How a block's registers are shared out on sm_90, where loaders can give theirs to multipliers.
// Those want their sums, two steps of weights and what is read for a third, and some for the rest.
// With 8-bit inputs they also hold the products that wait to be promoted, and fewer weights.
template <class C, class Tokens>
struct Registers {
  static constexpr int kAtLaunch = registers_each(C::kThreads * C::kResident);
  static constexpr int kPromoted = C::kOnBytes ? (C::kTokens < 128 ? C::kTokens / 2 : 64) - 16 : 0;
  static constexpr int kWanted =
      kPromoted + C::kTiles * (C::kTokens / 2 + 24) + (Tokens::kRouted ? 64 : 48);
  static constexpr bool kMoved = kHopper && kWanted > kAtLaunch;
  static constexpr int kLoader = C::kTiles * C::kTokens >= 256 || C::kResident > 1 ? 40 : 56;
  static constexpr int kMultiplier = (kAtLaunch + (kAtLaunch - kLoader) / C::kGroups) / 8 * 8;
};

template <class C, class Tokens, class Epilogue>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    tiled_matmul(const __grid_constant__ Operands<typename C::Input, typename C::Weight> operands,
                 const __grid_constant__ AnyFloats bias, const __grid_constant__ Tokens tokens,
                 const __grid_constant__ Epilogue epilogue,
                 const __grid_constant__ TiledShape shape) {
  auto& shared = with_address_in_register(dynamic_shared<typename C::Shared>());
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp == C::kWarps && lane_index() < C::kStages) {
    shared.full[lane_index()].init(kWarp);
    shared.empty[lane_index()].init(C::kWarps * (kWarp + C::kSharers - 1));
    shared.x_landed[lane_index()].init(1);
    fence_async_proxy();
    if constexpr (kHopper) {
      if (lane_index() < 2) (lane_index() ? operands.x_map : operands.codes_map).prefetch();
    }
  }
  if constexpr (C::kOnBytes) {
    fill_e4m3_tables<C>();
  } else {
    DecodeOf<C>::template prepare<C::kThreads>();
  }
  // Whatever does not need the kernel before this one is done while that drains.
  if (Tokens::kRouted) await_inputs();
  const Work first = Work::at<C>(blockIdx.y, tokens, shape);
  const Loader<C, Tokens> loader{operands, tokens, shape, shared};
  if (!Tokens::kRouted) loader.prefetch(first);
  if constexpr (C::kSharers > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  if (!Tokens::kRouted) await_inputs();

  using R = Registers<C, Tokens>;
  if (warp >= C::kWarps) {
    if constexpr (R::kMoved) shrink_registers<R::kLoader>();
    loader.run(warp - C::kWarps, first);
  } else {
    if constexpr (R::kMoved) grow_registers<R::kMultiplier>();
    using Finish = typename Choose<C::kReading == kSwapped, SwappedFinisher<C, Tokens, Epilogue>,
                                   Finisher<C, Tokens, Epilogue>>::Type;
    const Finish finisher{operands.x, operands.weight, bias, tokens, epilogue, shape, shared, warp};
    typename C::Cursor cursor;
    each_tile<C>(first, tokens, shape, [&](const Work& work) { finisher.compute(cursor, work); });
    if constexpr (C::kSharers > 1) {
      // No block may leave while another signals its barriers.
      cluster_arrive();
      cluster_wait();
    }
  }
}

// y = x W^T + bias, or x W + bias, in tiles, for one matrix or for experts.
//
// Layout:   x is [tokens, depth], W is [experts, N, K/2] bytes with [experts, N, K/32] scale bytes,
//           and y is [tokens, outputs].
// Threads:  the last warpgroup fills a ring of stages in shared memory (loader.cuh), and the others
//           multiply (multiplier.cuh), with TMA and wgmma on sm_90, and with cp.async and mma.sync
//           elsewhere. If tiles are few, the blocks of a cluster share one, and add their sums in
//           order of rank through each other's shared memory.
// Needs:    x and W aligned to 16 bytes, and scales to 2. With clusters, one for each tile.
#include <common/ptx/cluster.cuh>
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/loader.cuh>
#include <matmul/multiplier.cuh>

template <class C, class Tokens, class Epilogue>
struct Finisher {
  const AnyFloats& bias;
  const Tokens& tokens;
  const Epilogue& epilogue;
  const TiledShape& shape;
  typename C::Shared& shared;
  int warp;

  // The sums of a whole tile fit where its stages were.
  static constexpr bool kCanSplit =
      kHopper && !Tokens::kRouted &&
      sizeof(shared.stages) >= C::kTokens * C::kOutputs * sizeof(float);

  template <int kWidth>
  DEVICE void compute(typename C::Cursor& cursor, const Work& work) const {
    const int output = work.first_output + (warp * 8 + lane_index() / 4) * C::kRun;
    u32 biases[C::kRun] = {};
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      if (output + i < shape.outputs && !work.is_skipped) {
        biases[i] = bias.load(i64(work.tokens.expert) * shape.outputs + output + i);
      }
    }
    int rows[(kWidth + kWarp - 1) / kWarp];
#pragma unroll
    for (int first = 0; first < kWidth; first += kWarp) {
      const int token = min(first + lane_index(), work.tokens.count - 1);
      rows[first / kWarp] = tokens.y_row(work.tokens.first + token);
    }

    Multiplier<C, kWidth> multiplier{{{warp}}, work.tokens.count};
    multiplier.template run<Tokens::kRouted>(shared, cursor, work, shape.depth);

    const int count = output < shape.outputs ? work.tokens.count : 0;
    const auto store = [&](int token, int row, float (&values)[C::kRun]) {
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) {
        values[i] = exact_add(values[i], bias.convert(biases[i]));
      }
      if (token < count) epilogue.store(row, output, shape.outputs, values);
    };
    if (kCanSplit && shape.splits > 1) {
      add_splits(multiplier, [&](int token, float (&values)[C::kRun]) {
        store(token, work.tokens.first + token, values);
      });
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int token = token_of(i);
      float values[C::kRun];
      multiplier.get(values, i / 2, i % 2);
      const int row = Tokens::kRouted ? __shfl_sync(kAllLanes, rows[i / 8], token % kWarp)
                                      : work.tokens.first + token;
      store(token, row, values);
    }
  }

  // A lane's i-th token.
  DEVICE static int token_of(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

  // Every block lays out its sums, then finishes its share of the tokens.
  template <int kWidth, class Store>
  DEVICE void add_splits(const Multiplier<C, kWidth>& multiplier, Store store) const {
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
      for (int i = blockIdx.x % shape.splits; i < kWidth / 4; i += shape.splits) {
        Words<C::kRun> parts[kMostSplits] = {};
#pragma unroll
        for (int rank = 0; rank < kMostSplits; ++rank) {
          if (rank < shape.splits) parts[rank] = in_block(partial[i * kThreads], rank);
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

  // An expert's last tile is seldom full, so narrower products take it.
  DEVICE void run() const {
    Schedule<C, Tokens> schedule{tokens, shape};
    typename C::Cursor cursor;
    for (Work work; schedule.next(work);) {
      work.tokens.count = __shfl_sync(kAllLanes, work.tokens.count, 0);
      work.end_stage = __shfl_sync(kAllLanes, work.end_stage, 0);
      if constexpr (Tokens::kRouted && C::kTokens >= 64) {
        if (work.tokens.count <= 32) {
          compute<32>(cursor, work);
          continue;
        }
      }
      if constexpr (Tokens::kRouted && C::kTokens >= 128) {
        if (work.tokens.count <= 64) {
          compute<64>(cursor, work);
          continue;
        }
      }
      compute<C::kTokens>(cursor, work);
    }
  }
};

// Brings the start of a block's first weights into L2.
template <class C, class Tokens>
DEVICE void prefetch_weights(const Weights& weights, const Tokens& tokens,
                             const TiledShape& shape) {
  Work work;
  if (shape.prefetch_bytes == 0 || !Schedule<C, Tokens>{tokens, shape}.next(work)) return;
  const int block = work.first_stage * C::kBlocks;
  const int blocks = min(work.end_stage * C::kBlocks, weights.blocks) - block;
  const int row = work.first_output + threadIdx.x;
  if (threadIdx.x >= C::kOutputs || row >= weights.rows || blocks <= 0) return;
  const i64 index = i64(row) * weights.blocks + block;
  prefetch_line(weights.scales + index);
#pragma unroll 1
  for (int done = 0; done < min(shape.prefetch_bytes / kBlockBytes, blocks); done += 8) {
    prefetch_line(weights.codes + index + done);
  }
}

// How a block's registers are shared out on sm_90, where loaders give theirs to the multipliers.
template <class C>
struct Registers {
  static constexpr int kAtLaunch = 65536 / (C::kThreads * C::kResident) / 8 * 8;
  static constexpr bool kMoved =
      kHopper && C::kTiles * C::kTokens / 2 + 32 + 24 * C::kTiles > kAtLaunch;
  static constexpr int kLoader = C::kTiles * C::kTokens >= 256 ? 40 : 56;
  static constexpr int kMultiplier = (kAtLaunch + (kAtLaunch - kLoader) / C::kGroups) / 8 * 8;
};

template <class C, class Tokens, class Epilogue>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    tiled_matmul(const __grid_constant__ Operands<typename C::Value> operands,
                 const __grid_constant__ AnyFloats bias, const __grid_constant__ Tokens tokens,
                 const __grid_constant__ Epilogue epilogue,
                 const __grid_constant__ TiledShape shape) {
  auto& shared = at_held_address(dynamic_shared<typename C::Shared>());
  // The shuffle tells the compiler that this is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp == C::kWarps && lane_index() < C::kStages) {
    shared.full[lane_index()].init(1);
    shared.empty[lane_index()].init(C::kWarps);
    fence_async_proxy();
    if constexpr (kHopper) {
      if (lane_index() == 0) operands.codes_map.prefetch();
      if (lane_index() == 0 && !Tokens::kRouted) operands.x_map.prefetch();
    }
  }
  if constexpr (!Tokens::kRouted && !C::kTransposed) {
    prefetch_weights<C>(operands.weights, tokens, shape);
  }
  __syncthreads();
  await_inputs();

  if (warp >= C::kWarps) {
    if constexpr (Registers<C>::kMoved) shrink_registers<Registers<C>::kLoader>();
    Loader<C, Tokens>{operands, tokens, shape, shared}.run(warp - C::kWarps);
  } else {
    if constexpr (Registers<C>::kMoved) grow_registers<Registers<C>::kMultiplier>();
    Finisher<C, Tokens, Epilogue>{bias, tokens, epilogue, shape, shared, warp}.run();
  }
}

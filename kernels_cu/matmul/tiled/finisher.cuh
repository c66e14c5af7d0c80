// What a multiplying warp of tiled.cu does with each tile: sums, bias, and the epilogue. A lane
// holds a run of outputs for a quarter of the tokens, as readers.cuh lays them out.
#pragma once

#include <common/ptx/cluster.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/tiled/byte_multiplier.cuh>
#include <matmul/tiled/multiplier.cuh>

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

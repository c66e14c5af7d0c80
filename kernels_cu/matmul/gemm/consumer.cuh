// What a consumer warp of gemm.cu does for each tile: the main loop, split-K's reduction if there
// is one, and the epilogue.
//
// Threads:  each warp has its own channels, for all the tile's tokens. Lane 4g + t holds the g-th
//           set of C::kLaneChannels consecutive channels, for tokens 2t and 2t + 1 of every eight.
#pragma once

#include <matmul/epilogue.cuh>
#include <matmul/gemm/buffered_stores.cuh>
#include <matmul/gemm/mainloop.cuh>
#include <matmul/gemm/mainloop_a8.cuh>
#include <matmul/gemm/split_k.cuh>

template <class C, class Tokens, class Epilogue>
struct Consumer {
  using W = typename C::Weight;

  const Operands<typename C::Input, typename C::Weight>& operands;
  const AnyFloats& bias;
  const Tokens& tokens;
  const Epilogue& epilogue;
  const GemmShape& shape;
  typename C::Shared& shared;
  int warp;
  const typename C::Weight& weight = operands.weight;

  static constexpr int kBlockM = C::kBlockM;
  // An expert's last tile is seldom full, so it gains from an MMA that covers fewer tokens.
  // kShrinksM lets the main loop choose one at run time. The largest tiles have no registers to
  // spare for that choice.
  static constexpr bool kShrinksM = Tokens::kRouted && (C::kMmaTilesN == 1 || kBlockM < 128);
  using MainloopType =
      typename Choose<C::kIsA8, MainloopA8<C, kShrinksM>, Mainloop<C, kShrinksM>>::Type;

  typename MainloopType::ReaderType reader{warp};

  // The reduction is compiled only where the host may choose split-K: see can_split_k in
  // cuquant/cuda/gemm/candidates.py.
  static constexpr bool kCanSplit = !Tokens::kRouted && C::kMulticast == 1 && !C::kBuffersStores;
  static constexpr bool kSplitsInCluster =
      kCanSplit && kHasClusters && sizeof(shared.stages) >= C::kBlockM * C::kBlockN * sizeof(float);
  static constexpr bool kStoresPartials = kCanSplit && !kHasClusters;

  DEVICE void compute(typename C::PipelineState& state, const Work& work) const {
    const int channel = work.first_channel + (warp * 8 + lane_index() / 4) * C::kLaneChannels;
    u32 biases[C::kLaneChannels] = {};
    float outer_scales[C::kLaneChannels] = {};
    // Each token's row in y, spread over the lanes.
    int rows[(kBlockM + kWarp - 1) / kWarp];
    const auto load_for_epilogue = [&] {
#pragma unroll
      for (int i = 0; i < C::kLaneChannels; ++i) {
        if (channel + i < shape.n && !tokens.is_skipped(work.tokens)) {
          const i64 index = i64(work.tokens.expert) * shape.n + weight.stored_row(channel + i);
          biases[i] = bias.load(index);
          if constexpr (W::Scale::kScalesInEpilogue) {
            outer_scales[i] = weight.scales.outer.at(index);
          }
        }
      }
#pragma unroll
      for (int first = 0; first < kBlockM; first += kWarp) {
        const int token = min(first + lane_index(), work.tokens.count - 1);
        rows[first / kWarp] = tokens.y_row(work.tokens.first + token);
      }
    };
    // Loading before the main loop hides the latency, if there are registers to hold the values.
    constexpr bool kHasSpareRegisters =
        C::kIsA8 ? kBlockM < 256 || (!Tokens::kRouted && kConvertsToE4M3<typename W::Element>)
                 : (kHopper && !Tokens::kRouted) || C::kMmaTilesN == 1;
    if (kHasSpareRegisters) load_for_epilogue();
    MainloopType mainloop{reader, work.tokens.count};
    KLoop<C> loop{{operands, shape, shared}, work, state};
    mainloop.run(loop);
    if (!kHasSpareRegisters) load_for_epilogue();

    const int count = channel < shape.n ? work.tokens.count : 0;
    float addends[C::kLaneChannels];
#pragma unroll
    for (int i = 0; i < C::kLaneChannels; ++i) {
      addends[i] = kStoresPartials && blockIdx.x > 0 ? 0.0f : bias.convert(biases[i]);
    }
    const auto finish = [&](float (&values)[C::kLaneChannels]) {
#pragma unroll
      for (int i = 0; i < C::kLaneChannels; ++i) {
        values[i] = scale_and_bias<W>(values[i], outer_scales[i], addends[i]);
      }
    };
    if constexpr (kSplitsInCluster) {
      if (gridDim.x > 1) {
        SplitK<C>{shared}.add(mainloop, [&](int token, float (&values)[C::kLaneChannels]) {
          finish(values);
          epilogue.store(work.tokens.first + token, channel, shape.n, values, token < count);
        });
        return;
      }
    }
    // Computed here, or the compiler would keep every token's index live through the main loop.
    const int first_token = kept_in_register(lane_token(0));
    // Calls store(i, values) for token first_token + token_offset(i).
    const auto each_result = [&](const auto& store) {
#pragma unroll
      for (int i = 0; i < kBlockM / 4; ++i) {
        // The end of the tile is tested only every 32 tokens, to keep branches few.
        if (i > 0 && i % 8 == 0 && token_offset(i) >= work.tokens.count) break;
        float values[C::kLaneChannels];
        mainloop.get(values, i / 2, i % 2);
        finish(values);
        store(i, values);
      }
    };
    if constexpr (C::kBuffersStores) {
      const auto write = [&](const auto& store) {
        each_result([&](int i, const auto& values) { store(token_offset(i), 0, values); });
      };
      return BufferedStores<C>{shared}.fill(epilogue, state, first_token,
                                            channel - work.first_channel, write);
    }
    // `pitch` is read at each store. Widened only once, it would make their multiplications 64-bit.
    const auto store_tile = [&](const auto& target, int first_row, const int& pitch) {
      each_result([&](int i, const auto& values) {
        const int token = first_token + token_offset(i);
        const int row = Tokens::kRouted ? __shfl_sync(kAllLanes, rows[i / 8], u32(token) % kWarp)
                                        : first_row + token;
        target.store(row, channel, pitch, values, token_offset(i) < count - first_token);
      });
    };
    if constexpr (kStoresPartials) {
      if (gridDim.x > 1) {  // as sum_splits.cu lays them out
        return store_tile(StoreResult<float, true>{shape.partials},
                          blockIdx.x * tokens.m + work.tokens.first, (shape.n + 3) & ~3);
      }
    }
    store_tile(epilogue, work.tokens.first, shape.n);
    if constexpr (kEndsTiles<Epilogue>) epilogue.template end_tile<C>(work, shape.n);
  }
};

// As consumer.cuh, for the layout of mainloop_swapped.cuh, in which a lane holds a quarter of the
// channels for two tokens of each strip (64 tokens, the M of one wgmma).
#pragma once

#include <matmul/epilogue.cuh>
#include <matmul/gemm/buffered_stores.cuh>
#include <matmul/gemm/mainloop_swapped.cuh>

template <class C, class Tokens, class Epilogue>
struct ConsumerSwapped {
  using W = typename C::Weight;
  using MainloopType = MainloopSwapped<C>;
  static constexpr int kLaneTokens = 2 * MainloopType::kStrips;
  static constexpr int kLaneChannels = 4;

  const Operands<typename C::Input, typename C::Weight>& operands;
  const AnyFloats& bias;
  const Tokens& tokens;
  const Epilogue& epilogue;
  const GemmShape& shape;
  typename C::Shared& shared;
  int warp;
  const typename C::Input& x = operands.x;
  const typename C::Weight& weight = operands.weight;

  // One value for each of the warp's channels, spread over its lanes to save registers.
  using PerChannel = u32[MainloopType::kWarpgroupN / kWarp];

  // For lane 4g + t: the value of channel 8 n_tile + 2t + odd.
  DEVICE static u32 of_channel(const PerChannel& values, int n_tile, int odd) {
    const int lane = n_tile * kMmaColumns % kWarp + lane_index() % 4 * 2 + odd;
    return __shfl_sync(kAllLanes, values[n_tile * kMmaColumns / kWarp], lane);
  }

  // A lane has two channels in each of two adjacent MMA tiles. It trades with its neighbour for
  // four consecutive channels, so that stores fill whole 32-byte sectors. Even lanes get those of
  // the first MMA tile.
  DEVICE static void exchange(float (&values)[kLaneChannels]) {
    const bool is_odd = lane_index() % 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float theirs = __shfl_xor_sync(kAllLanes, is_odd ? values[i] : values[2 + i], 1);
      values[i] = is_odd ? theirs : values[i];
      values[2 + i] = is_odd ? values[2 + i] : theirs;
    }
  }

  DEVICE void compute(typename C::PipelineState& state, const Work& work) const {
    MainloopType mainloop{x, work, warp};
    const int first_channel = work.first_channel + mainloop.first_channel();
    PerChannel biases = {}, outer_scales = {};
#pragma unroll
    for (int i = 0; i < MainloopType::kWarpgroupN / kWarp; ++i) {
      const int channel = first_channel + i * kWarp + lane_index();
      if (channel < shape.n && !tokens.is_skipped(work.tokens)) {
        const i64 index = weight.row_index(work.tokens.expert, channel);
        biases[i] = bias.load(index);
        if constexpr (W::Scale::kScalesInEpilogue) {
          outer_scales[i] = bits_of(weight.scales.outer.at(index));
        }
      }
    }
    int rows[kLaneTokens];  // in y; negative past the tile's last token
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = mainloop.token(i / 2, i % 2);
      rows[i] = token < work.tokens.count ? tokens.y_row(work.tokens.first + token) : -1;
    }

    KLoop<C> loop{{operands, shape, shared}, work, state};
    mainloop.run(loop);

#pragma unroll
    for (u32& bits : biases) {
      bits = bits_of(bias.convert(bits));
    }
    // Calls store(row, n_tile, values), with the lane's two channels of two adjacent MMA tiles.
    const auto each_result = [&](const auto& store) {
#pragma unroll
      for (int n_tile = 0; n_tile < MainloopType::kMmaTilesN; n_tile += 2) {
        float addends[kLaneChannels], scales[kLaneChannels] = {};
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) {
          addends[i] = float_of(of_channel(biases, n_tile + i / 2, i % 2));
          if (W::Scale::kScalesInEpilogue)
            scales[i] = float_of(of_channel(outer_scales, n_tile + i / 2, i % 2));
        }
#pragma unroll
        for (int row = 0; row < kLaneTokens; ++row) {
          float values[kLaneChannels];
#pragma unroll
          for (int i = 0; i < kLaneChannels; ++i) {
            const float acc = mainloop.get(row / 2, row % 2, n_tile + i / 2, i % 2);
            values[i] = scale_and_bias<W>(acc, scales[i], addends[i]);
          }
          store(row, n_tile, values);
        }
      }
    };
    if constexpr (C::kBuffersStores) {
      const int own_channel = mainloop.first_channel() + lane_index() % 4 * 2;
      const auto write = [&](const auto& store) {
        each_result([&](int row, int n_tile, const float (&values)[kLaneChannels]) {
          const int token = row / 2 * C::kConsumers * MainloopType::kStripM + row % 2 * 8;
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float pair[2] = {values[2 * i], values[2 * i + 1]};
            store(token, (n_tile + i) * kMmaColumns, pair);
          }
        });
      };
      BufferedStores<C>{shared}.fill(epilogue, state, kept_in_register(mainloop.token(0, 0)),
                                     own_channel, write);
    } else {
      const int own_channel =
          first_channel + lane_index() % 2 * kMmaColumns + (lane_index() & 2) * 2;
      each_result([&](int row, int n_tile, float (&values)[kLaneChannels]) {
        exchange(values);
        const int channel = own_channel + n_tile * kMmaColumns;
        epilogue.store(rows[row], channel, shape.n, values, rows[row] >= 0 && channel < shape.n);
      });
    }
  }
};

// y = x W^T + bias for a few tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [N, K/2] bytes with [N, K/32] scale bytes, and y is [M, N].
// Threads:  a block takes 16 * kTiles rows of W, as the rows of the MMA, and 8 tokens, as its
//           columns. A step is four scale blocks along K: lane 4g + t takes block t of rows g and
//           g + 8 and of token g. Warps take turns at steps, keep kDepth steps of loads in flight,
//           and add their sums in shared memory, in order.
// Needs:    x and W aligned to 16 bytes.
#include <common/ptx/memory.cuh>
#include <common/ptx/mma.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/weights.cuh>

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kStepBlocks = 4;

struct DecodeShape {
  i64 tokens;
  i64 rows;
  int blocks;  // along K
  Divider token_tiles;
  int prefetch_bytes;
};

// A lane's share of one step of one tile: a block of each of its two rows.
struct Blocks {
  Words<4> codes[2];
  u32 scale[2];
};

struct Activations {
  Words<4> values[4];  // in decoded order
};

// sums += W x over one step. With kScaled, scales go into the weights, and otherwise are left out.
template <class T, bool kScaled>
DEVICE void multiply_step(float (&sums)[4], const Blocks& weights, const Activations& x) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Words<4> rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = decode_word<T>(weights.codes[half].word[word]);
#pragma unroll
      for (u32& pair : rows[half].word) {
        if (kScaled) pair = multiply_pairs<T>(pair, scale_pair<T>(weights.scale[half]));
      }
    }
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      mma_16x8x16<T>(sums,
                     {rows[0].word[k], rows[1].word[k], rows[0].word[k + 1], rows[1].word[k + 1]},
                     {x.values[word].word[k], x.values[word].word[k + 1]});
    }
  }
}

// The same for scales that T cannot hold: one block at a time, scaled in float32.
template <class T>
DEVICE void multiply_step_exactly(float (&sums)[4], const Blocks& weights, const Activations& x) {
#pragma unroll 1
  for (int block = 0; block < kStepBlocks; ++block) {
    float unscaled[4] = {};
    multiply_step<T, false>(unscaled, weights,
                            lane_index() % kStepBlocks == block ? x : Activations{});
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 scale = __shfl_sync(kAllLanes, weights.scale[i / 2], block, kStepBlocks);
      sums[i] = exact_fma(unscaled[i], E8M0Scale::decode(scale), sums[i]);
    }
  }
}

template <class T, int kWarps, int kTiles, int kDepth>
__global__ void __launch_bounds__(kWarps* kWarp)
    decode_matmul(const Words<4>* x, const Words<4>* codes, const u8* scales, Bias bias,
                  Output<T> y, DecodeShape shape) {
  constexpr int kRows = kTiles * kTileRows;
  constexpr int kStride = kWarps * kStepBlocks;
  const int warp = threadIdx.x / kWarp;
  const int group = lane_index() / kStepBlocks;
  const int first_block = warp * kStepBlocks + lane_index() % kStepBlocks;
  const i64 row_tile = shape.token_tiles.quotient(blockIdx.x);
  const i64 top = row_tile * kRows;
  const i64 first_token = (blockIdx.x - row_tile * shape.token_tiles.divisor) * kTileTokens;

  // Rows past the last repeat it, and their results are dropped.
  const auto row_start = [&](int row) { return min(top + row, shape.rows - 1) * shape.blocks; };
  if (threadIdx.x < kRows && shape.prefetch_bytes > 0) {
    prefetch_to_l2(codes + row_start(threadIdx.x), shape.prefetch_bytes);
  }
  await_inputs();

  const auto load_weights = [&](int tile, int block) {
    Blocks loaded{{}, {kUnitScale, kUnitScale}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 index = row_start(tile * kTileRows + half * 8 + group) + block;
      if (block < shape.blocks) {
        loaded.codes[half] = load_once(codes + index);
        loaded.scale[half] = scales[index];
      }
    }
    return loaded;
  };
  const auto load_activations = [&](int block) {
    const i64 token = first_token + group;
    Activations loaded{};
    if (token < shape.tokens && block < shape.blocks) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        loaded.values[i] = x[(token * shape.blocks + block) * 4 + i];
      }
    }
#pragma unroll
    for (Words<4>& values : loaded.values) {
      values = in_decoded_order(values);
    }
    return loaded;
  };

  Blocks ahead[kDepth][kTiles];
#pragma unroll
  for (int stage = 0; stage < kDepth; ++stage) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      ahead[stage][tile] = load_weights(tile, first_block + stage * kStride);
    }
  }
  const i64 bias_row = min(top + threadIdx.x % kRows, shape.rows - 1);
  const float row_bias = bias.at(bias_row);

  float sums[kTiles][4] = {};
  const int remaining = shape.blocks - warp * kStepBlocks;
  for (int done = 0; done < remaining; done += kDepth * kStride) {
#pragma unroll
    for (int stage = 0; stage < kDepth; ++stage) {
      if (done + stage * kStride >= remaining) break;
      const int block = first_block + done + stage * kStride;
      const Activations activations = load_activations(block);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Blocks& weights = ahead[stage][tile];
        if (__all_sync(kAllLanes,
                       scale_fits<T>(weights.scale[0]) && scale_fits<T>(weights.scale[1]))) {
          multiply_step<T, true>(sums[tile], weights, activations);
        } else {
          multiply_step_exactly<T>(sums[tile], weights, activations);
        }
        ahead[stage][tile] = load_weights(tile, block + kDepth * kStride);
      }
    }
  }

  constexpr int kPadding = 4;  // spreads a warp's stores over the banks
  __shared__ float partial[kWarps][kTileTokens][kRows + kPadding];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = lane_index() % kStepBlocks * 2 + i % 2;
      partial[warp][token][tile * kTileRows + i / 2 * 8 + group] = sums[tile][i];
    }
  }
  __syncthreads();

  const int row = threadIdx.x % kRows;
  for (int token = threadIdx.x / kRows; token < kTileTokens; token += kWarps * kWarp / kRows) {
    if (first_token + token >= shape.tokens || top + row >= shape.rows) break;
    float total = 0.0f;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      total = exact_add(total, partial[other][token][row]);
    }
    y.store((first_token + token) * shape.rows + top + row, exact_add(total, row_bias));
  }
}

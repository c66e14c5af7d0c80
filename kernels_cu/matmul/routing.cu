// The small kernels round the products: sorting pairs by expert, summing a token's slots, and
// padding rows.
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/experts.cuh>

constexpr int kSortThreads = 1024;

// The sum over the threads before this one. `totals` has room for a value a warp.
DEVICE u64 sum_before(u64 value, u64* totals) {
  const auto running_sum = [](u64 sum) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const u64 earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    return sum;
  };
  const u64 in_warp = running_sum(value);
  if (lane_index() == kWarp - 1) totals[threadIdx.x / kWarp] = in_warp;
  __syncthreads();
  const u64 total = totals[lane_index()];
  return in_warp - value + __shfl_sync(kAllLanes, running_sum(total) - total, threadIdx.x / kWarp);
}

// Lists the pairs expert by expert, the skipped ones last, and cuts the list into tiles of at most
// `width`. One block, with a thread for each expert. The order within an expert is left to chance:
// a token's sums do not depend on its place in a tile.
__global__ void __launch_bounds__(kSortThreads)
    sort_pairs(Indices indices, int width, int* order, TokenTile* tiles, int* tile_count) {
  static_assert(kSortThreads == kMostExperts);
  constexpr int kBatch = 8;  // loads in flight
  __shared__ int counts[kMostExperts + 1];
  __shared__ u64 totals[kSortThreads / kWarp];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  if (expert == 0) counts[kMostExperts] = 0;
  __syncthreads();
  await_inputs();

  const auto each_pair = [&](auto visit) {
    for (int first = threadIdx.x; first < indices.pairs; first += kBatch * kSortThreads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        experts[i] = indices.expert_of(min(first + i * kSortThreads, indices.pairs - 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pair = first + i * kSortThreads;
        if (pair < indices.pairs) visit(pair, atomicAdd(&counts[experts[i]], 1));
      }
    }
  };
  each_pair([](int, int) {});
  __syncthreads();

  // Pairs are summed in the low word, and tiles in the high.
  const auto sizes = [&](int count) { return count | u64((count + width - 1) / width) << 32; };
  const auto cut = [&](int owner, int count, u64 before) {
    counts[owner] = int(before);
    TokenTile* tile = tiles + (before >> 32);
    for (int done = 0; done < count; done += width) {
      *tile++ = {owner, int(before) + done, min(width, count - done)};
    }
    return before + sizes(count);
  };
  const int count = counts[expert];
  const u64 after = cut(expert, count, sum_before(sizes(count), totals));
  if (expert == kSortThreads - 1)
    *tile_count = cut(kMostExperts, counts[kMostExperts], after) >> 32;
  __syncthreads();
  each_pair([&](int pair, int position) { order[position] = pair; });
}

// y[token] = the sum over its slots, in order, of routing weight times product. A thread takes four
// columns; `quads` is their number in a row.
template <class T>
__global__ void sum_slots(const Words<4>* products, Indices indices, AnyFloats routing_weights,
                          T* y, int slots, Divider quads, i64 total) {
  constexpr int kBatch = 4;  // loads in flight
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int token = quads.quotient(index);
  const i64 quad = index - token * quads.divisor;
  await_inputs();
  if (index >= total) return;

  float sums[4] = {};
  for (int first = 0; first < slots; first += kBatch) {
    Words<4> values[kBatch];
    u32 weights[kBatch];
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = token * slots + min(first + i, slots - 1);
      values[i] = load_once(products + pair * quads.divisor + quad);
      weights[i] = routing_weights.load(pair);
      experts[i] = indices.expert_of(pair);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= slots || experts[i] == indices.experts) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j] =
            exact_fma(float_of(values[i].word[j]), routing_weights.convert(weights[i]), sums[j]);
      }
    }
  }
  store_run(y + index * 4, sums);
}

// Copies rows of `width` 16-bit values into rows of whole vectors, padded with zeros.
__global__ void pad_rows(const u16* x, Words<4>* padded, i64 width, Divider vectors, i64 total) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 row = vectors.quotient(index);
  const i64 column = (index - row * vectors.divisor) * kVector;
  await_inputs();
  if (index >= total) return;
  padded[index] = load_items<4>(x + row * width + column, min(width - column, i64(kVector)), false);
}

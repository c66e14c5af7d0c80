// Puts rows of x in the order of their experts, the skipped pairs last, and cuts them into tiles.
//
// Threads:  every block counts all the pairs, with a thread for each expert, so that none waits for
//           another. It then places its own slice of them, and all its threads copy their rows. The
//           order within a slice is left to chance: a token's sums do not depend on its place.
#include <common/ptx/memory.cuh>
#include <common/vector.cuh>
#include <matmul/experts/indices.cuh>

constexpr int kSortThreads = kMostExperts;

// What one expert, or several, take of each list. Narrow tiles cost far less than the others, and
// are listed last, so that blocks which take tiles in turn finish together.
struct Sizes {
  int pairs;
  int wide_tiles;
  int narrow_tiles;

  DEVICE static Sizes of(int pairs, int width) {
    const int rest = pairs % width;
    const int narrow = narrow_width(width);
    return {pairs, pairs / width + (rest > narrow), rest > 0 && rest <= narrow};
  }

  DEVICE Sizes operator+(Sizes other) const {
    return {pairs + other.pairs, wide_tiles + other.wide_tiles, narrow_tiles + other.narrow_tiles};
  }

  // Nothing, for a negative lane.
  DEVICE Sizes in_lane(int lane) const {
    const auto from = [&](int value) {
      const int theirs = __shfl_sync(kAllLanes, value, max(lane, 0));
      return lane < 0 ? 0 : theirs;
    };
    return {from(pairs), from(wide_tiles), from(narrow_tiles)};
  }

  // Over this lane and those before it.
  DEVICE Sizes running_sum() const {
    Sizes sum = *this;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      sum = sum + sum.in_lane(lane_index() - distance);
    }
    return sum;
  }
};

struct Routes {
  int* order;  // the pair at each position
  TokenTile* tiles;
  int* tile_count;
  int width;  // of a tile

  DEVICE void list_tiles(int expert, int count, Sizes before, int all_wide_tiles) const {
    TokenTile* wide = tiles + before.wide_tiles;
    for (int done = 0; done < count; done += width) {
      const int size = min(width, count - done);
      TokenTile* tile =
          Sizes::of(size, width).wide_tiles ? wide++ : tiles + all_wide_tiles + before.narrow_tiles;
      *tile = {expert, before.pairs + done, size};
    }
  }
};

DEVICE void count_pairs(int* counts, const Indices& indices, int start, int end) {
  constexpr int kBatch = 8;  // loads in flight
  for (int first = start + threadIdx.x; first < end; first += kBatch * kSortThreads) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * kSortThreads;
      experts[i] = pair < end ? indices.expert_of(pair) : -1;
    }
#pragma unroll
    for (const int expert : experts) {
      if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
  }
}

// The rows of x, and of `sorted`, in vectors of 16 bytes.
struct Rows {
  const Words<4>* x;
  Words<4>* sorted;
  i64 length;
  Divider vectors;      // by the length
  Divider slots;        // pairs that share a row of x
  const float* scales;  // of 8-bit rows, which go with them
  float* sorted_scales;
  int scales_per_row;
};

DEVICE void copy_scales(const Rows& rows, const int* positions, int first_pair, int pairs) {
  const int count = rows.scales_per_row;
  const int lanes = count > 1 ? kWarp : 1;  // for each pair
  for (int pair = threadIdx.x / lanes; pair < pairs; pair += kSortThreads / lanes) {
    const float* source = rows.scales + rows.slots.quotient(first_pair + pair) * count;
    for (int i = threadIdx.x % lanes; i < count && positions[pair] >= 0; i += lanes) {
      rows.sorted_scales[i64(positions[pair]) * count + i] = source[i];
    }
  }
}

// A thread's next vectors, among those of the rows of some consecutive pairs.
struct RowCopier {
  static constexpr int kBatch = 4;  // loads in flight

  const Rows& rows;
  Words<4> loaded[kBatch];

  // Calls visit(i, pair, vector) for the batch from vector `first` of `pairs` rows.
  template <class Visit>
  DEVICE void each(i64 first, int pairs, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const i64 index = first + i * kSortThreads + threadIdx.x;
      const int pair = rows.vectors.quotient(index);
      if (index < pairs * rows.length) visit(i, pair, index - pair * rows.length);
    }
  }

  DEVICE const Words<4>* source(int pair, i64 vector) const {
    return rows.x + rows.slots.quotient(pair) * rows.length + vector;
  }

  DEVICE void load(int first_pair, int pairs, i64 first) {
    each(first, pairs,
         [&](int i, int pair, i64 vector) { loaded[i] = *source(first_pair + pair, vector); });
  }

  // Skipped pairs have a negative position.
  DEVICE void store(const int* positions, int pairs, i64 first) const {
    each(first, pairs, [&](int i, int pair, i64 vector) {
      if (positions[pair] >= 0) rows.sorted[positions[pair] * rows.length + vector] = loaded[i];
    });
  }
};

__global__ void __launch_bounds__(kSortThreads)
    sort_rows(const __grid_constant__ Rows rows, Indices indices, int slice, Routes routes) {
  __shared__ int positions[kSortThreads];
  __shared__ int early[kMostExperts + 1];  // pairs before this slice; then the next free position
  __shared__ int late[kMostExperts + 1];
  __shared__ Sizes of_warps[kSortThreads / kWarp];
  const int expert = threadIdx.x;
  const int warp = threadIdx.x / kWarp;
  const int start = blockIdx.x * slice;
  const int end = start + min(slice, indices.pairs - start);
  RowCopier copier{rows};
  early[expert] = late[expert] = 0;
  if (expert == 0) early[kMostExperts] = late[kMostExperts] = 0;
  __syncthreads();
  await_inputs();
  copier.load(start, min(end - start, kSortThreads), 0);  // on its way while the pairs are counted
  count_pairs(early, indices, 0, start);
  count_pairs(late, indices, start, indices.pairs);
  __syncthreads();

  const Sizes in_warp = Sizes::of(early[expert] + late[expert], routes.width).running_sum();
  if (lane_index() == kWarp - 1) of_warps[warp] = in_warp;
  // With the most experts, the skipped pairs have no thread of their own.
  const int beyond = early[kMostExperts] + late[kMostExperts];
  __syncthreads();
  const Sizes over_warps = of_warps[lane_index()].running_sum();
  const Sizes before = over_warps.in_lane(warp - 1) + in_warp.in_lane(lane_index() - 1);
  const Sizes before_beyond = over_warps.in_lane(kWarp - 1);
  if (blockIdx.x == 0) {
    const Sizes all = before_beyond + Sizes::of(beyond, routes.width);
    routes.list_tiles(expert, early[expert] + late[expert], before, all.wide_tiles);
    if (expert == 0) {
      routes.list_tiles(kMostExperts, beyond, before_beyond, all.wide_tiles);
      *routes.tile_count = all.wide_tiles + all.narrow_tiles;
    }
  }
  early[expert] += before.pairs;
  if (expert == 0) early[kMostExperts] += before_beyond.pairs;
  __syncthreads();

  for (int first_pair = start; first_pair < end; first_pair += kSortThreads) {
    const int pairs = min(end - first_pair, kSortThreads);
    if (threadIdx.x < pairs) {
      const int owner = indices.expert_of(first_pair + threadIdx.x);
      const int position = atomicAdd(&early[owner], 1);
      routes.order[position] = first_pair + threadIdx.x;
      positions[threadIdx.x] = owner < indices.experts ? position : -1;
    }
    __syncthreads();
    for (i64 first = 0; first < pairs * rows.length; first += copier.kBatch * kSortThreads) {
      if (first > 0 || first_pair > start) copier.load(first_pair, pairs, first);
      copier.store(positions, pairs, first);
    }
    if (rows.scales_per_row) copy_scales(rows, positions, first_pair, pairs);
    __syncthreads();
  }
}

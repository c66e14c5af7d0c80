// Puts rows of x in the order of their experts, the skipped pairs last, and cuts them into tiles.
//
// Threads:  every block counts all the pairs, with a thread for each expert, so that none waits for
//           another. It then places its own slice of them, and all its threads move their rows
//           (turn.cuh). The order within a slice is left to chance: a token's sums do not depend on
//           its place.
#include <common/ptx/memory.cuh>
#include <matmul/experts/turn.cuh>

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

// The start of the weights that the product will read. Memory would be idle during the sort, which
// can bring them into L2 meanwhile.
struct FirstWeights {
  static constexpr int kPieceBytes = 8192;

  const u8* codes;
  int pieces;

  DEVICE void prefetch() const {
    const int piece = (kSortThreads - 1 - threadIdx.x) * gridDim.x + blockIdx.x;
    if (piece < pieces) prefetch_to_l2(codes + piece * kPieceBytes, kPieceBytes);
  }
};

// Counts each expert's pairs, those before `start` in `early` and the others in `late`. A thread
// has the loads for kBatch pairs in flight.
template <int kBatch>
DEVICE void count_pairs(int* early, int* late, const Indices& indices, int start) {
  for (int first = threadIdx.x; first < indices.pairs; first += kBatch * kSortThreads) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      experts[i] = indices.expert_of(min(first + i * kSortThreads, indices.pairs - 1));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * kSortThreads;
      int* counts = pair < start ? early : late;
      if (pair < indices.pairs) atomicAdd(&counts[experts[i]], 1);
    }
  }
}

// `slots` consecutive pairs share a row of x, and each block takes `slice` pairs.
template <class Mover>
__global__ void __launch_bounds__(kSortThreads)
    sort_rows(const __grid_constant__ Mover mover, Indices indices, Divider slots, int slice,
              Routes routes, FirstWeights first_weights) {
  __shared__ int positions[kSortThreads];
  __shared__ int early[kMostExperts + 1];  // pairs before this slice; then the next free position
  __shared__ int late[kMostExperts + 1];
  __shared__ Sizes of_warps[kSortThreads / kWarp];
  const int expert = threadIdx.x;
  const int warp = threadIdx.x / kWarp;
  const int start = blockIdx.x * slice;
  const int end = start + min(slice, indices.pairs - start);
  early[expert] = late[expert] = 0;
  if (expert == 0) early[kMostExperts] = late[kMostExperts] = 0;
  __syncthreads();
  await_inputs();
  // On its way while the pairs are counted.
  auto loaded = mover.load(Turn::of(positions, start, end, slots), 0);
  if (indices.pairs <= 2 * kSortThreads) {
    count_pairs<2>(early, late, indices, start);
  } else {
    count_pairs<8>(early, late, indices, start);
  }
  __syncthreads();
  first_weights.prefetch();

  // A small sort takes as long as its instructions, so warps that have no expert sit the sums out.
  const bool has_experts = warp * kWarp <= indices.experts;
  const int count = early[expert] + late[expert];
  const Sizes in_warp = has_experts ? Sizes::of(count, routes.width).running_sum() : Sizes{};
  if (lane_index() == kWarp - 1) of_warps[warp] = in_warp;
  // With the most experts, the skipped pairs have no thread of their own.
  const int beyond = early[kMostExperts] + late[kMostExperts];
  __syncthreads();
  if (has_experts) {
    const Sizes over_warps = of_warps[lane_index()].running_sum();
    const Sizes before = over_warps.in_lane(warp - 1) + in_warp.in_lane(lane_index() - 1);
    const Sizes before_beyond = over_warps.in_lane(kWarp - 1);
    if (blockIdx.x == 0) {
      const Sizes all = before_beyond + Sizes::of(beyond, routes.width);
      routes.list_tiles(expert, count, before, all.wide_tiles);
      if (expert == 0) {
        routes.list_tiles(kMostExperts, beyond, before_beyond, all.wide_tiles);
        *routes.tile_count = all.wide_tiles + all.narrow_tiles;
      }
    }
    early[expert] += before.pairs;
    if (expert == 0) early[kMostExperts] += before_beyond.pairs;
  }
  __syncthreads();

  for (int first_pair = start; first_pair < end; first_pair += kSortThreads) {
    const Turn turn = Turn::of(positions, first_pair, end, slots);
    if (threadIdx.x < turn.pairs) {
      const int owner = indices.expert_of(first_pair + threadIdx.x);
      const int position = atomicAdd(&early[owner], 1);
      routes.order[position] = first_pair + threadIdx.x;
      positions[threadIdx.x] = owner < indices.experts ? position : -1;
    }
    __syncthreads();
    for (int batch = 0; mover.has_batch(turn, batch); ++batch) {
      if (batch > 0 || first_pair > start) loaded = mover.load(turn, batch);
      mover.store(loaded, turn, batch);
    }
    mover.finish(turn);
    __syncthreads();
  }
}

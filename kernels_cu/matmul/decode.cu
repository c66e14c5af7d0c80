// y = x W^T + bias for a few tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [experts, N, K/2] bytes with [experts, N, K/32] scale bytes, and y is
//           [M, N].
// Threads:  a block takes 16 * kTiles rows of W and up to kTokens tokens. Its warps divide K
//           (stream.cuh), and then a thread finishes two rows for one token.
// Needs:    x and W aligned to 16 bytes.
#include <common/ptx/async_copy.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/experts.cuh>
#include <matmul/stream.cuh>

// What a block's warps leave for the threads that finish.
template <class S>
struct Meeting {
  typename S::Partial partial;
  alignas(4) u16 biases[2 * S::kRows];  // in their own type, so that one plain load fetches them

  // `bias_row` is that of the first row in `bias`. With no `rows`, the sums are zeros.
  DEVICE void sum(typename S::Place start, int blocks, AnyFloats bias, i64 bias_row, int rows) {
    const int half = blockDim.x - 1 - threadIdx.x;  // the last warps have the fewest steps
    const int halves = bias.halves();
    u32 own = 0;
    S stream;
    stream.run(start, blocks, [&] {
      if (half < rows * halves)
        own = static_cast<const u16*>(bias.values)[bias_row * halves + half];
    });
    stream.share(partial);
    if (half < 2 * S::kRows) biases[half] = own;
    __syncthreads();
  }

  DEVICE static int token() { return threadIdx.x / (S::kRows / 2); }

  template <class Epilogue>
  DEVICE void finish(AnyFloats bias, const Epilogue& epilogue, i64 y_row, int top,
                     int outputs) const {
    const int row = threadIdx.x % (S::kRows / 2) * 2;
    if (top + row >= outputs) return;
    float totals[2];
    partial.total(totals, token(), row);
    bias.values = biases;
    totals[0] = exact_add(totals[0], bias.at(row));
    totals[1] = exact_add(totals[1], bias.at(row + 1));
    epilogue.store(y_row, top + row, outputs, totals);
  }
};

// Brings the start of each row into L2 while the kernel before this one drains. More is slower.
DEVICE void prefetch_rows(const Weights& weights, int first_row, int rows) {
  constexpr int kLines = 4;
  constexpr int kLineBytes = 128;
  const int row = threadIdx.x / kLines;
  const int byte = threadIdx.x % kLines * kLineBytes;
  const int block = byte / kBlockBytes;
  const i64 start = i64(first_row + row) * weights.blocks;
  if (row < rows && block < weights.blocks) prefetch_line(weights.codes + start + block);
  if (row < rows && byte < weights.blocks) prefetch_line(weights.scales + start + byte);
}

template <class T, int kTokens, int kWarps, int kTiles, int kResident, bool kOnce, class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_matmul(const Words<4>* x, Weights weights, AnyFloats bias, int tokens,
                  Epilogue epilogue) {
  using S = Stream<T, kTokens, kWarps, kTiles, kOnce>;
  static_assert(kTokens * S::kRows / 2 <= kWarps * kWarp);
  __shared__ Meeting<S> meeting;
  const int top = blockIdx.x * S::kRows;
  const int rows = min(S::kRows, weights.rows - top);
  const auto start =
      S::start(weights, top, rows, x, [&](int token) { return token < tokens ? token : -1; });
  prefetch_rows(weights, top, rows);
  await_inputs();

  meeting.sum(start, weights.blocks, bias, top, rows);
  if (meeting.token() < tokens) meeting.finish(bias, epilogue, meeting.token(), top, weights.rows);
}

struct UnsortedPairs {
  static constexpr int kMost = 2 * kWarp;

  Indices indices;
  Divider slots;  // that share a row of x
};

// So few pairs need no sorting: every block finds the same groups of up to kTokens of one expert.
template <int kTokens>
struct Groups {
  int count;
  int experts[UnsortedPairs::kMost];
  i8 x_rows[UnsortedPairs::kMost][kTokens];  // negative for a missing token
  i8 y_rows[UnsortedPairs::kMost][kTokens];

  // By one warp. A lane has two pairs, and each kTokens-th pair of an expert starts a group.
  DEVICE void find(const UnsortedPairs& pairs) {
    const int total = pairs.indices.pairs;
    const int pair[2] = {lane_index(), kWarp + lane_index()};
    const int expert[2] = {pairs.indices.expert_of(min(pair[0], total - 1)),
                           pairs.indices.expert_of(min(pair[1], total - 1))};
    int rank[2] = {}, leader[2] = {};
    for (int other = 0; other < total; ++other) {
      const int theirs =
          __shfl_sync(kAllLanes, other < kWarp ? expert[0] : expert[1], other % kWarp);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (theirs != expert[i] || other > pair[i]) continue;
        if (rank[i]++ % kTokens == 0) leader[i] = other;
      }
    }
    const auto leads = [&](int i) { return __ballot_sync(kAllLanes, leader[i] == pair[i]); };
    const u64 leaders = leads(0) | u64(leads(1)) << kWarp;
    if (lane_index() == 0) count = __popcll(leaders);
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      x_rows[pair[i / kTokens]][i % kTokens] = y_rows[pair[i / kTokens]][i % kTokens] = -1;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pair[i] >= total) continue;
      const int group = __popcll(leaders & ((u64(1) << leader[i]) - 1));
      const int token = u32(rank[i] - 1) % kTokens;
      if (token == 0) experts[group] = expert[i];
      x_rows[group][token] = pairs.slots.quotient(pair[i]);
      y_rows[group][token] = pair[i];
    }
  }
};

// The same through experts. Blocks stay, and take turns at the rows of each group.
template <class T, int kTokens, int kWarps, int kTiles, int kResident, bool kOnce, class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_experts(const Words<4>* x, Weights weights, AnyFloats bias, UnsortedPairs pairs,
                   Epilogue epilogue) {
  using S = Stream<T, kTokens, kWarps, kTiles, kOnce>;
  __shared__ Groups<kTokens> groups;
  __shared__ Meeting<S> meetings[2];  // in turn, so that each needs only one barrier
  if (threadIdx.x == 0) prefetch_line(pairs.indices.words);
  await_inputs();
  if (threadIdx.x < kWarp) groups.find(pairs);
  __syncthreads();

#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    const u32 item = blockIdx.x + turn * gridDim.x;
    const u32 count = groups.count;
    const int group = uniform(item % count);
    const u32 top = uniform(item / count * S::kRows);
    if (top >= weights.rows) return;
    const int expert = uniform(groups.experts[group]);
    const int rows = expert == pairs.indices.experts ? 0 : min(S::kRows, int(weights.rows - top));
    const i64 first_row = i64(expert) * weights.rows + top;

    Meeting<S>& meeting = meetings[turn % 2];
    const auto start = S::start(weights, first_row, rows, x,
                                [&](int token) { return groups.x_rows[group][token]; });
    meeting.sum(start, weights.blocks, bias, first_row, rows);
    const int y_row = meeting.token() < kTokens ? groups.y_rows[group][meeting.token()] : -1;
    if (y_row >= 0) meeting.finish(bias, epilogue, y_row, top, weights.rows);
  }
}

// The down product of a few tokens and the weighted sum of its slots, in one. A block takes 16 rows
// of each of one token's experts, with kWarps warps for each slot, along y. N is a multiple of 16.
//
// It must follow the launch that writes `hidden`. That one has waited for all else before it lets
// this one start, so only `hidden` needs waiting for.
template <class T, int kSlots, int kWarps, bool kOnce>
__global__ void __launch_bounds__(kSlots * kWarps * kWarp, kSlots > 4 ? 1 : 2)
    decode_and_sum(const Words<4>* hidden, Weights weights, AnyFloats bias, Indices indices,
                   AnyFloats routing_weights, T* y) {
  using S = Stream<T, 4, kWarps, 1, kOnce>;
  struct Slot {
    typename S::Partial partial;
    float biases[kTileRows];
    float weight;
  };
  __shared__ Slot slots[kSlots];

  Slot& own = slots[threadIdx.y];
  const int top = blockIdx.x * kTileRows;
  const int pair = blockIdx.y * blockDim.y + threadIdx.y;
  const int expert = uniform(indices.expert_of(pair));
  const int rows = expert == indices.experts ? 0 : kTileRows;
  const i64 first_row = i64(expert) * weights.rows + top;

  S stream;
  const auto start =
      S::start(weights, first_row, rows, hidden, [&](int token) { return token ? -1 : pair; });
  const auto while_waiting = [&] {
    if (threadIdx.x < kTileRows) {
      own.biases[threadIdx.x] = rows ? bias.at(first_row + threadIdx.x) : 0.0f;
    } else if (threadIdx.x == kWarp) {
      own.weight = rows ? routing_weights.at(pair) : 0.0f;
    }
    await_inputs();
  };
  stream.run(start, weights.blocks, while_waiting);
  stream.share(own.partial);
  __syncthreads();

  const int row = 2 * threadIdx.x;
  if (row >= kTileRows || threadIdx.y > 0) return;
  float sums[2] = {};
  for (const Slot* slot = slots; slot < slots + blockDim.y; ++slot) {
    float products[2];
    slot->partial.total(products, 0, row);
    sums[0] = exact_fma(exact_add(products[0], slot->biases[row]), slot->weight, sums[0]);
    sums[1] = exact_fma(exact_add(products[1], slot->biases[row + 1]), slot->weight, sums[1]);
  }
  store_run(y + i64(blockIdx.y) * weights.rows + top + row, sums);
}

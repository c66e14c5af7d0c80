// y = x W^T + bias for a few tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [experts, N, K/2] bytes with [experts, N, K/32] scale bytes, and y is
//           [M, N].
// Threads:  a block takes 16 * kTiles rows of W and up to kTokens tokens. Its warps divide K
//           (stream.cuh), and then a thread finishes two rows for one token. With kStaged, x
//           comes through shared memory (staging.cuh).
// Needs:    x and W aligned to 16 bytes.
#include <common/ptx/async_copy.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/groups.cuh>
#include <matmul/stream.cuh>

// What a block's warps leave for the threads that finish.
template <class S>
struct Meeting {
  typename S::Partial partial;
  alignas(4) u16 biases[2 * S::kRows];  // in their own type, so that one plain load fetches them

  // `bias_row` is that of the first row in `bias`. With no `rows`, the sums are zeros.
  template <class Feed>
  DEVICE void sum(typename S::Place start, int blocks, const Feed& feed, AnyFloats bias,
                  i64 bias_row, int rows) {
    const int half = blockDim.x - 1 - threadIdx.x;  // the last warps have the fewest steps
    const int halves = bias.halves();
    u32 own = 0;
    S stream;
    stream.run(start, blocks, feed, [&] {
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

constexpr int kLineBytes = 128;
constexpr int kPrefetchedBytes = 3 * kLineBytes;  // of a row; more is slower

// Brings the start of each row into L2 while the kernel before this one drains.
DEVICE void prefetch_rows(const Weights& weights, int first_row, int rows) {
  constexpr int kLines = kPrefetchedBytes / kLineBytes;
  const int row = threadIdx.x / kLines;
  const int byte = threadIdx.x % kLines * kLineBytes;
  const int block = byte / kBlockBytes;
  const i64 start = i64(first_row + row) * weights.blocks;
  if (row < rows && block < weights.blocks) prefetch_line(weights.codes + start + block);
  if (row < rows && byte < weights.blocks) prefetch_line(weights.scales + start + byte);
}

// The same by one warp, for as many rows as it has lanes at the most.
DEVICE void prefetch_rows_as_warp(const Weights& weights, i64 first_row, int rows) {
  const i64 start = first_row * weights.blocks;
  const int lane = lane_index();
  if (lane < rows) {
    const int bytes = min(weights.blocks, kPrefetchedBytes / kBlockBytes) * kBlockBytes;
    prefetch_to_l2(weights.codes + start + i64(lane) * weights.blocks, bytes);
  }
  if (lane * kLineBytes < i64(rows) * weights.blocks) {
    prefetch_line(weights.scales + start + lane * kLineBytes);
  }
}

// Each warp's ring of x, beside the meeting.
template <class S, int kTokens, int kWarps>
struct StagedMeeting {
  typename Staging<kTokens>::Ring rings[kWarps];
  Meeting<S> meeting;
};

template <class T, int kTokens, int kWarps, int kTiles, int kResident, bool kStaged, bool kOnce,
          class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_matmul(const Words<4>* x, Weights weights, AnyFloats bias, int tokens,
                  Epilogue epilogue) {
  using S = Stream<T, kTokens, kWarps, kTiles, kOnce>;
  static_assert(kTokens * S::kRows / 2 <= kWarps * kWarp);
  const int top = blockIdx.x * S::kRows;
  const int rows = min(S::kRows, weights.rows - top);
  auto start =
      S::start(weights, top, rows, x, [&](int token) { return token < tokens ? token : -1; });
  start.sum_addresses();
  prefetch_rows(weights, top, rows);
  await_inputs();

  Meeting<S>* meeting;
  if constexpr (kStaged) {
    auto& shared = dynamic_shared<StagedMeeting<S, kTokens, kWarps>>();
    const Staging<kTokens> staging{shared.rings[threadIdx.x / kWarp], x, tokens, weights.blocks};
    meeting = &shared.meeting;
    meeting->sum(start, weights.blocks, staging, bias, top, rows);
  } else {
    __shared__ Meeting<S> alone;
    meeting = &alone;
    meeting->sum(start, weights.blocks, Unstaged{}, bias, top, rows);
  }
  const int token = meeting->token();
  if (token < tokens) meeting->finish(bias, epilogue, token, top, weights.rows);
}

// Some rows of one group's expert: what a block takes in a turn.
template <int kRows>
struct Item {
  int group;
  u32 top;            // past the last row, once there are no more items
  int rows = 0;       // none for skipped pairs
  i64 first_row = 0;  // among those of all experts

  template <class Groups>
  DEVICE Item(u32 turn, const Groups& groups, const Weights& weights, int experts) {
    const u32 index = blockIdx.x + turn * gridDim.x;
    const u32 count = groups.count;
    group = uniform(index % count);
    top = uniform(index / count * kRows);
    if (top >= weights.rows) return;
    const int expert = uniform(groups.experts[group]);
    rows = expert == experts ? 0 : min(kRows, int(weights.rows - top));
    first_row = i64(expert) * weights.rows + top;
  }
};

// The same through experts. Blocks stay, and take turns at the rows of each group.
template <class T, int kTokens, int kWarps, int kTiles, int kResident, bool kStaged, bool kOnce,
          class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_experts(const Words<4>* x, Weights weights, AnyFloats bias, UnsortedPairs pairs,
                   Epilogue epilogue) {
  using S = Stream<T, kTokens, kWarps, kTiles, kOnce>;
  static_assert(!kStaged);
  __shared__ Groups<kTokens> groups;
  __shared__ Meeting<S> meetings[2];  // in turn, so that each needs only one barrier
  const auto item_of = [&](u32 turn) {
    return Item<S::kRows>(turn, groups, weights, pairs.indices.experts);
  };
  if (threadIdx.x < kWarp) {
    groups.find_early(pairs, [&] {
      const auto first = item_of(0);
      prefetch_rows_as_warp(weights, first.first_row, first.rows);
    });
  } else {
    await_inputs();
  }
  __syncthreads();

#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    const auto item = item_of(turn);
    if (item.top >= weights.rows) return;
    Meeting<S>& meeting = meetings[turn % 2];
    auto start = S::start(weights, item.first_row, item.rows, x,
                          [&](int token) { return groups.x_rows[item.group][token]; });
    // Where six blocks are planned, a seventh must not fit: shares of the work would be uneven.
    if (kResident != 6) start.sum_addresses();
    meeting.sum(start, weights.blocks, Unstaged{}, bias, item.first_row, item.rows);
    const int y_row = meeting.token() < kTokens ? groups.y_rows[item.group][meeting.token()] : -1;
    if (y_row >= 0) meeting.finish(bias, epilogue, y_row, item.top, weights.rows);
  }
}

// The down product of a few tokens and the weighted sum of its slots, in one. A block takes 16 rows
// of each of one token's experts, with kWarps warps for each slot, along y. N is a multiple of 16.
//
// It must follow the launch that writes `hidden`. That one has waited for all else before it lets
// this one start, so only `hidden` needs waiting for.
template <class T, int kSlots, int kWarps>
__global__ void __launch_bounds__(kSlots * kWarps * kWarp, kSlots > 4 ? 1 : 2)
    decode_and_sum(const Words<4>* hidden, Weights weights, AnyFloats bias, Indices indices,
                   AnyFloats routing_weights, T* y) {
  using S = Stream<T, 4, kWarps, 1, true>;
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
  auto start =
      S::start(weights, first_row, rows, hidden, [&](int token) { return token ? -1 : pair; });
  start.sum_addresses();
  const auto while_waiting = [&] {
    if (threadIdx.x < kTileRows) {
      own.biases[threadIdx.x] = rows ? bias.at(first_row + threadIdx.x) : 0.0f;
    } else if (threadIdx.x == kWarp) {
      own.weight = rows ? routing_weights.at(pair) : 0.0f;
    }
    await_inputs();
  };
  stream.run(start, weights.blocks, Unstaged{}, while_waiting);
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

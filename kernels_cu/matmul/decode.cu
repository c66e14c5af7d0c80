// y = x W^T + bias for a few tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [N, K/2] bytes with [N, K/32] scale bytes, and y is [M, N].
// Threads:  a block takes 16 * kTiles rows of W, as the rows of the MMA, and kTokens tokens. A step
//           is four scale blocks along K: lane 4g + t takes block t of rows g and g + 8, and of
//           column g. Warps take turns at steps, load a turn ahead, and add their sums in shared
//           memory, in order.
//           With under 8 tokens, each spreads over several columns, which hold a part of every
//           block each. That saves loads and registers; only the sums of matching parts are kept.
// Needs:    x and W aligned to 16 bytes.
#include <common/ptx/async_copy.cuh>
#include <common/ptx/memory.cuh>
#include <common/ptx/mma.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/experts.cuh>
#include <matmul/weights.cuh>

constexpr int kTileRows = 16;
constexpr int kStepBlocks = 4;
constexpr int kBlockWords = 4;
constexpr int kLineBytes = 128;

// Which tokens a block takes. `find` is false if there are none; a missing token's row is -1.
template <int kTokens>
struct ConsecutiveTokens {
  static constexpr bool kRouted = false;

  i64 tokens;

  struct Group {
    i64 first;
    int expert;
    bool skipped;
  };

  DEVICE bool find(i64 index, Group& group) const {
    group = {index * kTokens, 0, false};
    return true;
  }
  DEVICE i64 y_row(const Group& group, int token) const {
    return group.first + token < tokens ? group.first + token : -1;
  }
  DEVICE i64 x_row(i64 y_row) const { return y_row; }
};

// Up to 64 pairs need no sorting. There is a group for each pair: every kTokens-th pair of an
// expert takes those up to the next, and the others have nothing to do.
template <int kTokens>
struct RoutedTokens {
  static constexpr bool kRouted = true;

  Indices indices;
  Divider slots;  // that share a row of x

  struct Group {
    u64 pairs;  // a bit each
    int expert;
    bool skipped;
  };

  DEVICE bool find(int pair, Group& group) const {
    const auto expert_of = [&](int at) { return at < indices.pairs ? indices.expert_of(at) : -1; };
    const int low = expert_of(lane_index());
    const int high = expert_of(kWarp + lane_index());
    const int expert = __shfl_sync(kAllLanes, pair < kWarp ? low : high, pair % kWarp);
    const u64 same = __ballot_sync(kAllLanes, low == expert) |
                     u64(__ballot_sync(kAllLanes, high == expert)) << kWarp;
    group = {same >> pair << pair, expert, expert == indices.experts};
    return __popcll(same ^ group.pairs) % kTokens == 0;
  }
  DEVICE i64 y_row(const Group& group, int token) const {
    u64 pairs = group.pairs;
#pragma unroll
    for (int i = 1; i < kTokens; ++i) {
      if (i <= token) pairs &= pairs - 1;
    }
    return __ffsll(pairs) - 1;
  }
  DEVICE i64 x_row(i64 y_row) const { return slots.quotient(y_row); }
};

// One warp's sums over its steps.
template <class T, int kTokens, int kWarps, int kTiles>
struct Stream {
  static constexpr int kParts = kTokens < 8 ? 8 / kTokens : 1;
  static constexpr int kPartWords = kBlockWords / kParts;
  static constexpr int kOctets = kTokens * kParts / 8;
  static constexpr int kStride = kWarps * kStepBlocks;

  using Sums = float[kOctets][kParts][4];

  struct Step {
    Words<4> codes[2 * kTiles];
    u32 scales[2 * kTiles];
    Words<4> x[kOctets][kPartWords];
  };

  // Where this lane's next step is. A missing token's x is null.
  struct Place {
    const Words<4>* codes[2 * kTiles];
    const u8* scales[2 * kTiles];
    const Words<4>* x[kOctets];
    int blocks_left;

    // Past the end of K, activations are zeros and weights are whatever they were.
    DEVICE void load_weights(Step& step, int ahead) const {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if (blocks_left > ahead * kStride) {
          step.codes[i] = load_once(codes[i] + ahead * kStride);
          step.scales[i] = scales[i][ahead * kStride];
        }
#ifdef AHEAD
        if (blocks_left > (ahead + AHEAD) * kStride)
          prefetch_line(codes[i] + (ahead + AHEAD) * kStride);
#endif
      }
    }

    DEVICE void load_x(Step& step, int ahead) const {
#pragma unroll
      for (int i = 0; i < kOctets * kPartWords; ++i) {
        const int octet = i / kPartWords, word = i % kPartWords;
        const bool present = x[octet] && blocks_left > ahead * kStride;
        step.x[octet][word] = present ? x[octet][ahead * kStride * kBlockWords + word] : Words<4>{};
      }
    }

    DEVICE void advance(int steps) {
      blocks_left -= steps * kStride;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        codes[i] += steps * kStride;
        scales[i] += steps * kStride;
      }
#pragma unroll
      for (const Words<4>*& row : x) {
        if (row) row += steps * kStride * kBlockWords;
      }
    }

    // Whether any lane of the warp has a block there.
    DEVICE bool has(int ahead) const {
      return blocks_left + lane_index() % kStepBlocks > ahead * kStride;
    }
  };

  Sums sums[kTiles] = {};
  bool left_some_out = false;

  DEVICE static bool is_direct(u32 scale) {
    return scale - Factors<T>::kLowest <= kHighestDirect - Factors<T>::kLowest;
  }

  DEVICE static void multiply(Sums& sums, const Step& step, int tile, const u32 (&factors)[2]) {
#pragma unroll
    for (int word = 0; word < kBlockWords; ++word) {
      const Words<4> upper = decode_word<T>(step.codes[2 * tile].word[word]);
      const Words<4> lower = decode_word<T>(step.codes[2 * tile + 1].word[word]);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const u32 a[4] = {multiply_by_half<T>(upper.word[k], factors[0], 0),
                          multiply_by_half<T>(lower.word[k], factors[1], 0),
                          multiply_by_half<T>(upper.word[k + 1], factors[0], 0),
                          multiply_by_half<T>(lower.word[k + 1], factors[1], 0)};
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const Words<4> b = in_decoded_order(step.x[octet][word % kPartWords]);
          mma_16x8x16<T>(sums[octet][word / kPartWords], a, {b.word[k], b.word[k + 1]});
        }
      }
    }
  }

  // Blocks whose scales are not direct are left out, so that the main loop has no branch.
  DEVICE void add_direct(const Step& step) {
    const auto factor = [&](u32 scale) {
      left_some_out |= !is_direct(scale);
      return is_direct(scale) ? Factors<T>::of(scale, kDirect) : 0;
    };
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      multiply(sums[tile], step, tile,
               {factor(step.scales[2 * tile]), factor(step.scales[2 * tile + 1])});
    }
  }

  // Adds what was left out, a block at a time, scaled in float32.
  DEVICE void add_the_rest(Place place) {
#pragma unroll 1
    for (; place.has(0); place.advance(1)) {
      u32 waiting = 0;  // a bit for each of this lane's rows
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if (place.blocks_left > 0 && !is_direct(*place.scales[i])) waiting |= 1 << i;
      }
      while (const u32 lanes = __ballot_sync(kAllLanes, waiting)) {
        const int block = (__ffsll(lanes) - 1) % kStepBlocks;
        const u32 rows = lane_index() % kStepBlocks == block ? waiting : 0;
        add_block(place, block, rows);
        waiting ^= rows;
      }
    }
  }

  DEVICE void add_block(Place place, int block, u32 rows) {
    Step step{};
    if (lane_index() % kStepBlocks != block) place.blocks_left = 0;
    place.load_weights(step, 0);
    place.load_x(step, 0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto factor = [&](int half) {
        return rows >> (2 * tile + half) & 1 ? Factors<T>::kUnit : 0;
      };
      Sums unscaled = {};
      multiply(unscaled, step, tile, {factor(0), factor(1)});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 scale = __shfl_sync(kAllLanes, step.scales[2 * tile + i / 2], block, kStepBlocks);
#pragma unroll
        for (int set = 0; set < kOctets * kParts; ++set) {
          float& sum = sums[tile][set / kParts][set % kParts][i];
          sum = exact_fma(unscaled[set / kParts][set % kParts][i], E8M0Scale::decode(scale), sum);
        }
      }
    }
  }

  template <bool kEarly>
  DEVICE void run(Place place) {
    Step even{}, odd{};
#pragma unroll
    for (u32& scale : odd.scales) {
      scale = kUnitScale;
    }
    even = odd;
    const auto turn = [&](Step& now, Step& next, int ahead) {
      if (!kEarly) place.load_x(now, ahead - 1);
      place.load_weights(next, ahead);
      if (kEarly) place.load_x(next, ahead);
      add_direct(now);
    };
    place.load_weights(even, 0);
    if (kEarly) place.load_x(even, 0);
    int steps = 0;
#pragma unroll 1
    for (; place.has(0); place.advance(2), steps += 2) {
      turn(even, odd, 1);
      if (!place.has(1)) break;
      turn(odd, even, 2);
    }
    if (__ballot_sync(kAllLanes, left_some_out)) {
      place.advance(-steps);
      add_the_rest(place);
    }
  }
};

struct DecodeShape {
  Divider groups;      // of tokens
  int prefetch_bytes;  // of each row, while the kernel before this one drains
  int ahead;
};

template <class T, int kTokens, int kWarps, int kTiles, int kResident, bool kEarly, class Tokens,
          class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResident)
    decode_matmul(const Words<4>* x, Weights weights, AnyFloats bias, Tokens tokens,
                  Epilogue epilogue, DecodeShape shape) {
  using S = Stream<T, kTokens, kWarps, kTiles>;
  constexpr int kRows = kTiles * kTileRows;
  const int warp = threadIdx.x / kWarp;
  const int column = lane_index() / kStepBlocks;
  const int t = lane_index() % kStepBlocks;
  const int row_tile = shape.groups.quotient(blockIdx.x);
  const int top = row_tile * kRows;
  const int last_row = min(kRows, weights.rows - top) - 1;  // later rows repeat it, and are dropped

  if constexpr (!Tokens::kRouted) {
    constexpr int kRowThreads = kWarps * kWarp / kRows;
    const i64 start = i64(top + min(int(threadIdx.x / kRowThreads), last_row)) * weights.blocks;
#pragma unroll 1
    for (int at = threadIdx.x % kRowThreads * shape.ahead; at < shape.prefetch_bytes;
         at += kRowThreads * shape.ahead) {
      prefetch_line(weights.codes + start + at / kBlockBytes);
      if (at < weights.blocks) prefetch_line(weights.scales + start + at);
    }
    await_inputs();
  } else {
    await_inputs();
  }

  typename Tokens::Group group;
  if (!tokens.find(blockIdx.x - row_tile * shape.groups.divisor, group)) return;
  const i64 first_row = i64(group.expert) * weights.rows + top;
  const int block = warp * kStepBlocks + t;
  typename S::Place place;
  place.blocks_left = group.skipped ? -kStepBlocks : weights.blocks - block;
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const i64 index = (first_row + min(i * 8 + column, last_row)) * weights.blocks + block;
    place.codes[i] = weights.codes + index;
    place.scales[i] = weights.scales + index;
  }
#pragma unroll
  for (int octet = 0; octet < S::kOctets; ++octet) {
    const i64 row = tokens.y_row(group, octet * 8 + column / S::kParts);
    const i64 index = (tokens.x_row(row) * weights.blocks + block) * kBlockWords;
    place.x[octet] = row < 0 ? nullptr : x + index + column % S::kParts * S::kPartWords;
  }

  const int row = threadIdx.x % (kRows / 2) * 2;
  u32 biases[2] = {};
  if (!group.skipped && threadIdx.x < kTokens * kRows / 2) {
    biases[0] = bias.load(first_row + min(row, last_row));
    biases[1] = bias.load(first_row + min(row + 1, last_row));
  }

  S stream;
  stream.template run<kEarly>(place);
  const auto& sums = stream.sums;

  constexpr int kPadding = 4;                     // spreads a warp's stores over the banks
  constexpr int kShares = S::kParts > 2 ? 2 : 1;  // lanes that hold a token's parts
  __shared__ Words<2> partial[kWarps * kShares][kTokens][(kRows + kPadding) / 2];
#pragma unroll
  for (int i = 0; i < kTiles * S::kOctets * 2; ++i) {
    const int tile = i / 2 / S::kOctets, octet = i / 2 % S::kOctets, half = i % 2;
    const auto& parts = sums[tile][octet];
    const auto put = [&](int share, int token, float sum) {
      reinterpret_cast<float*>(partial[share][token])[tile * kTileRows + half * 8 + column] = sum;
    };
    const auto two_parts = [&](int part) {
      return exact_add(parts[part][2 * half], parts[part + 1][2 * half + 1]);
    };
    if constexpr (S::kParts == 4) {
      put(2 * warp + t % 2, t / 2, t % 2 ? two_parts(2) : two_parts(0));
    } else if constexpr (S::kParts == 2) {
      put(warp, t, two_parts(0));
    } else {
      put(warp, octet * 8 + 2 * t, parts[0][2 * half]);
      put(warp, octet * 8 + 2 * t + 1, parts[0][2 * half + 1]);
    }
  }
  __syncthreads();

  for (int token = threadIdx.x / (kRows / 2); token < kTokens;
       token += 2 * kWarps * kWarp / kRows) {
    const i64 y_row = tokens.y_row(group, token);
    if (y_row < 0 || row > last_row) break;
    float totals[2] = {};
#pragma unroll
    for (int share = 0; share < kWarps * kShares; ++share) {
      const Words<2> two = partial[share][token][row / 2];
      totals[0] = exact_add(totals[0], float_of(two.word[0]));
      totals[1] = exact_add(totals[1], float_of(two.word[1]));
    }
    totals[0] = exact_add(totals[0], bias.convert(biases[0]));
    totals[1] = exact_add(totals[1], bias.convert(biases[1]));
    epilogue.store(y_row, top + row, weights.rows, totals);
  }
}

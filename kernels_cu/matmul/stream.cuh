// Weights streamed from global memory through registers into mma.sync, for up to 16 tokens.
//
// kWarps warps share 16 * kTiles rows of W, as the rows of the MMA. A step is four scale blocks
// along K: lane 4g + t takes block t of rows g and g + 8, and of column g. Warps take turns at
// steps, and load a turn ahead.
//
// With under eight tokens, each spreads over several columns, which hold a part of every block
// each. That saves loads and registers; only the sums of matching parts are kept.
#pragma once

#include <common/ptx/lines.cuh>
#include <common/ptx/memory.cuh>
#include <common/ptx/mma.cuh>
#include <matmul/staging.cuh>
#include <matmul/weights.cuh>

constexpr int kTileRows = 16;

// One warp's sums over its steps. kOnce promises that no cache line of W is shared by two turns.
template <class T, int kTokens, int kWarps, int kTiles, bool kOnce>
struct Stream {
  static constexpr int kRows = kTiles * kTileRows;
  static constexpr int kOctets = (kTokens + 7) / 8;
  static constexpr int kParts = 8 * kOctets / kTokens;
  static constexpr int kPartWords = kBlockWords / kParts;
  static constexpr int kStride = kWarps * kStepBlocks;

  using RowFactors = u32[2 * kTiles];
  using Sums = float[kOctets * kParts][4];

  struct Step {
    Words<4> codes[2 * kTiles];
    u32 scales[2 * kTiles];
    Words<4> x[kOctets][kPartWords];
  };

  // Where this lane's next step is.
  struct Place {
    const Words<4>* codes;
    const u8* scales;
    const Words<4>* x[kOctets];
    bool has_token[kOctets];
    u32 index[2 * kTiles];  // into codes and scales, for each row
    int blocks_left;

    // Saves a twelfth of a step's instructions, and some registers.
    DEVICE void sum_addresses() {
      codes = summed_once(codes);
      scales = summed_once(scales);
    }

    // Past the end of K, weights stay whatever they were, and activations are zeros.
    DEVICE void load_weights(Step& step, int ahead) const {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if (blocks_left > ahead * kStride) {
          const Words<4>* block = codes + index[i] + ahead * kStride;
          step.codes[i] = kOnce ? load_once(block) : load_with_line(block);
          step.scales[i] = (scales + index[i])[ahead * kStride];
        }
      }
    }

    DEVICE void load_x(Step& step, int ahead) const {
#pragma unroll
      for (int i = 0; i < kOctets * kPartWords; ++i) {
        const int octet = i / kPartWords, word = i % kPartWords;
        const bool present = has_token[octet] && blocks_left > ahead * kStride;
        step.x[octet][word] = present ? x[octet][ahead * kStride * kBlockWords + word] : Words<4>{};
      }
    }

    DEVICE void advance(int steps) {
      blocks_left -= steps * kStride;
#pragma unroll
      for (const Words<4>*& row : x) {
        row += steps * kStride * kBlockWords;
      }
#pragma unroll
      for (u32& row : index) {
        row += steps * kStride;
      }
    }

    DEVICE int blocks_left_in_warp(int ahead) const {
      return blocks_left + lane_index() % kStepBlocks - ahead * kStride;
    }

    // Whether any lane of the warp has a block there.
    DEVICE bool has(int ahead) const { return blocks_left_in_warp(ahead) > 0; }
  };

  // Where the warps' sums meet, in shared memory.
  struct Partial {
    static constexpr int kShares = kParts > 2 ? 2 : 1;  // lanes that hold a token's parts
    static constexpr int kPadding = 4;                  // spreads a warp's stores over the banks

    alignas(8) float sums[kWarps * kShares][kTokens][kRows + kPadding];

    // Two neighbouring rows, summed in a fixed order.
    DEVICE void total(float (&two)[2], int token, int row) const {
      two[0] = two[1] = 0.0f;
#pragma unroll
      for (const auto& share : sums) {
        const Words<2> terms = *reinterpret_cast<const Words<2>*>(&share[token][row]);
        two[0] = exact_add(two[0], float_of(terms.word[0]));
        two[1] = exact_add(two[1], float_of(terms.word[1]));
      }
    }
  };

  Sums sums[kTiles] = {};
  bool left_some_out = false;

  DEVICE static int first_block() {
    return threadIdx.x / kWarp * kStepBlocks + lane_index() % kStepBlocks;
  }

  // The first place in `rows` rows of W from `first_row`; later rows repeat the last.
  // `x_row(token)` is negative for a missing token.
  template <class XRow>
  DEVICE static Place start(const Weights& weights, i64 first_row, int rows, const Words<4>* x,
                            XRow x_row) {
    const int column = lane_index() / kStepBlocks;
    const int block = first_block();
    const i64 in_w = first_row * weights.blocks;
    Place place{weights.codes + in_w, weights.scales + in_w};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const i64 row = x_row(8 * octet + column / kParts);
      const i64 in_x = (row * weights.blocks + block) * kBlockWords + column % kParts * kPartWords;
      place.x[octet] = x + in_x;
      place.has_token[octet] = row >= 0;
    }
    place.blocks_left = rows ? weights.blocks - block : -kStepBlocks;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      place.index[i] = u32(min(i * 8 + column, rows - 1)) * weights.blocks + block;
    }
    return place;
  }

  DEVICE static bool is_direct(u32 scale) {
    return scale - Factors<T>::kLowest <= kHighestDirect - Factors<T>::kLowest;
  }

  // `sums` has a set for each octet.
  DEVICE static void multiply_word(float (*sums)[4], const Step& step, int tile, int word,
                                   const RowFactors& factors) {
    const Words<4> upper = decode_word<T>(step.codes[2 * tile].word[word]);
    const Words<4> lower = decode_word<T>(step.codes[2 * tile + 1].word[word]);
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const u32 a[4] = {multiply_by_half<T>(upper.word[k], factors[2 * tile], 0),
                        multiply_by_half<T>(lower.word[k], factors[2 * tile + 1], 0),
                        multiply_by_half<T>(upper.word[k + 1], factors[2 * tile], 0),
                        multiply_by_half<T>(lower.word[k + 1], factors[2 * tile + 1], 0)};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const Words<4> x = in_decoded_order(step.x[octet][word % kPartWords]);
        mma_16x8x16<T>(sums[octet], a, {x.word[k], x.word[k + 1]});
      }
    }
  }

  // Blocks whose scales are not direct are left out, so that the main loop has a single path.
  DEVICE void find_factors(RowFactors& factors, const Step& step) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      left_some_out |= !is_direct(step.scales[i]);
      factors[i] = is_direct(step.scales[i]) ? Factors<T>::of(step.scales[i], kDirect) : 0;
      pin(factors[i]);
    }
  }

  DEVICE void add_step(const Step& step, const RowFactors& factors) {
#pragma unroll
    for (int i = 0; i < kTiles * kBlockWords; ++i) {
      const int tile = i / kBlockWords, word = i % kBlockWords;
      multiply_word(sums[tile] + word / kPartWords, step, tile, word, factors);
    }
  }

  // Adds one word of one block of the step, scaled in float32, for the rows whose bits are set.
  DEVICE void add_word(const Place& place, int block, int part, int word, u32 rows) {
    Step step{};
    RowFactors factors{};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      if (rows >> i & 1) {
        step.codes[i].word[0] = place.codes[place.index[i]].word[part * kPartWords + word];
        step.scales[i] = place.scales[place.index[i]];
        factors[i] = Factors<T>::kUnit;
      }
      step.scales[i] = __shfl_sync(kAllLanes, step.scales[i], block, kStepBlocks);
    }
    const bool in_block = lane_index() % kStepBlocks == block;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (in_block && place.has_token[octet]) step.x[octet][0] = place.x[octet][word];
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float unscaled[kOctets][4] = {};
      multiply_word(unscaled, step, tile, 0, factors);
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const float scale = E8M0Scale::decode(step.scales[2 * tile + i / 2 % 2]);
        float& sum = sums[tile][part + i / 4][i % 4];
        sum = exact_fma(unscaled[i / 4][i % 4], scale, sum);
      }
    }
  }

  DEVICE void add_the_rest(Place place) {
#pragma unroll 1
    for (; place.has(0); place.advance(1)) {
      u32 waiting = 0;  // a bit for each of this lane's rows
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if (place.blocks_left > 0 && !is_direct(place.scales[place.index[i]])) waiting |= 1 << i;
      }
      while (const u32 lanes = __ballot_sync(kAllLanes, waiting)) {
        const int block = (__ffsll(lanes) - 1) % kStepBlocks;
        const u32 rows = lane_index() % kStepBlocks == block ? waiting : 0;
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
#pragma unroll 1
          for (int word = 0; word < kPartWords; ++word) {
            add_word(place, block, part, word, rows);
          }
        }
        waiting ^= rows;
      }
    }
  }

  DEVICE static Step blank_step() {
    Step step{};
#pragma unroll
    for (u32& scale : step.scales) {
      scale = kUnitScale;
    }
    return step;
  }

  // Each step is loaded while the one before it is multiplied.
  template <class BeforeX>
  DEVICE void add_in_turn(Place& place, Unstaged, BeforeX before_x) {
    static_assert(kOctets == 1, "two octets of x would leave no registers to load ahead");
    const auto turn = [&](const Step& now, Step& next, int ahead) {
      // A warp's loads share one counter, so it must wait for these before it starts more.
      RowFactors factors;
      find_factors(factors, now);
      const bool goes_on = place.has(ahead);
      if (goes_on) {
        place.load_weights(next, ahead);
        place.load_x(next, ahead);
        __syncwarp();  // keeps this a branch, without which the compiler puts the loads last
      }
      add_step(now, factors);
      return goes_on;
    };
    Step even = blank_step(), odd = blank_step();
    place.load_weights(even, 0);
    before_x();
    place.load_x(even, 0);
    if (!place.has(0)) return;
#pragma unroll 1
    while (turn(even, odd, 1) && turn(odd, even, 2)) {
      place.advance(2);
    }
  }

  DEVICE void add_staged_step(Step& step, const RowFactors& factors,
                              const Staging<kTokens>& staging, int slot) {
    static_assert(kParts == 1);
    await_copies<1>();
    __syncwarp();
#pragma unroll
    for (int word = 0; word < kBlockWords; ++word) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        step.x[octet][word] = staging.read(slot, octet, word);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply_word(sums[tile], step, tile, word, factors);
      }
    }
    __syncwarp();
  }

  // The same, with x copied two steps ahead.
  template <class BeforeX>
  DEVICE void add_in_turn(Place& place, const Staging<kTokens>& staging, BeforeX before_x) {
    const auto stage = [&](int ahead) {
      if (place.has(ahead)) staging.start(ahead % 2, place.blocks_left_in_warp(ahead));
      commit_copies();
    };
    const auto turn = [&](Step& now, Step& next, int ahead) {
      RowFactors factors;
      find_factors(factors, now);
      const bool goes_on = place.has(ahead);
      if (goes_on) {
        place.load_weights(next, ahead);
        __syncwarp();
      }
      add_staged_step(now, factors, staging, ahead - 1);
      stage(ahead + 1);
      return goes_on;
    };
    Step even = blank_step(), odd = blank_step();
    place.load_weights(even, 0);
    before_x();
    if (!place.has(0)) return;
    stage(0);
    stage(1);
#pragma unroll 1
    while (turn(even, odd, 1) && turn(odd, even, 2)) {
      place.advance(2);
    }
  }

  // `before_x` is called once, with the first weights on their way and x not yet read.
  template <class Feed, class BeforeX>
  DEVICE void run(Place place, int blocks, const Feed& feed, BeforeX before_x) {
    add_in_turn(place, feed, before_x);
    if (__ballot_sync(kAllLanes, left_some_out)) {
      place.advance((place.blocks_left - (blocks - first_block())) / kStride);  // back to the start
      add_the_rest(place);
    }
  }

  DEVICE void share(Partial& partial) const {
    const int warp = threadIdx.x / kWarp;
    const int t = lane_index() % kStepBlocks;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = i * 8 + lane_index() / kStepBlocks;
      const auto sum = [&](int part, int odd) { return sums[i / 2][part][i % 2 * 2 + odd]; };
      const auto two_parts = [&](int part) { return exact_add(sum(part, 0), sum(part + 1, 1)); };
      if constexpr (kParts == 4) {
        partial.sums[2 * warp + t % 2][t / 2][row] = t % 2 ? two_parts(2) : two_parts(0);
      } else if constexpr (kParts == 2) {
        partial.sums[warp][t][row] = two_parts(0);
      } else {
#pragma unroll
        for (int j = 0; j < 2 * kOctets; ++j) {
          partial.sums[warp][j / 2 * 8 + 2 * t + j % 2][row] = sum(j / 2, j % 2);
        }
      }
    }
  }
};

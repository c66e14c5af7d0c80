// The multiplying side of tiled.cu. Weights are decoded in registers, as the rows of the MMA, and
// tokens stay in shared memory, as its columns.
//
// Lane 4g + t holds a run of consecutive outputs, the g-th of its warp. Tile i has outputs 2i and
// 2i + 1 of the run, as MMA rows g and g + 8. A step is a depth of 32.
#pragma once

#include <common/ptx/mma.cuh>
#include <common/ptx/wgmma.cuh>
#include <matmul/tiling.cuh>

// The same value, which the compiler must now keep. It would rather work it out anew in each stage.
DEVICE u32 held(u32 value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

// The weights of one step: for each tile, two operands of the MMA.
template <int kTiles>
struct Fragments {
  u32 pair[kTiles][2][4];

  // Calls visit(pair, tile, half, eighth): the pair is of MMA row g + 8 half, at depth 8 eighth +
  // 2t.
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      visit(pair[i / 8][i / 4 % 2][i % 4], i / 8, i % 2, i / 2 % 4);
    }
  }
};

// Reads x W^T's weights. The four lanes of a row load the same block, and take a byte of each word.
template <class C>
struct RowReader {
  using T = typename C::Value;

  struct Raw {
    Words<4> codes[C::kTiles][2];
    u32 factors[C::kTiles];
  };

  int warp;
  u32 first_row = (warp * 8 + lane_index() / 4) * C::kRun + 2 * swaps_tiles();
  u32 first_chunk = held(swizzled<C::kRowBytes>(first_row, 0));
  u32 first_factor = held(u32(first_row * sizeof(u16)));

  // Some lanes take their two tiles in the other order, which keeps them off each other's banks.
  DEVICE static bool swaps_tiles() { return C::kTiles == 2 && lane_index() / 4 & 2; }

  // Row i of a lane is first_row ^ i, and the swizzle is linear in ^.
  DEVICE Raw read(const typename C::Stage& stage, const typename C::StageScales& scales,
                  int step) const {
    Raw raw;
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      const u32 chunk = first_chunk ^ swizzled<C::kRowBytes>(i, step);
      raw.codes[i / 2][i % 2] = *reinterpret_cast<const Words<4>*>(stage.codes + chunk);
    }
    const u8* factors = reinterpret_cast<const u8*>(scales.factors + scales.place(0, step));
#pragma unroll
    for (int tile = 0; tile < C::kTiles; ++tile) {
      raw.factors[tile] = *reinterpret_cast<const u32*>(factors + (first_factor ^ 4 * tile));
    }
    return raw;
  }

  DEVICE static Fragments<C::kTiles> decode(const Raw& raw) {
    Fragments<C::kTiles> tiny;
    tiny.each([&](u32& pair, int tile, int half, int eighth) {
      const u32* words = raw.codes[tile][half].word + eighth / 2 * 2;
      pair = decode_bytes<T>(words[0], words[1], lane_index() % 4).word[eighth % 2];
    });
    return tiny;
  }

  DEVICE static u32 scaled(u32 pair, const Raw& raw, int tile, int half, int) {
    return multiply_by_half<T>(pair, raw.factors[tile], half);
  }

  // Under kWide, calls visit(masks for x, a scale for each output). A step has one scale a row.
  template <class Visit>
  DEVICE static void each_scale(const Raw& raw, Visit visit) {
    float scales[C::kRun];
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      scales[i] = E8M0Scale::decode(raw.factors[i / 2] >> i % 2 * 16 & 0xFF);
    }
    visit({~0u, ~0u, ~0u, ~0u}, scales);
  }
};

// Reads x W's weights. A transposing load gives each lane four columns of rows 2t and 2t + 1 in one
// word, which is just what decode_word pairs up.
template <class C>
struct ColumnReader {
  using T = typename C::Value;

  struct Raw {
    Words<4> codes;
    Words<4> factors;
  };

  int warp;
  u32 first_chunk = held(swizzled<C::kRowBytes>(lane_index(), warp));
  u32 first_factor = held(C::StageScales::place(lane_index() % 4 * 2, warp));

  DEVICE static bool swaps_tiles() { return false; }

  DEVICE Raw read(const typename C::Stage& stage, const typename C::StageScales& scales,
                  int step) const {
    const u16* factors = scales.factors + first_factor + step * kBlock;
    const u8* row = stage.codes + first_chunk + step * kBlock * C::kRowBytes;
    return {load_matrices<true>(row), *reinterpret_cast<const Words<4>*>(factors)};
  }

  DEVICE static Fragments<C::kTiles> decode(const Raw& raw) {
    Fragments<C::kTiles> tiny;
    tiny.each([&](u32& pair, int tile, int half, int eighth) {
      pair = decode_word<T>(raw.codes.word[eighth]).word[2 * tile + half];
    });
    return tiny;
  }

  DEVICE static u32 scaled(u32 pair, const Raw& raw, int, int, int eighth) {
    return multiply_pairs<T>(pair, raw.factors.word[eighth]);
  }

  // Here each depth has its own scale. Those that are equal go together, from the largest down.
  template <class Visit>
  DEVICE static void each_scale(const Raw& raw, Visit visit) {
    const auto scale_at = [&](int i) { return raw.factors.word[i / 2] >> i % 2 * 16 & 0xFF; };
    for (u32 bound = 256;;) {
      u32 one_past = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (scale_at(i) < bound) one_past = max(one_past, scale_at(i) + 1);
      }
      one_past = __reduce_max_sync(kAllLanes, one_past);
      if (one_past == 0) return;
      bound = one_past - 1;
      Words<4> masks{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (scale_at(i) == bound) masks.word[i / 2] |= 0xFFFFu << i % 2 * 16;
      }
      const float scale = E8M0Scale::decode(bound);
      visit(masks, {scale, scale, scale, scale});
    }
  }
};

template <class C, bool kTransposed = C::kTransposed>
struct Reader : RowReader<C> {};
template <class C>
struct Reader<C, true> : ColumnReader<C> {};

// Sums one tile of y, of at most kWidth tokens.
template <class C, int kWidth>
struct Multiplier {
  using T = typename C::Value;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using Weights = Fragments<C::kTiles>;
  static constexpr int kOctets = kWidth / 8;

  Reader<C> reader;
  int tokens;
  float sums[C::kTiles][kOctets][4] = {};

  // Eight tokens over one step, as two operands of mma_16x8x16.
  DEVICE static Words<4> load_tokens(const Stage& stage, int step, int octet) {
    const u32 place = swizzled<kSlabBytes>(lane_index() % 8, step % 2 * 4 + lane_index() / 8);
    return load_matrices<false>(stage.x[step / 2] + octet * 8 * kSlabBytes + place);
  }

  DEVICE static void multiply_octet(float (&sums)[4], const u32 (&weights)[2][4], Words<4> x) {
    mma_16x8x16<T>(sums, weights[0], {x.word[0], x.word[1]});
    mma_16x8x16<T>(sums, weights[1], {x.word[2], x.word[3]});
  }

  // With wgmma this returns once the step before has finished.
  DEVICE void multiply(Weights& weights, const Stage& stage, int step) {
    if constexpr (kHopper) {
      const u64 x = describe_matrix(stage.x) + step / 2 * sizeof(stage.x[0]) / kChunkBytes;
      weights.each([](u32& pair, int, int, int) { pin(pair); });
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * C::kTiles; ++i) {
        const int tile = i % C::kTiles, part = i / C::kTiles;
        wgmma<T>(sums[tile], weights.pair[tile][part], x + step % 2 * 4 + part * 2);
      }
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const Words<4> x = load_tokens(stage, step, octet);
#pragma unroll
        for (int tile = 0; tile < C::kTiles; ++tile) {
          multiply_octet(sums[tile][octet], weights.pair[tile], x);
        }
      }
    }
  }

  DEVICE void settle() {
    if constexpr (kHopper) {
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < C::kTiles * kOctets * 4; ++i) {
        pin(sums[i / 4 / kOctets][i / 4 % kOctets][i % 4]);
      }
    }
  }

  // Weights that T can hold. `on_start` is called once nothing reads the stage before this one.
  template <bool kBoost, class OnStart>
  DEVICE void add_stage(const Stage& stage, const StageScales& scales, typename Reader<C>::Raw raw,
                        int steps, OnStart on_start) {
#pragma unroll
    for (int step = 0; step < C::kBlocks; ++step) {
      if (step > 0 && step % 2 == 0 && step >= steps) break;
      Weights weights = reader.decode(raw);
      weights.each([&](u32& pair, int tile, int half, int eighth) {
        if (kBoost) pair = multiply_pairs<T>(pair, Factors<T>::kBoost);
        pair = reader.scaled(pair, raw, tile, half, eighth);
      });
      if (step + 1 < C::kBlocks) raw = reader.read(stage, scales, step + 1);
      multiply(weights, stage, step);
      if (step == 0) on_start();
    }
  }

  // Adds the products of unscaled weights with those parts of x that `masks` keep, times `scales`.
  DEVICE void add_scaled(const Weights& weights, const Stage& stage, int step, Words<4> masks,
                         const float (&scales)[C::kRun]) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      // Without this branch the compiler starts every load at once, and runs out of registers.
      if (octet * 8 >= tokens) break;
      Words<4> x = load_tokens(stage, step, octet);
#pragma unroll
      for (int eighth = 0; eighth < 4; ++eighth) {
        x.word[eighth] &= masks.word[eighth];
      }
#pragma unroll
      for (int tile = 0; tile < C::kTiles; ++tile) {
        float unscaled[4] = {};
        multiply_octet(unscaled, weights.pair[tile], x);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[tile][octet][i];
          sum = exact_fma(unscaled[i], scales[2 * tile + i / 2], sum);
        }
      }
    }
  }

  // Any weights: the products under each scale are summed apart, and scaled in float32.
  DEVICE void add_wide_stage(const Stage& stage, const StageScales& scales) {
#pragma unroll 1
    for (int step = 0; step < C::kBlocks; ++step) {
      const auto raw = reader.read(stage, scales, step);
      Weights weights = reader.decode(raw);
      weights.each(
          [](u32& pair, int, int, int) { pair = multiply_pairs<T>(pair, Factors<T>::kUnit); });
      reader.each_scale(raw, [&](Words<4> masks, const float (&values)[C::kRun]) {
        add_scaled(weights, stage, step, masks, values);
      });
    }
  }

  // kGathered: x came by copy_async, which wgmma sees only after a fence.
  template <bool kGathered>
  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, const Work& work,
                  int depth) {
    int in_use = -1;  // a slot that a product in flight may still read
    const auto release = [&] {
      __syncwarp();
      if (in_use >= 0 && lane_index() == 0) shared.empty[in_use].arrive();
    };
    settle();
#pragma unroll 1
    for (int index = work.first_stage; index < work.end_stage; ++index) {
      const Stage& stage = shared.stages[cursor.slot];
      const StageScales& scales = shared.scales[cursor.slot];
      const int steps = (depth - index * C::kDepth + kBlock - 1) / kBlock;
      shared.full[cursor.slot].wait(cursor.parity);
      if (kHopper && kGathered) fence_async_proxy();
      const auto raw = reader.read(stage, scales, 0);
      const Scaling scaling = Scaling(__shfl_sync(kAllLanes, u32(scales.scaling), 0));
      if (scaling == kDirect) {
        add_stage<false>(stage, scales, raw, steps, release);
      } else if (scaling == kBoosted) {
        add_stage<true>(stage, scales, raw, steps, release);
      } else {
        settle();
        release();
        add_wide_stage(stage, scales);
        settle();
      }
      in_use = cursor.slot;
      cursor.advance();
    }
    settle();
    release();
  }

  // The run of outputs that this lane has for token 8 octet + 2t + odd.
  DEVICE void get(float (&values)[C::kRun], int octet, int odd) const {
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      const float own = sums[i / 2][octet][i % 2 * 2 + odd];
      const float other = sums[C::kTiles - 1 - i / 2][octet][i % 2 * 2 + odd];
      values[i] = reader.swaps_tiles() ? other : own;
    }
  }
};

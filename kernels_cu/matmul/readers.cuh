// Three ways from a stage's codes to the rows of the MMA. A step is a depth of 32. Each reader has
//   Raw first(stage, scales), Raw next(raw, stage, scales, step)    what a step reads
//   Fragments decode(raw)                                           as tiny values
//   u32 scaled(pair, raw, tile, half, eighth)                       as weights
//   void each_scale(raw, visit)    under kWide: visit(masks for x, a scale for each row)
//
// Lane 4g + t holds a run of consecutive outputs, the g-th of its warp. MMA row g + 8 half of a
// tile is output (2 tile + half) ^ flip() of the run: flipping keeps lanes off each other's banks.
#pragma once

#include <common/ptx/mma.cuh>
#include <matmul/tiling.cuh>

// The same value, which the compiler must now keep. It would rather work it out anew in each stage.
DEVICE u32 held(u32 value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

template <class T>
DEVICE T read_at(const void* start, u32 offset) {
  return *reinterpret_cast<const T*>(static_cast<const u8*>(start) + offset);
}

DEVICE float wide_scale(u32 factors, int half) {
  return E8M0Scale::decode(factors >> 16 * half & 0xFF);
}

// The weights of one step: for each tile, two operands of the MMA.
template <int kTiles>
struct Fragments {
  u32 pair[kTiles][2][4];

  // Calls visit(pair, tile, half, eighth) for the pair of row g + 8 half at depth 8 eighth + 2t.
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      visit(pair[i / 8][i / 4 % 2][i % 4], i / 8, i % 2, i / 2 % 4);
    }
  }
};

template <class C, Reading = C::kReading>
struct Reader;

// The four lanes of a row load the same block, and each takes one byte of every word.
template <class C>
struct Reader<C, kBytes> {
  using T = typename C::Value;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  static constexpr int kFlip = C::kTiles == 2 ? 2 : 0;

  struct Raw {
    Words<4> codes[C::kRun];
    u32 factors[C::kTiles];
  };

  int warp;
  u32 first_row = (warp * 8 + lane_index() / 4) * C::kRun + flip();
  u32 first_chunk = held(swizzled<C::kRowBytes>(first_row, 0));
  u32 first_factor = held(first_row * sizeof(u16));

  DEVICE static int flip() { return lane_index() / 4 & kFlip; }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  // Row i of a lane is first_row ^ i, and the swizzle is linear in ^.
  DEVICE Raw next(Raw raw, const Stage& stage, const StageScales& scales, int step) const {
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      raw.codes[i] = read_at<Words<4>>(stage.codes, first_chunk ^ swizzled<C::kRowBytes>(i, step));
    }
#pragma unroll
    for (int tile = 0; tile < C::kTiles; ++tile) {
      const u16* factors = scales.factors + scales.place(0, step);
      raw.factors[tile] = read_at<u32>(factors, first_factor ^ tile * sizeof(u32));
    }
    return raw;
  }

  DEVICE static Fragments<C::kTiles> decode(const Raw& raw) {
    Fragments<C::kTiles> tiny;
    tiny.each([&](u32& pair, int tile, int half, int eighth) {
      const u32* words = raw.codes[2 * tile + half].word + eighth / 2 * 2;
      pair = decode_bytes<T>(words[0], words[1], lane_index() % 4).word[eighth % 2];
    });
    return tiny;
  }

  DEVICE static u32 scaled(u32 pair, const Raw& raw, int tile, int half, int) {
    return multiply_by_half<T>(pair, raw.factors[tile], half);
  }

  template <class Visit>
  DEVICE static void each_scale(const Raw& raw, Visit visit) {
    float scales[C::kRun];
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      scales[i] = wide_scale(raw.factors[i / 2], i % 2);
    }
    visit({~0u, ~0u, ~0u, ~0u}, scales);
  }
};

// Lane t loads block t of a row, and decodes a word of it in each step. The loader has put x in the
// order that this gives.
template <class C>
struct Reader<C, kWords> {
  using T = typename C::Value;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  static constexpr int kFlip = 1;
  static_assert(C::kBlocks == 4);

  struct Raw {
    Words<4> codes[C::kRun];  // this step's word first
    u32 factors[C::kTiles];
  };

  int warp;
  u32 first_row = (warp * 8 + lane_index() / 4) * C::kRun;
  u32 first_chunk = held(swizzled<C::kRowBytes>(first_row + flip(), lane_index() % 4));
  u32 first_factor = held(StageScales::place(first_row, lane_index() % 4) * sizeof(u16));
  u32 halves = held(flip() ? 0x1032 : 0x3210);

  DEVICE static int flip() { return lane_index() / 4 & kFlip; }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    Raw raw;
    const auto factors = read_at<Words<C::kTiles>>(scales.factors, first_factor);
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      raw.codes[i] = read_at<Words<4>>(stage.codes, first_chunk ^ swizzled<C::kRowBytes>(i, 0));
      raw.factors[i / 2] = __byte_perm(factors.word[i / 2], 0, halves);
    }
    return raw;
  }

  DEVICE static Raw next(Raw raw, const Stage&, const StageScales&, int) {
#pragma unroll
    for (Words<4>& codes : raw.codes) {
      codes = {codes.word[1], codes.word[2], codes.word[3]};
    }
    return raw;
  }

  DEVICE static Fragments<C::kTiles> decode(const Raw& raw) {
    Fragments<C::kTiles> tiny;
    tiny.each([&](u32& pair, int tile, int half, int eighth) {
      pair = decode_word<T>(raw.codes[2 * tile + half].word[0]).word[eighth];
    });
    return tiny;
  }

  DEVICE static u32 scaled(u32 pair, const Raw& raw, int tile, int half, int) {
    return multiply_by_half<T>(pair, raw.factors[tile], half);
  }

  template <class Visit>
  DEVICE static void each_scale(const Raw& raw, Visit visit) {
#pragma unroll 1
    for (int block = 0; block < 4; ++block) {
      float scales[C::kRun];
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) {
        scales[i] = wide_scale(__shfl_sync(kAllLanes, raw.factors[i / 2], block, 4), i % 2);
      }
      const u32 mask = lane_index() % 4 == block ? ~0u : 0;
      visit({mask, mask, mask, mask}, scales);
    }
  }
};

// A transposing load gives each lane four columns of rows 2t and 2t + 1 in one word, which is just
// what decode_word pairs up.
template <class C>
struct Reader<C, kColumns> {
  using T = typename C::Value;
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  static constexpr int kFlip = 0;
  static_assert(C::kTiles == 2, "a warp takes one block of W's columns");

  struct Raw {
    Words<4> codes;
    Words<4> factors;
  };

  int warp;
  u32 first_chunk = held(swizzled<C::kRowBytes>(lane_index(), warp));
  u32 first_factor = held(StageScales::place(lane_index() % 4 * 2, warp) * sizeof(u16));

  DEVICE static int flip() { return 0; }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  DEVICE Raw next(Raw, const Stage& stage, const StageScales& scales, int step) const {
    return {load_matrices<true>(stage.codes + first_chunk, step * kBlock * C::kRowBytes),
            read_at<Words<4>>(scales.factors + step * kBlock, first_factor)};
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

  // Each depth has its own scale. Those that are equal go together, from the largest down.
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

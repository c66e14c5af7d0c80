// Readers take a stage's codes from shared memory into the MMA's A operand, one K step at a time.
// There is one for each ReadMode but kSwapped. A "pair" is two 16-bit weights in one register, and
// `k8` says which eight of the step's 32 k it belongs to. A reader has
//   Raw first(stage, scales)                     loads the codes and scales of step 0
//   Raw next(raw, stage, scales, step)           loads those of the next step
//   Fragments decode(raw)                        decodes them, without scaling
//   PairScales scales_of(raw, n_tile, half, k8)  the scales of one pair of those Fragments
//   Position position(step, n_tile, half, k8)    where that pair's first weight lies in the stage
//
// An MMA gives lane 4g + t the rows g and g + 8 of each 16-row tile (`half` is 0 or 1), but the
// epilogue wants consecutive channels in a lane, for wide stores. So rows of W are permuted as they
// are read: MMA row g + 8 half of a tile is number (2 n_tile + half) ^ flip() among the lane's
// C::kLaneChannels channels. flip() is 0 or kFlip, depending on the lane. It varies the order in
// which lanes read their rows, which avoids bank conflicts.
#pragma once

#include <matmul/formats/packing.cuh>
#include <matmul/gemm/config.cuh>

// A row and a column of W, counted from the start of the stage's part of it.
struct Position {
  int row;
  int column;
};

// The weights of one K step: two m16k16 A operands for each MMA tile.
//
//   k within the step     0..7           8..15          16..23         24..31
//   k8                    0              1              2              3
//   row g                 pair[.][0][0]  pair[.][0][2]  pair[.][1][0]  pair[.][1][2]
//   row g + 8             pair[.][0][1]  pair[.][0][3]  pair[.][1][1]  pair[.][1][3]
//
// Of each eight k, lane 4g + t has 2t and 2t + 1.
template <int kMmaTilesN>
struct Fragments {
  u32 pair[kMmaTilesN][2][4];

  // Calls visit(pair, n_tile, half, k8).
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kMmaTilesN; ++i) {
      visit(pair[i / 8][i / 4 % 2][i % 4], i / 8, i % 2, i / 2 % 4);
    }
  }
};

// One word holds the scales of two adjacent rows. Lanes that read those rows in the opposite order
// swap its halves, with a selector from halves_selector.
DEVICE PairScales permuted(u32 selector, PairScales scales) {
  return {permute(scales.factors, 0, selector), permute(scales.zeros, 0, selector)};
}

DEVICE u32 halves_selector(bool swaps) {
  return kept_in_register(swaps ? 0x1032 : 0x3210);
}

// Those for K-quants are in k_quant_stage.cuh.
template <class C, ReadMode = C::kReadMode, class Element = typename C::Weight::Element>
struct Reader;

// x is in its stored order, so each lane must pick exactly its own pairs out of a row.
// formats/packing.cuh says how, for each width of code.
template <class C, class Element>
struct Reader<C, kInOrder, Element> {
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using Codes = typename DecodeOf<C>::Codes;
  using Pack = Packing<Codes::kBits, C::kMmaTilesN>;
  static constexpr int kFlip = Pack::kFlip;
  static constexpr int kStepSpans = C::kSpan < kStepK ? kStepK / C::kSpan : 1;

  struct Raw {
    Words<4> codes[C::kLaneChannels];
    PairScales scales[kStepSpans][C::kMmaTilesN];
  };

  int warp;
  u32 first_row = (warp * 8 + lane_index() / 4) * C::kLaneChannels + flip();
  u32 first_chunk = kept_in_register(swizzled<C::kRowBytes>(first_row, 0) + Pack::lane_offset());
  u32 first_scale = kept_in_register(StageScales::offset_of(first_row & ~1, 0));
  u32 selector = kFlip == 1 && C::Weight::Scale::kHasGroups ? halves_selector(flip()) : 0;

  DEVICE static int flip() { return Pack::flip(); }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  // The lane's i-th row is first_row ^ i, and the swizzle distributes over ^, so an address takes
  // one XOR with a constant.
  DEVICE Words<4> read_row(const Stage& stage, int i, int step) const {
    const auto chunk = [&](int index) { return first_chunk ^ swizzled<C::kRowBytes>(i, index); };
    return Pack::read_step(stage.codes, chunk, step);
  }

  DEVICE Raw next(Raw raw, const Stage& stage, const StageScales& scales, int step) const {
#pragma unroll
    for (int i = 0; i < C::kLaneChannels; ++i) {
      raw.codes[i] = read_row(stage, i, step);
    }
    read_scales(raw, scales, step);
    return raw;
  }

  DEVICE void read_scales(Raw& raw, const StageScales& scales, int step) const {
    if (step * kStepK % C::kSpan != 0) return;
#pragma unroll
    for (int i = 0; i < kStepSpans * C::kMmaTilesN; ++i) {
      const int span = i / C::kMmaTilesN, n_tile = i % C::kMmaTilesN;
      PairScales& target = raw.scales[span][n_tile];
      const u32 of_span = scales.offset_of(0, step * kStepK / C::kSpan + span);
      scales.template read<1>(&target, of_span + (first_scale ^ n_tile * sizeof(u32)));
      if constexpr (kFlip == 1) target = permuted(selector, target);
    }
  }

  DEVICE static Fragments<C::kMmaTilesN> decode(const Raw& raw) {
    Fragments<C::kMmaTilesN> decoded;
    decoded.each([&](u32& pair, int n_tile, int half, int k8) {
      pair = Pack::template decode_pair<Codes>(raw.codes[2 * n_tile + half].word, k8);
    });
    return decoded;
  }

  DEVICE static PairScales scales_of(const Raw& raw, int n_tile, int half, int k8) {
    return raw.scales[k8 * kStepSpans / 4][n_tile].of_half(half);
  }

  DEVICE Position position(int step, int n_tile, int half, int k8) const {
    return {int(first_row ^ (2 * n_tile + half)), step * kStepK + k8 * 8};
  }
};

// For 4-bit codes. Lane 4g + t loads chunk t of each of its rows, once for the K block, and decodes
// one whole word of it in each step, which takes the fewest instructions. That visits K in a
// permuted order, and the producer has permuted x to match (Producer::reorder_x).
template <class C, class Element>
struct Reader<C, kReorderedX, Element> {
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  using Codes = typename DecodeOf<C>::Codes;
  static constexpr int kFlip = 1;
  static_assert(C::kSteps == 4 && C::kRowChunks == 4, "a chunk for each of a row's four lanes");

  struct Raw {
    Words<4> codes[C::kLaneChannels];  // shifted after each step, so that word 0 is the current one
    PairScales scales[C::kMmaTilesN];
  };

  int warp;
  u32 first_row = (warp * 8 + lane_index() / 4) * C::kLaneChannels;
  u32 first_chunk = kept_in_register(swizzled<C::kRowBytes>(first_row + flip(), lane_index() % 4));
  u32 first_scale = kept_in_register(StageScales::offset_of(first_row, first_column() / C::kSpan));
  u32 selector = C::Weight::Scale::kHasGroups ? halves_selector(flip()) : 0;

  DEVICE static int flip() { return lane_index() / 4 & kFlip; }
  DEVICE static int first_column() { return lane_index() % 4 * C::Weight::kChunkValues; }

  DEVICE void read_scales(Raw& raw, const StageScales& scales, int span) const {
    scales.template read<C::kMmaTilesN>(raw.scales, first_scale + scales.offset_of(0, span));
#pragma unroll
    for (PairScales& target : raw.scales) {
      target = permuted(selector, target);
    }
  }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    Raw raw;
    read_scales(raw, scales, 0);
#pragma unroll
    for (int i = 0; i < C::kLaneChannels; ++i) {
      raw.codes[i] = read_at<Words<4>>(stage.codes, first_chunk ^ swizzled<C::kRowBytes>(i, 0));
    }
    return raw;
  }

  DEVICE Raw next(Raw raw, const Stage&, const StageScales& scales, int step) const {
#pragma unroll
    for (Words<4>& codes : raw.codes) {
      codes = {codes.word[1], codes.word[2], codes.word[3]};
    }
    if (step * kVector == C::kSpan) read_scales(raw, scales, 1);
    return raw;
  }

  DEVICE static Fragments<C::kMmaTilesN> decode(const Raw& raw) {
    Fragments<C::kMmaTilesN> decoded;
    decoded.each([&](u32& pair, int n_tile, int half, int k8) {
      pair = Codes::decode8({raw.codes[2 * n_tile + half].word[0]}).word[k8];
    });
    return decoded;
  }

  DEVICE static PairScales scales_of(const Raw& raw, int n_tile, int half, int) {
    return raw.scales[n_tile].of_half(half);
  }

  DEVICE Position position(int step, int n_tile, int half, int) const {
    return {int(first_row + ((2 * n_tile + half) ^ flip())), first_column() + step * kVector};
  }
};

// For x W, where the channels lie along the rows of W. A warp takes one chunk of each row. A
// transposing ldmatrix gives lane 4g + t a word with the g-th 16 bits of that chunk from rows 2t
// and 2t + 1, and the decoder makes a pair for each column in it.
template <class C, class Element>
struct Reader<C, kTransposedW, Element> {
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  static constexpr int kFlip = 0;
  static_assert(C::kMmaTilesN * kMmaRows == C::Weight::kChunkValues);

  struct Raw {
    Words<4> codes;
    PairScales scales[4];
  };

  int warp;
  u32 first_column = (warp * 8 + lane_index() / 4) * C::kLaneChannels;
  u32 first_chunk = kept_in_register(swizzled<C::kRowBytes>(lane_index(), warp));
  u32 first_scale =
      kept_in_register(StageScales::offset_of(lane_index() % 4 * 2, first_column / C::kSpan));

  DEVICE static int flip() { return 0; }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  DEVICE Raw next(Raw raw, const Stage& stage, const StageScales& scales, int step) const {
    raw.codes = load_matrices<true>(stage.codes + first_chunk, step * kStepK * C::kRowBytes);
    scales.template read<4>(raw.scales, first_scale + step * kStepK * sizeof(u16));
    return raw;
  }

  DEVICE static Fragments<C::kMmaTilesN> decode(const Raw& raw) {
    Fragments<C::kMmaTilesN> decoded;
    decoded.each([&](u32& pair, int n_tile, int half, int k8) {
      pair = DecodeOf<C>::Codes::decode_columns(raw.codes.word[k8]).word[2 * n_tile + half];
    });
    return decoded;
  }

  DEVICE static PairScales scales_of(const Raw& raw, int, int, int k8) { return raw.scales[k8]; }

  DEVICE Position position(int step, int, int, int k8) const {
    return {step * kStepK + k8 * 8 + lane_index() % 4 * 2, int(first_column)};
  }
};

// For x W with 16-bit weights. A transposing ldmatrix would give a lane channels that are 8 apart,
// so it loads its two channels as one word from rows 2t and 2t + 1, and transposes those itself.
template <class C>
struct Reader<C, kTransposedW, Plain> {
  using Stage = typename C::Stage;
  using StageScales = typename C::StageScales;
  static constexpr int kFlip = 0;
  static_assert(C::kMmaTilesN == 1 && C::kRowBytes == kSlabBytes);

  struct Raw {
    u32 channels[4][2];  // by k8 and row
  };

  int warp;
  u32 first_word =
      kept_in_register(swizzled<kSlabBytes>(lane_index() % 4 * 2, 2 * warp + lane_index() / 16) +
                       lane_index() / 4 % 4 * sizeof(u32));

  DEVICE static int flip() { return 0; }

  DEVICE Raw first(const Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  DEVICE Raw next(Raw raw, const Stage& stage, const StageScales&, int step) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u8* eight_rows = stage.codes + (step * kStepK + i / 2 * 8) * kSlabBytes;
      raw.channels[i / 2][i % 2] =
          read_at<u32>(eight_rows, first_word ^ swizzled<kSlabBytes>(i % 2, 0));
    }
    return raw;
  }

  DEVICE static Fragments<1> decode(const Raw& raw) {
    Fragments<1> decoded{};
    decoded.each([&](u32& pair, int, int half, int k8) {
      pair = __byte_perm(raw.channels[k8][0], raw.channels[k8][1], half ? kHighHalves : kLowHalves);
    });
    return decoded;
  }

  DEVICE static PairScales scales_of(const Raw&, int, int, int) { return {}; }
};

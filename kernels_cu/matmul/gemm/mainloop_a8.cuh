// The consumers' main loop for an 8-bit x (W4A8 and W8A8), on the 8-bit tensor cores.
//
// A K block is 128 long, and each token and each row of W has at most one scale to apply to it
// (formats/to_e4m3.cuh reduces mxfp4's four to one). FP8 tensor cores truncate as they accumulate,
// so a long sum would come out low. Each K block is therefore summed into "partials", which are
// then "promoted": scaled, and added to the accumulators in ordinary float32. To leave registers
// for both, a tile with many tokens is covered in several passes along M. int8 sums are exact, so
// they stay in int32 until the tile ends.
//
// In W4A8 the same warp converts weights and promotes, one after the other. On an H100 that takes
// about 1500 cycles for a K block of the widest tile, against 1024 on the tensor cores, and is what
// limits large GEMMs.
#pragma once

#include <matmul/formats/to_e4m3.cuh>
#include <matmul/gemm/k_loop.cuh>
#include <matmul/gemm/ping_pong.cuh>
#include <matmul/gemm/readers.cuh>
#include <matmul/mma/mma_8bit.cuh>

// Lane 4g + t holds channels 2g and 2g + 1 of its warp's 16. Lanes whose flip() is 1 read the two
// in the opposite order, which avoids bank conflicts (readers.cuh).
template <class C>
struct ReaderA8 {
  using W = typename C::Weight;
  static constexpr bool kConverts = kConvertsToE4M3<typename W::Element>;
  static constexpr int kFlip = 1;
  static_assert(C::kMmaTilesN == 1 && C::kBlockK == kInputGroupSize && !C::kTransposed);

  int warp;
  u32 first_row = kept_in_register(row_of(lane_index() / 4, 0));
  u32 first_chunk = kept_in_register(
      !kConverts ? swizzled<C::kRowBytes>(row_of(lane_index() % 8, lane_index() / 8 % 2),
                                          lane_index() / 16)
                 : swizzled<C::kRowBytes>(first_row, 0) + lane_index() % 4 * sizeof(u16));

  DEVICE static int flip() { return lane_index() / 16; }
  DEVICE u32 row_of(int g, int half) const { return warp * kMmaRows + 2 * g + (half ^ g / 4); }

  // The A operand of one K step. 8-bit codes need no conversion.
  DEVICE void read(u32 (&operand)[4], const typename C::Stage& stage, const RowScale (&rows)[2],
                   int step) const {
    if constexpr (!kConverts) {
      const Words<4> words =
          load_matrices<false>(stage.codes + (first_chunk ^ 2 * step * kChunkBytes), 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        operand[i] = words.word[i];
      }
    } else {
      using Codes = ToE4M3<typename W::Element>;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 chunk = first_chunk ^ swizzled<C::kRowBytes>(i % 2, step);
        const auto table =
            read_at<typename Codes::Table>(e4m3_tables<typename W::Element>(),
                                           Codes::table_offset(rows[i % 2].table_offsets, step));
        operand[i] = Codes::convert4(read_at<u16>(stage.codes + i / 2 * 8, chunk), table);
      }
    }
  }
};

// Scaled results are floats. For int8 they are kept, as bits, in the int32 accumulators' registers.
DEVICE void store_as_float(float& acc, float value) {
  acc = value;
}
DEVICE void store_as_float(int& acc, float value) {
  acc = bits_of(value);
}
DEVICE float read_as_float(float acc) {
  return acc;
}
DEVICE float read_as_float(int acc) {
  return float_of(acc);
}

// Accumulates one tile of y. kShrinksM and kActiveM are as in mainloop.cuh.
template <class C, bool kShrinksM>
struct MainloopA8 {
  using MmaOp = typename C::MmaOp;
  using Input = typename C::Input;
  using Accum = typename MmaOp::Accum;
  using StageScales = typename C::StageScales;
  using ReaderType = ReaderA8<C>;
  using Operands = u32[C::kSteps][4];
  static constexpr bool kPromotes = C::kPromotes;
  static constexpr int kMmaTilesM = C::kBlockM / kMmaColumns;
  // The most tokens in one pass: for int8, and for FP8, whose partial sums are promoted.
  static constexpr int kMaxPassM = 128;
  static constexpr int kMaxPromotedPassM = 64;

  ReaderType reader;
  int valid_m;
  Accum accum[kMmaTilesM][4] = {};

  // Adds one K block's partials for eight tokens to the accumulators.
  DEVICE void promote(int m_tile, const Accum (&partials)[4], TokenScales of_tokens,
                      const RowScale (&rows)[2]) {
    constexpr bool kAppliesRowScales = StageScales::kHasRowScales && !StageScales::kFoldsRowScales;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& acc = accum[m_tile][i];
      if constexpr (Input::kHasGroups && kAppliesRowScales) {
        acc = exact_fma(partials[i], exact_mul(of_tokens.values[i % 2], rows[i / 2].scale), acc);
      } else if constexpr (Input::kHasGroups) {
        acc = exact_fma(partials[i], of_tokens.values[i % 2], acc);
      } else if constexpr (kAppliesRowScales) {
        acc = exact_fma(partials[i], rows[i / 2].scale, acc);
      } else {
        acc = exact_add(partials[i], acc);
      }
    }
  }

  DEVICE static TokenScales group_scales(const KLoop<C>& loop, int m_tile) {
    return Input::kHasGroups ? loop.scales().of_tokens(m_tile) : TokenScales{};
  }

  DEVICE void read_rows(RowScale (&rows)[2], const KLoop<C>& loop) const {
    if constexpr (StageScales::kHasRowScales) {
      rows[0] = loop.scales().rows[reader.first_row];
      rows[1] = loop.scales().rows[reader.first_row ^ 1];
    }
  }

  DEVICE void read_weights(Operands& weights, const KLoop<C>& loop,
                           const RowScale (&rows)[2]) const {
#pragma unroll
    for (int step = 0; step < C::kSteps; ++step) {
      reader.read(weights[step], loop.stage(), rows, step);
#pragma unroll
      for (u32& word : weights[step]) {
        pin(word);
      }
    }
  }

  // Cuts kActiveM tokens into equal passes of at most kMaxM.
  template <int kActiveM, int kMaxM>
  struct Passes {
    static constexpr int kCount = (kActiveM + kMaxM - 1) / kMaxM;
    static constexpr int kMmaTilesM = kActiveM / kMmaColumns / kCount;
    using Partials = Accum[kMmaTilesM][4];
  };

  template <class P>
  DEVICE void start_pass(typename P::Partials& partials, const Operands& weights,
                         const KLoop<C>& loop, int pass) const {
    const PingPong<C> ping_pong{reader.warp};
    constexpr int kPassChunks = P::kMmaTilesM * kMmaColumns * kSlabBytes / kChunkBytes;
    const u64 x = matrix_descriptor(loop.stage().x) + pass * kPassChunks;
    if (pass == 0) ping_pong.wait();
    wgmma_fence();
    MmaOp::template start<!kPromotes>(partials, weights[0], x);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      MmaOp::template start<true>(partials, weights[step], x + 2 * step);
    }
    if (pass == P::kCount - 1) ping_pong.pass_on();
    wgmma_commit();
  }

  template <int kCount>
  DEVICE static void pin_all(Accum (&values)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  // With kFoldsRowScales (stage_scales.cuh), most rows have their scales inside their E4M3 values,
  // and `promote` applies none. This scales the partial sums where that was not possible.
  template <int kCount>
  DEVICE void apply_row_scales(Accum (&partials)[kCount][4], const KLoop<C>& loop) const {
    RowScale rows[2];  // read again, so that they take no registers during the MMAs
    read_rows(rows, loop);
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      partials[i / 4][i % 4] = exact_mul(partials[i / 4][i % 4], rows[i / 2 % 2].scale);
    }
    pin_all(partials);
  }

  // Waits for a pass's wgmmas, and promotes it. Folded row scales free enough registers to load the
  // first tokens' scales before the wait, which hides some of their latency.
  template <class P>
  DEVICE void promote_pass(typename P::Partials& partials, const KLoop<C>& loop, int pass,
                           const RowScale (&rows)[2], bool has_unfolded_rows) {
    constexpr int kMaxEarly = 4, kEarlyTiles = StageScales::kFoldsRowScales ? kMaxEarly : 0;
    const int first = pass * P::kMmaTilesM;
    TokenScales early[kMaxEarly];
#pragma unroll
    for (int i = 0; i < kEarlyTiles && i < P::kMmaTilesM; ++i) {
      early[i] = group_scales(loop, first + i);
    }
    if (pass + 1 < P::kCount) {
      wgmma_wait<1>();
    } else {
      wgmma_wait<0>();
    }
    pin_all(partials);
    if (has_unfolded_rows) apply_row_scales(partials, loop);
#pragma unroll
    for (int i = 0; i < P::kMmaTilesM; ++i) {
      promote(first + i, partials[i], i < kEarlyTiles ? early[i] : group_scales(loop, first + i),
              rows);
    }
    pin_all(reinterpret_cast<typename P::Partials&>(accum[first]));
  }

  // Each pass is promoted while the next is multiplied.
  template <int kActiveM>
  DEVICE void add_promoted(const Operands& weights, const KLoop<C>& loop,
                           const RowScale (&rows)[2]) {
    using P = Passes<kActiveM, kMaxPromotedPassM>;
    const bool has_unfolded_rows =
        StageScales::kFoldsRowScales &&
        !__all_sync(kAllLanes, (rows[0].scale == 1.0f) & (rows[1].scale == 1.0f));
    typename P::Partials partials[2];
    start_pass<P>(partials[0], weights, loop, 0);
#pragma unroll
    for (int pass = 0; pass < P::kCount; ++pass) {
      if (pass + 1 < P::kCount) start_pass<P>(partials[(pass + 1) % 2], weights, loop, pass + 1);
      promote_pass<P>(partials[pass % 2], loop, pass, rows, has_unfolded_rows);
    }
  }

  template <int kActiveM>
  DEVICE void add_integers(const Operands& weights, const KLoop<C>& loop) {
    using P = Passes<kActiveM, kMaxPassM>;
#pragma unroll
    for (int pass = 0; pass < P::kCount; ++pass) {
      start_pass<P>(reinterpret_cast<typename P::Partials&>(accum[pass * P::kMmaTilesM]), weights,
                    loop, pass);
    }
    wgmma_wait<0>();
    pin_all(accum);
  }

  template <int kActiveM>
  DEVICE void add_by_mma_sync(const Operands& weights, const KLoop<C>& loop,
                              const RowScale (&rows)[2]) {
#pragma unroll
    for (int m_tile = 0; m_tile < kActiveM / kMmaColumns; ++m_tile) {
      Accum partials[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words<4> x = load_tokens(loop.stage().x[0], half, m_tile);
        MmaOp::add(kPromotes ? partials : accum[m_tile], weights[2 * half], {x.word[0], x.word[1]});
        MmaOp::add(kPromotes ? partials : accum[m_tile], weights[2 * half + 1],
                   {x.word[2], x.word[3]});
      }
      if constexpr (StageScales::kFoldsRowScales)
        apply_row_scales(reinterpret_cast<Accum(&)[1][4]>(partials), loop);
      if constexpr (kPromotes) promote(m_tile, partials, group_scales(loop, m_tile), rows);
    }
  }

  // Leaves the last stage unreleased, because `run` still reads its per-token scales.
  template <int kActiveM>
  DEVICE void add_k_blocks(KLoop<C>& loop) {
    if constexpr (kShrinksM && kActiveM > 32) {
      constexpr int kShrunkM = kActiveM > kMaxPassM ? kActiveM / 2 : 32;
      if (valid_m <= kShrunkM) return add_k_blocks<kShrunkM>(loop);
    }
#pragma unroll 1
    for (; loop.k_block < loop.end; loop.advance()) {
      loop.release();
      loop.wait_full();
      RowScale rows[2];
      read_rows(rows, loop);
      Operands weights;
      read_weights(weights, loop, rows);
      if constexpr (!kHopper) {
        add_by_mma_sync<kActiveM>(weights, loop, rows);
      } else if constexpr (kPromotes) {
        add_promoted<kActiveM>(weights, loop, rows);
      } else {
        add_integers<kActiveM>(weights, loop);
      }
    }
  }

  DEVICE void apply_token_scales(const StageScales& scales) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
      const TokenScales of_tokens = scales.of_tokens(m_tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = exact_mul(float(accum[m_tile][i]), of_tokens.values[i % 2]);
        store_as_float(accum[m_tile][i], scaled);
      }
    }
  }

  DEVICE void run(KLoop<C>& loop) {
    static_assert(kPromotes || (Input::kScalesInEpilogue && !StageScales::kHasRowScales));
    add_k_blocks<C::kBlockM>(loop);
    if (Input::kScalesInEpilogue && loop.previous_stage >= 0)
      apply_token_scales(loop.shared.scales[loop.previous_stage]);
    loop.release();
  }

  // For lane 4g + t: its two channels of token 8 m_tile + 2t + odd.
  DEVICE void get(float (&values)[2], int m_tile, int odd) const {
    const auto of_row = [&](int half) { return read_as_float(accum[m_tile][2 * half + odd]); };
    values[0] = reader.flip() ? of_row(1) : of_row(0);
    values[1] = reader.flip() ? of_row(0) : of_row(1);
  }
};

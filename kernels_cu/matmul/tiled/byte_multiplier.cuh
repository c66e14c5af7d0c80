// The multiplying side of tiled.cu for 8-bit inputs, on the 8-bit tensor cores.
//
// A stage is 128 deep, which is the group of every scale that does not go on the finished sums. The
// FP8 tensor cores truncate as they add, so each stage's products are summed apart, and then
// promoted: scaled, and added in ordinary float32. To leave registers for both sets of sums, a wide
// tile's tokens take several passes.
// int8 sums are exact, and stay integers until the tile ends.
#pragma once

#include <matmul/formats/to_e4m3.cuh>
#include <matmul/mma/bytes.cuh>
#include <matmul/tiled/readers.cuh>
#include <matmul/tiled/turns.cuh>
#include <matmul/tiled/walk.cuh>

// Lane 4g + t holds outputs 2g and 2g + 1 of its warp, flipped as in readers.cuh.
template <class C>
struct ByteReader {
  using W = typename C::Weight;
  static constexpr int kFlip = 1;
  static_assert(C::kTiles == 1 && C::kDepth == kInputGroup && !C::kTransposed);

  int warp;
  u32 first_row = kept_in_register(row_of(lane_index() / 4, 0));
  u32 first_chunk = kept_in_register(
      W::kBits == 8 ? swizzled<C::kRowBytes>(row_of(lane_index() % 8, lane_index() / 8 % 2),
                                             lane_index() / 16)
                    : swizzled<C::kRowBytes>(first_row, 0) + lane_index() % 4 * sizeof(u16));

  DEVICE static int flip() { return lane_index() / 16; }
  DEVICE u32 row_of(int g, int half) const { return warp * kTileRows + 2 * g + (half ^ g / 4); }

  // One step's operand. 8-bit codes are that already.
  DEVICE void read(u32 (&operand)[4], const typename C::Stage& stage, const RowScale (&rows)[2],
                   int step) const {
    if constexpr (W::kBits == 8) {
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
        const auto table = read_at<typename Codes::Table>(
            e4m3_tables<typename W::Element>(), Codes::table_offset(rows[i % 2].tables, step));
        operand[i] = Codes::four(read_at<u16>(stage.codes + i / 2 * 8, chunk), table);
      }
    }
  }
};

// Finished sums are floats, which stay in the registers of integer sums as their bits.
DEVICE void put_float(float& sum, float value) {
  sum = value;
}
DEVICE void put_float(int& sum, float value) {
  sum = bits_of(value);
}
DEVICE float float_in(float sum) {
  return sum;
}
DEVICE float float_in(int sum) {
  return float_of(sum);
}

// Sums one tile of y. With kNarrows, tiles that are far from full take a narrower product.
template <class C, bool kNarrows>
struct ByteMultiplier {
  using M = typename C::Instruction;
  using Input = typename C::Input;
  using Sum = typename M::Sum;
  using StageScales = typename C::StageScales;
  using Reading = ByteReader<C>;
  using Operands = u32[C::kSteps][4];
  static constexpr bool kPromotes = kSame<Sum, float>;
  static constexpr int kOctets = C::kTokens / kOctet;
  static constexpr int kWidestPass = 128;
  static constexpr int kWidestPromoted = 64;

  Reading reader;
  int tokens;
  Sum sums[kOctets][4] = {};

  // Adds the products of eight tokens over a stage.
  DEVICE void promote(int octet, const Sum (&products)[4], const StageScales& scales,
                      const RowScale (&rows)[2]) {
    float of_tokens[2];
    if constexpr (Input::kHasGroups) scales.read_tokens(of_tokens, octet);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& sum = sums[octet][i];
      if constexpr (Input::kHasGroups && StageScales::kHasRows) {
        sum = exact_fma(products[i], exact_mul(of_tokens[i % 2], rows[i / 2].scale), sum);
      } else if constexpr (Input::kHasGroups) {
        sum = exact_fma(products[i], of_tokens[i % 2], sum);
      } else if constexpr (StageScales::kHasRows) {
        sum = exact_fma(products[i], rows[i / 2].scale, sum);
      } else {
        sum = exact_add(products[i], sum);
      }
    }
  }

  DEVICE void read_weights(Operands& weights, const Walk<C>& walk,
                           const RowScale (&rows)[2]) const {
#pragma unroll
    for (int step = 0; step < C::kSteps; ++step) {
      reader.read(weights[step], walk.stage(), rows, step);
#pragma unroll
      for (u32& word : weights[step]) {
        pin(word);
      }
    }
  }

  template <int kPasses, int kPassOctets>
  DEVICE void start_pass(Sum (&products)[kPassOctets][4], const Operands& weights,
                         const Walk<C>& walk, int pass) const {
    const Turns<C> turns{reader.warp};
    constexpr int kPassChunks = kPassOctets * kOctet * kSlabBytes / kChunkBytes;
    const u64 x = describe_matrix(walk.stage().x) + pass * kPassChunks;
    if (pass == 0) turns.await();
    wgmma_fence();
    M::template start<!kPromotes>(products, weights[0], x);
#pragma unroll
    for (int step = 1; step < C::kSteps; ++step) {
      M::template start<true>(products, weights[step], x + 2 * step);
    }
    if (pass == kPasses - 1) turns.hand_over();
    wgmma_commit();
  }

  template <int kCount>
  DEVICE static void pin_all(Sum (&values)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      pin(values[i / 4][i % 4]);
    }
  }

  // Each pass is promoted while the next is multiplied.
  template <int kWidth>
  DEVICE void add_promoted(const Operands& weights, const Walk<C>& walk,
                           const RowScale (&rows)[2]) {
    constexpr int kPasses = (kWidth + kWidestPromoted - 1) / kWidestPromoted;
    constexpr int kPassOctets = kWidth / kOctet / kPasses;
    using Products = Sum[kPassOctets][4];
    Products products[2];
    start_pass<kPasses>(products[0], weights, walk, 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass + 1 < kPasses) {
        start_pass<kPasses>(products[(pass + 1) % 2], weights, walk, pass + 1);
        wgmma_wait<1>();
      } else {
        wgmma_wait<0>();
      }
      pin_all(products[pass % 2]);
#pragma unroll
      for (int octet = 0; octet < kPassOctets; ++octet) {
        promote(pass * kPassOctets + octet, products[pass % 2][octet], walk.scales(), rows);
      }
      pin_all(reinterpret_cast<Products&>(sums[pass * kPassOctets]));
    }
  }

  template <int kWidth>
  DEVICE void add_integers(const Operands& weights, const Walk<C>& walk) {
    constexpr int kPasses = (kWidth + kWidestPass - 1) / kWidestPass;
    constexpr int kPassOctets = kWidth / kOctet / kPasses;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      start_pass<kPasses>(reinterpret_cast<Sum(&)[kPassOctets][4]>(sums[pass * kPassOctets]),
                          weights, walk, pass);
    }
    wgmma_wait<0>();
    pin_all(sums);
  }

  template <int kWidth>
  DEVICE void add_by_warp(const Operands& weights, const Walk<C>& walk, const RowScale (&rows)[2]) {
#pragma unroll
    for (int octet = 0; octet < kWidth / kOctet; ++octet) {
      Sum products[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Words<4> x = load_tokens(walk.stage().x[0], half, octet);
        M::add(kPromotes ? products : sums[octet], weights[2 * half], {x.word[0], x.word[1]});
        M::add(kPromotes ? products : sums[octet], weights[2 * half + 1], {x.word[2], x.word[3]});
      }
      if constexpr (kPromotes) promote(octet, products, walk.scales(), rows);
    }
  }

  // The last stage is not released.
  template <int kWidth>
  DEVICE void add_stages(Walk<C>& walk) {
    if constexpr (kNarrows && kWidth > 32) {
      constexpr int kNarrow = kWidth > kWidestPass ? kWidth / 2 : 32;
      if (tokens <= kNarrow) return add_stages<kNarrow>(walk);
    }
#pragma unroll 1
    for (; walk.index < walk.end; walk.advance()) {
      walk.release();
      walk.await_stage();
      RowScale rows[2];
      if constexpr (StageScales::kHasRows) {
        rows[0] = walk.scales().rows[reader.first_row];
        rows[1] = walk.scales().rows[reader.first_row ^ 1];
      }
      Operands weights;
      read_weights(weights, walk, rows);
      if constexpr (!kHopper) {
        add_by_warp<kWidth>(weights, walk, rows);
      } else if constexpr (kPromotes) {
        add_promoted<kWidth>(weights, walk, rows);
      } else {
        add_integers<kWidth>(weights, walk);
      }
    }
  }

  DEVICE void apply_token_scales(const StageScales& scales) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      float of_tokens[2];
      scales.read_tokens(of_tokens, octet);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = exact_mul(float(sums[octet][i]), of_tokens[i % 2]);
        put_float(sums[octet][i], scaled);
      }
    }
  }

  DEVICE void run(typename C::Shared& shared, typename C::Cursor& cursor, const typename C::Weight&,
                  const Work& work, int depth) {
    static_assert(kPromotes || (Input::kScalesSums && !StageScales::kHasRows));
    Walk<C> walk{shared, cursor, work.first_stage, work.end_stage, depth};
    add_stages<C::kTokens>(walk);
    if (Input::kScalesSums && walk.in_use >= 0) apply_token_scales(shared.scales[walk.in_use]);
    walk.release();
  }

  // The two outputs that this lane has for token 8 octet + 2t + odd.
  DEVICE void get(float (&values)[2], int octet, int odd) const {
    const auto of_row = [&](int half) { return float_in(sums[octet][2 * half + odd]); };
    values[0] = reader.flip() ? of_row(1) : of_row(0);
    values[1] = reader.flip() ? of_row(0) : of_row(1);
  }
};

// How K-quants (formats/k_quants.cuh) pass through a stage of gemm.cu. Their nibbles are copied as
// any 4-bit codes are. This file has the producer's part for the high bits and the headers, and the
// consumers' Readers (readers.cuh) and TF32 fallback (tf32_stage.cuh).
//
// Needs:    a stage's part of a row lies within one block, unless blocks are single runs.
#pragma once

#include <matmul/gemm/producer_scales.cuh>
#include <matmul/gemm/readers.cuh>
#include <matmul/gemm/tf32_stage.cuh>

// Starts copying a stage's high bits. They come by cp.async on sm_90 too, since a row may have only
// 8 bytes of them, and TMA needs 16.
template <class C>
DEVICE void copy_high_bits(typename C::StageScales& target, const typename C::Weight& weight,
                           TileOrigin at) {
  using Element = typename C::Weight::Element;
  using StageScales = typename C::StageScales;
  constexpr int kPieceBytes = StageScales::kPieceBytes, kPieces = StageScales::kPieces;
  const u32 piece = lane_index() % kPieces, run = u32(at.column) / kRunValues;
  const u8* first = reinterpret_cast<const u8*>(weight.row_codes(at.expert, 0)) +
                    u64(run / Element::kBlockRuns) * Element::kBlockBytes + Element::kLowBytes +
                    run % Element::kBlockRuns * Element::kHighWords * sizeof(u32) +
                    piece * kPieceBytes;
  const u32 pitch = weight.stored_chunk(weight.chunks) * kChunkBytes;
#pragma unroll 4
  for (int row = lane_index() / kPieces; row < C::kWeightRows; row += kWarp / kPieces) {
    // In x W^T a row past N is never stored, and in x W it is multiplied by zeros.
    const u32 stored = weight.stored_row(min(at.row + row, weight.rows - 1));
    copy_async_bytes<kPieceBytes>(target.high + target.high_offset(row, piece * kPieceBytes),
                                  rows_below(first, stored, pitch));
  }
}

// Tells the consumers whether the stage needs the TF32 fallback. `outers` is the OR of the first
// words of this lane's headers.
template <class C>
DEVICE void write_path(typename C::StageScales& target, u32 outers) {
  if constexpr (!FactorOf<C>::kAlwaysHasFactor) {
    const bool has_factors = __all_sync(kAllLanes, FactorOf<C>::has_factor(outers));
    if (lane_index() == 0) target.path = has_factors ? kOneMultiply : kTf32Fallback;
  }
}

// Under batch invariance the fallback adds only the blocks that have no factors, and the stage's
// factors serve for the rest (mainloop.cuh). So there those blocks get a d and dmin of 0.
template <class C>
DEVICE u32 staged_outer(u32 outer) {
  return C::kInvariant && !FactorOf<C>::has_factor(outer) ? 0 : outer;
}

// Turns a stage's headers into factors and addends. A lane takes two adjacent rows in each pass.
template <class C>
DEVICE void load_headers(typename C::StageScales& target, const typename C::Weight& weight,
                         TileOrigin at) {
  using Element = typename C::Weight::Element;
  constexpr int kInnerWords = C::kRowChunks / 2;
  constexpr int kPasses = C::kWeightRows / (2 * kWarp);
  // Passes whose loads are in flight together: as many as the producer has registers for.
  constexpr int kBatch = kPasses % 2 == 0 && kInnerWords <= 2 ? 2 : 1;
  const u32* first = weight.scales.values + weight.scale_index(at.expert, 0, at.column);
  const u32 first_inner = 1 + u32(at.column) % Element::kBlockValues / (2 * kRunValues);
  u32 outers = 0;
#pragma unroll 1
  for (int own = 2 * lane_index(); own < C::kWeightRows; own += kBatch * 2 * kWarp) {
    u32 outer[kBatch][2], inner[kBatch][2][kInnerWords];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int row = min(at.row + own + i / 2 * 2 * kWarp + i % 2, weight.rows - 1);
      const u32* header = rows_below(first, weight.stored_row(row), weight.scales.layout.per_row);
      outer[i / 2][i % 2] = header[0];
#pragma unroll
      for (int word = 0; word < kInnerWords; ++word) {
        inner[i / 2][i % 2][word] = header[first_inner + word];
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch * C::kRowChunks; ++i) {
      const int pass = i / C::kRowChunks, run = i % C::kRowChunks, row = own + pass * 2 * kWarp;
      const auto of_row = [&](int odd) {
        const u32 bytes = inner[pass][odd][run / 2] >> run % 2 * 16;
        return DecodeOf<C>::Codes::factors_of({staged_outer<C>(outer[pass][odd]), bytes});
      };
      if (run == 0) outers |= outer[pass][0] | outer[pass][1];
      const u32 even = of_row(0), odd = of_row(1);
      const u32 firsts = __byte_perm(even, odd, kLowHalves);
      const u32 seconds = __byte_perm(even, odd, kHighHalves);
      if constexpr (Element::kHasMinimum) {
        target.write(target.offset_of(row, run), {firsts, seconds});
      } else {
        target.write(target.offset_of(row, 2 * run), {firsts});
        target.write(target.offset_of(row, 2 * run + 1), {seconds});
      }
    }
  }
  write_path<C>(target, outers);
}

// The same for q5_0, whose headers also hold the high bits. Consecutive lanes go along a row's
// runs, so that a load touches few cache lines.
template <class C>
DEVICE void load_run_headers(typename C::StageScales& target, const typename C::Weight& weight,
                             TileOrigin at) {
  constexpr int kPassRows = 2 * kWarp / C::kRowChunks, kBatch = 2;
  const int run = lane_index() % C::kRowChunks;
  const int column = min(at.column + run * kRunValues, weight.columns() - 1);
  const u32* first = weight.scales.values + weight.scale_index(at.expert, 0, column);
  u32 outers = 0;
#pragma unroll 1
  for (int own = lane_index() / C::kRowChunks * 2; own < C::kWeightRows;
       own += kBatch * kPassRows) {
    Words<2> headers[2 * kBatch];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int row = min(at.row + own + i / 2 * kPassRows + i % 2, weight.rows - 1);
      const u32* header = rows_below(first, weight.stored_row(row), weight.scales.layout.per_row);
      headers[i] = *reinterpret_cast<const Words<2>*>(header);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int row = own + i / 2 * kPassRows + i % 2;
      *reinterpret_cast<u32*>(target.high + target.high_offset(row, 4 * run)) = headers[i].word[1];
      if (i % 2) continue;
      outers |= headers[i].word[0] | headers[i + 1].word[0];
      const u32 factors = pack_pair<typename C::MmaOp::Operand>(
          first_of_pair<f16>(staged_outer<C>(headers[i].word[0])),
          first_of_pair<f16>(staged_outer<C>(headers[i + 1].word[0])));
      target.write(target.offset_of(row, run), {factors});
    }
  }
  write_path<C>(target, outers);
}

// For x W^T. The nibbles are stored in the MMA's order, so lane 4g + t loads only word t of each
// run. That is as cheap to decode as kReorderedX is for other formats, with x left as it is.
template <class C, int kBits, int kBlock>
struct Reader<C, kInOrder, KQuant<kBits, kBlock>> : Reader<C, kInOrder, Int4> {
  using Base = Reader<C, kInOrder, Int4>;  // for its order of rows, and its scales
  using Raw = typename Base::Raw;          // word 0 of a row has nibbles, and word 1 high bits
  using Element = KQuant<kBits, kBlock>;
  using StageScales = typename C::StageScales;

  int t = lane_index() % 4;
  u32 first_word = kept_in_register(this->first_chunk + t * sizeof(u32));

  DEVICE Raw first(const typename C::Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  DEVICE Raw next(Raw raw, const typename C::Stage& stage, const StageScales& scales,
                  int step) const {
#pragma unroll
    for (int i = 0; i < C::kLaneChannels; ++i) {
      raw.codes[i].word[0] =
          read_at<u32>(stage.codes, first_word ^ swizzled<C::kRowBytes>(i, step));
      if constexpr (Element::kHighWords > 0) {
        const u32 own = scales.high_offset(this->first_row ^ i, Element::high_index(t) * 4);
        const u32 of_step = scales.high_offset(0, step * Element::kHighWords * 4);
        raw.codes[i].word[1] = read_at<u32>(scales.high + of_step, own);
      }
    }
    this->read_scales(raw, scales, step);
    return raw;
  }

  DEVICE Fragments<C::kMmaTilesN> decode(const Raw& raw) const {
    Fragments<C::kMmaTilesN> decoded;
    decoded.each([&](u32& pair, int n_tile, int half, int k8) {
      const Words<4>& words = raw.codes[2 * n_tile + half];
      pair = Base::Codes::decode_pair(words.word[0], words.word[1], t, k8);
    });
    return decoded;
  }
};

// For x W. A warp takes one run of each row, of which lane 4g + t needs values 4g to 4g + 3. They
// lie in two words, out of ldmatrix's reach, so the lane loads them from each of its rows, and
// packs them a code to a byte.
template <class C, int kBits, int kBlock>
struct Reader<C, kTransposedW, KQuant<kBits, kBlock>> : Reader<C, kTransposedW, Int4> {
  using Element = KQuant<kBits, kBlock>;
  using StageScales = typename C::StageScales;

  struct Raw {
    u32 codes[4][2];  // by k8 and row
    PairScales scales[4];
  };

  DEVICE Raw first(const typename C::Stage& stage, const StageScales& scales) const {
    return next({}, stage, scales, 0);
  }

  DEVICE Raw next(Raw raw, const typename C::Stage& stage, const StageScales& scales,
                  int step) const {
    const int g = lane_index() / 4, word = g % 2 * 2, first_row = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 row = first_row + i % 2, rows_above = step * kStepK + i / 2 * 8;
      const auto low = read_at<Words<2>>(stage.codes + rows_above * C::kRowBytes,
                                         swizzled<C::kRowBytes>(row, this->warp) + word * 4);
      u32 high = 0;
      if constexpr (Element::kHighWords > 0) {
        const u32 byte = (this->warp * Element::kHighWords + Element::high_index(word)) * 4;
        high = read_at<u32>(scales.high + scales.high_offset(rows_above, 0),
                            scales.high_offset(row, byte));
      }
      raw.codes[i / 2][i % 2] = __byte_perm(Element::codes_of(low.word[0], high, word, g / 4),
                                            Element::codes_of(low.word[1], high, word + 1, g / 4),
                                            same_byte_of_each(0x6420, g / 2 % 2));
    }
    scales.template read<4>(raw.scales, this->first_scale + step * kStepK * sizeof(u16));
    return raw;
  }

  DEVICE static Fragments<C::kMmaTilesN> decode(const Raw& raw) {
    using T = typename C::MmaOp::Operand;
    Fragments<C::kMmaTilesN> decoded;
    decoded.each([&](u32& pair, int n_tile, int half, int k8) {
      const u32 selector = same_byte_of_each(0x0400, 2 * n_tile + half);
      const u32 codes = __byte_perm(raw.codes[k8][0], raw.codes[k8][1], selector);
      pair = select_bits(pair_of(Element::kCodeMask), codes, pair_of(Half<T>::kMagic));
    });
    return decoded;
  }

  DEVICE static PairScales scales_of(const Raw& raw, int, int, int k8) { return raw.scales[k8]; }
};

template <class C>
struct Tf32Scaler<C, true> {
  using T = typename C::MmaOp::Operand;
  using Decode = DecodeOf<C>;
  using Factor = FactorOf<C>;
  using Element = typename C::Weight::Element;
  using Weights = Fragments<C::kMmaTilesN>;

  const Reader<C>& reader;
  const typename C::Weight& weight;
  TileOrigin origin;

  // The scales of the first or the second weight of the pair that starts at `at`.
  DEVICE typename Element::Scales fetch(Position at, int second) const {
    const int column = min(origin.column + at.column, weight.columns() - 1);
    const int row = min(origin.row + at.row + (C::kTransposed ? second : 0), weight.rows - 1);
    const u32* header = weight.scales.values + weight.scale_index(origin.expert, row, column);
    if constexpr (Element::kHasHighInHeader) {
      return {header[0]};
    } else {
      const u32 run = u32(column) / kRunValues % Element::kBlockRuns;
      return {header[0], header[1 + run / 2] >> run % 2 * 16};
    }
  }

  // The stage has zeros for the blocks without factors already: see staged_outer.
  DEVICE Weights fast_part(const typename Reader<C>::Raw& raw, int) const {
    Weights codes = reader.decode(raw);
    codes.each([&](u32& pair, int n_tile, int half, int k8) {
      pair = Decode::scaled(pair, reader.scales_of(raw, n_tile, half, k8));
    });
    return codes;
  }

  DEVICE ScaledTf32Weights<T> tf32_weights(const Weights& codes, int step, int n_tile,
                                           int k8) const {
    ScaledTf32Weights<T> tf32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Position at = reader.position(step, n_tile, half, k8);
      const int half_of_run = u32(at.column) % kRunValues / Element::kGroup;
      const auto& pairs = codes.pair[n_tile];
      const Words<4> of_row{pairs[0][half], pairs[0][2 + half], pairs[1][half], pairs[1][2 + half]};
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        auto scales = fetch(at, second);
        if (C::kInvariant && Factor::has_factor(scales.outer)) scales.outer = 0;
        tf32.values[half][second] =
            Decode::Codes::weight_of(word_at(of_row, k8), second, scales, half_of_run);
      }
    }
    return tf32;
  }
};

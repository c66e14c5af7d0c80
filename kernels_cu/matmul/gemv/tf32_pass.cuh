// The TF32 fallback (mma/tf32.cuh) of mainloop.cuh: a second pass over K, which adds only the
// chunks whose scales have no factors. For K-quants it starts again from zero, and adds every
// chunk. G is a GemvWarp, and the thread mapping is its own.
#pragma once

#include <matmul/gemv/k_quant_cursor.cuh>
#include <matmul/mma/tf32.cuh>

template <class G>
struct Tf32Pass {
  using W = typename G::Weight;
  using Decode = typename G::Decode;
  using Position = typename G::Position;
  static constexpr bool kStartsAgain = kIsKQuant<typename W::Element>;

  G& warp;

  // `weights_at(k)` gives the weights that go with pair k of the vector of x.
  template <class WeightsAt>
  DEVICE void multiply(const Position& position, int n_tile, int part, int vector,
                       WeightsAt weights_at) {
    Words<4> x[G::kMmaTilesM];
#pragma unroll
    for (int m_tile = 0; m_tile < G::kMmaTilesM; ++m_tile) {
      float scale = 0.0f;
      if constexpr (G::Input::kHasGroups)
        scale = position.chunks_left > 0 ? position.x_scale(m_tile, 0) : 0.0f;
      x[m_tile] = G::operands_of(position.load_x(m_tile, vector, 0), scale);
    }
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
      weights_at(k).each_pass([&](const auto& pass) {
#pragma unroll
        for (int m_tile = 0; m_tile < G::kMmaTilesM; ++m_tile) {
          pass.add_to(warp.accum[n_tile][part + m_tile], word_at(x[m_tile], k));
        }
      });
    }
  }

  // As GemvWarp::add_vector. `vector` is counted within its part of the chunk (mainloop.cuh).
  DEVICE void add_vector(const Position& position, const Chunk<W> (&chunks)[2], int n_tile,
                         int part, int vector) {
    const int in_chunk = part * G::kPartVectors + vector;
    const int span = Chunk<W>::span_of(in_chunk);
    Tf32Weights<typename G::T> tf32;
    Words<4> elements[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk<W>& chunk = chunks[half];
      const u32 scale = span ? chunk.scale(Chunk<W>::kSpans - 1) : chunk.scale(0);
      const float value = G::has_factor(chunk) ? 0.0f : Decode::Fetched::decode(scale);
      tf32.scales[half][0] = tf32.scales[half][1] = value;
      auto codes = chunk.codes_for(0);
#pragma unroll
      for (int i = 1; i < G::kVectors; ++i) {
        if (i == in_chunk) codes = chunk.codes_for(i);
      }
      elements[half] = Decode::Codes::decode8(codes);
      const u32 zero = span ? chunk.zeros[Chunk<W>::kSpans - 1] : chunk.zeros[0];
#pragma unroll
      for (u32& pair : elements[half].word) {
        pair = Decode::unscaled(pair, Decode::zero_pair(zero, zero));
      }
    }
    multiply(position, n_tile, part, vector, [&](int k) -> const auto& {
      tf32.elements[0] = word_at(elements[0], k);
      tf32.elements[1] = word_at(elements[1], k);
      return tf32;
    });
  }

  // The same for K-quants, whose weights may have a minimum to subtract.
  DEVICE void add_k_quant_vector(const Position& position, const Chunk<W> (&chunks)[2], int n_tile,
                                 int part, int vector) {
    using Codes = typename Decode::Codes;
    const int in_chunk = part * G::kPartVectors + vector;
    typename W::Element::Scales scales[2];
    Words<4> codes[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = chunks[half].scales();
      codes[half] = chunks[half].template decode8<Codes>(in_chunk);
    }
    multiply(position, n_tile, part, vector, [&](int k) {
      const auto weight = [&](int half, int index) {
        return Codes::weight_of(word_at(codes[half], k), index, scales[half],
                                Chunk<W>::span_of(in_chunk));
      };
      return ScaledTf32Weights<typename G::T>{
          {{weight(0, 0), weight(0, 1)}, {weight(1, 0), weight(1, 1)}}};
    });
  }

  DEVICE void add_chunks(Position position) {
    if constexpr (kStartsAgain) {
      constexpr int kSets = G::kMmaTilesM * G::kParts;
#pragma unroll
      for (int i = 0; i < G::kMmaTilesN * kSets * 4; ++i) {
        warp.accum[i / 4 / kSets][i / 4 % kSets][i % 4] = 0.0f;
      }
    }
#pragma unroll 1
    for (; position.has_step(0); position.advance(1)) {
#pragma unroll
      for (int n_tile = 0; n_tile < G::kMmaTilesN; ++n_tile) {
        Chunk<W> chunks[2] = {G::padding_step().chunks[0], G::padding_step().chunks[0]};
        position.cursor.load(chunks, 2 * n_tile, 0, position.chunks_left > 0);
        if (!kStartsAgain &&
            __all_sync(kAllLanes, G::has_factor(chunks[0]) && G::has_factor(chunks[1])))
          continue;
#pragma unroll
        for (int part = 0; part < G::kParts; ++part) {
#pragma unroll 1
          for (int vector = 0; vector < G::kPartVectors; ++vector) {
            if constexpr (kIsKQuant<typename W::Element>) {
              add_k_quant_vector(position, chunks, n_tile, part, vector);
            } else {
              add_vector(position, chunks, n_tile, part, vector);
            }
          }
        }
      }
    }
  }
};

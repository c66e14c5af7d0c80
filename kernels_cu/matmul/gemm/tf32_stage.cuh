// The TF32 fallback (mma/tf32.cuh) of mainloop.cuh, for a K block in which some scale has no
// factor: it is out of the 16-bit type's range (formats/factors.cuh). The stage holds only factors,
// so this reads the scales again from global memory.
#pragma once

#include <matmul/gemm/readers.cuh>
#include <matmul/gemm/scheduler.cuh>
#include <matmul/mma/tf32.cuh>

// Makes the fallback's operands from decoded codes. k_quant_stage.cuh has the form for K-quants.
template <class C, bool = kIsKQuant<typename C::Weight::Element>>
struct Tf32Scaler {
  using T = typename C::MmaOp::Operand;
  using Decode = DecodeOf<C>;
  using Factor = FactorOf<C>;
  using Weights = Fragments<C::kMmaTilesN>;

  const Reader<C>& reader;
  const typename C::Weight& weight;
  TileOrigin origin;

  // The scales and zero points of the two weights in a pair.
  struct Fetched {
    u32 scales[2];
    u32 zeros;
  };

  DEVICE Fetched fetch(int step, int n_tile, int half, int k8) const {
    const Position at = reader.position(step, n_tile, half, k8);
    const int column = min(origin.column + at.column, weight.columns() - 1);
    u32 scales[2], zeros[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int row = min(origin.row + at.row + (C::kTransposed ? second : 0), weight.rows - 1);
      const i64 index = weight.scale_index(origin.expert, row, column);
      scales[second] =
          weight.scales.fetch(weight.scales.values + index, weight.row_index(origin.expert, row));
      zeros[second] = weight.zeros.at(index);
    }
    return {{scales[0], scales[1]}, Decode::zero_pair(zeros[0], zeros[1])};
  }

  // For batch invariance: a step's operands exactly as the fast path makes them, with zeros in
  // place of the weights whose scales have no factors.
  DEVICE Weights fast_part(const typename Reader<C>::Raw& raw, int step) const {
    Weights codes = reader.decode(raw);
    codes.each([&](u32& pair, int n_tile, int half, int k8) {
      const Fetched fetched = fetch(step, n_tile, half, k8);
      const auto factor = [&](u32 scale) {
        return Factor::has_factor(scale) ? Factor::of(scale, scale) : 0;
      };
      const u32 factors =
          __byte_perm(factor(fetched.scales[0]), factor(fetched.scales[1]), kLowHalves);
      pair = Decode::scaled(pair, {factors, fetched.zeros});
    });
    return codes;
  }

  DEVICE Tf32Weights<T> tf32_weights(const Weights& codes, int step, int n_tile, int k8) const {
    Tf32Weights<T> tf32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fetched fetched = fetch(step, n_tile, half, k8);
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const bool is_done = C::kInvariant && Factor::has_factor(fetched.scales[second]);
        tf32.scales[half][second] =
            is_done ? 0.0f : Decode::Fetched::decode(fetched.scales[second]);
      }
      const auto& pairs = codes.pair[n_tile];
      const Words<4> of_row{pairs[0][half], pairs[0][2 + half], pairs[1][half], pairs[1][2 + half]};
      tf32.elements[half] = Decode::unscaled(word_at(of_row, k8), fetched.zeros);
    }
    return tf32;
  }
};

template <class C>
struct Tf32Stage {
  using Weights = Fragments<C::kMmaTilesN>;

  Tf32Scaler<C> scaler;
  const typename C::Stage& stage;
  int valid_m;

  // Adds one K step. With C::kInvariant it adds only what fast_part left out, to accumulators that
  // are still prescaled. Otherwise it adds the whole step, and the prescale has been removed.
  template <int kMmaTilesM>
  DEVICE void add_step(float (&accum)[C::kMmaTilesN][kMmaTilesM][4], const Weights& codes,
                       int step) const {
#pragma unroll 1
    for (int k8 = 0; k8 < 4; ++k8) {
      const u8* x = stage.x[step / 2] + swizzled<kSlabBytes>(lane_index() / 4, step % 2 * 4 + k8) +
                    lane_index() % 4 * sizeof(u32);
#pragma unroll
      for (int n_tile = 0; n_tile < C::kMmaTilesN; ++n_tile) {
        scaler.tf32_weights(codes, step, n_tile, k8).each_pass([&](auto pass) {
          if constexpr (C::kInvariant) pass.undo_rescale *= power_of_two(FactorOf<C>::kPrescale);
          const int count = kept_in_register(valid_m);
#pragma unroll
          for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
            // Without this branch the compiler issues every load at once, and runs out of
            // registers.
            if (m_tile * kMmaColumns >= count) break;
            pass.add_to(accum[n_tile][m_tile], read_at<u32>(x, m_tile * kMmaColumns * kSlabBytes));
          }
        });
      }
    }
  }
};

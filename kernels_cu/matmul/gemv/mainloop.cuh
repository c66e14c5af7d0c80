// The GEMV main loop, for up to 32 tokens. Weights go from global memory through registers into
// mma.sync, with no stop in shared memory. They are the A operand, and tokens are the MMA's columns
// (mma/mma.cuh). The terms of gemm/config.cuh apply here too, except that a K step is as below.
//
// Threads:  kWarps warps share kBlockN rows of W, and split K by taking its steps round-robin. A
//           step is four chunks (64 bytes) of each row. Lane 4g + t loads chunk t of rows g and
//           g + 8 of each 16-row MMA tile, and the values of token g that match that chunk. The
//           next step's loads are in flight while this one is multiplied.
//
// An 8-bit x is converted to 16 bits in registers. The 8-bit tensor cores would gain nothing, since
// a GEMV is bound by memory.
//
// With kBlockM = 4, half of the MMA's 8 columns would be empty. Instead each chunk is cut into two
// "parts", and each token takes two columns, one with its x values for each part. The two parts of
// the weights are multiplied into separate accumulators, of which only the matching column is kept.
// That halves each lane's loads and registers for x.
#pragma once

#include <matmul/formats/inputs.cuh>
#include <matmul/gemv/k_quant_cursor.cuh>
#include <matmul/gemv/staging.cuh>
#include <matmul/gemv/tf32_pass.cuh>

// One warp's accumulators, and the loop that fills them. X is a kind of x (formats/inputs.cuh), and
// W a Weight. For kStreaming, see WeightCursor.
template <class MmaOp, class X, class W, int kM, int kWarpsAlongK, int kMmaTileCount,
          bool kStreaming>
struct GemvWarp {
  using Input = X;
  using Weight = W;
  using T = typename MmaOp::Operand;
  using Decode = Dequantizer<W, T>;
  using Factor = typename Decode::Factor;
  static constexpr int kBlockM = kM;
  static constexpr int kWarps = kWarpsAlongK;
  static constexpr int kMmaTilesN = kMmaTileCount;
  static constexpr int kBlockN = kMmaTilesN * kMmaRows;
  static constexpr int kLaneRows = 2 * kMmaTilesN;
  static constexpr int kMmaTilesM = (kBlockM + kMmaColumns - 1) / kMmaColumns;
  static constexpr int kParts = kMmaColumns * kMmaTilesM / kBlockM;
  static constexpr int kVectors = Chunk<W>::kVectors;
  static constexpr int kPartVectors = kVectors / kParts;
  static constexpr int kStride = kWarps * kStepChunks;  // chunks from a warp's step to its next
  static_assert(kParts <= 2);
  static_assert(kStride % W::Block::kBlockRuns == 0);

  using StoredVector = Words<kVector * X::kValueBytes / sizeof(u32)>;  // eight values of x
  using Staged = Staging<kBlockM, kVectors * X::kValueBytes / 2>;
  using RowScales = PairScales[kLaneRows];  // each half is for one span of the chunk
  using Accumulators = float[kMmaTilesM * kParts][4];

  // What one lane loads for one K step.
  struct Step {
    Chunk<W> chunks[kLaneRows];
    StoredVector x[kMmaTilesM][kPartVectors];
    float x_scales[kMmaTilesM];  // only for per-group scales
  };

  // This lane's position along K, in W and in x. An `ahead` argument is an offset from this
  // position, in this warp's own K steps.
  struct Position {
    WeightCursor<W, kLaneRows, kStreaming> cursor;
    const X& input;
    const StoredVector* x[kMmaTilesM];
    u32 x_rows[kMmaTilesM];
    bool has_token[kMmaTilesM];
    int chunks_left;

    // Past the end of K nothing is loaded. The stale weights left in `step` are then multiplied by
    // zeros in x.
    DEVICE void load_weights(Step& step, int ahead) const {
      cursor.load(step.chunks, 0, ahead * kStride, chunks_left > ahead * kStride);
      if constexpr (X::kHasGroups) {
#pragma unroll
        for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
          if (chunks_left > ahead * kStride) step.x_scales[m_tile] = x_scale(m_tile, ahead);
        }
      }
    }

    DEVICE float x_scale(int m_tile, int ahead) const {
      return input.scale(x_rows[m_tile], (cursor.chunk + ahead * kStride) * W::kChunkValues);
    }

    DEVICE StoredVector load_x(int m_tile, int vector, int ahead) const {
      const bool present = has_token[m_tile] && chunks_left > ahead * kStride;
      return present ? x[m_tile][ahead * kStride * kVectors + vector] : StoredVector{};
    }

    DEVICE void load_x(Step& step, int ahead) const {
#pragma unroll
      for (int i = 0; i < kMmaTilesM * kPartVectors; ++i) {
        const int m_tile = i / kPartVectors, vector = i % kPartVectors;
        step.x[m_tile][vector] = load_x(m_tile, vector, ahead);
      }
    }

    DEVICE void advance(int steps) {
      chunks_left -= steps * kStride;
      cursor.advance(steps * kStride);
#pragma unroll
      for (const StoredVector*& row : x) {
        row += steps * kStride * kVectors;
      }
    }

    DEVICE int chunks_left_in_warp(int ahead) const {
      return chunks_left + lane_index() % kStepChunks - ahead * kStride;
    }

    // Whether that step starts before the end of K. All lanes agree.
    DEVICE bool has_step(int ahead) const { return chunks_left_in_warp(ahead) > 0; }
  };

  // Every warp's partial sums, in shared memory.
  struct Partials {
    static constexpr int kPadding = 4;  // spreads a warp's stores over the banks

    alignas(8) float accum[kWarps][kBlockM][kBlockN + kPadding];
    float token_scales[kBlockM];

    // Adds them up for two adjacent rows of W. The order is fixed, so results are repeatable.
    DEVICE void total(float (&values)[2], int token, int row) const {
      values[0] = values[1] = 0.0f;
#pragma unroll
      for (const auto& of_warp : accum) {
        const Words<2> terms = *reinterpret_cast<const Words<2>*>(&of_warp[token][row]);
        values[0] = exact_add(values[0], float_of(terms.word[0]));
        values[1] = exact_add(values[1], float_of(terms.word[1]));
      }
      if constexpr (X::kScalesInEpilogue) {
        values[0] = exact_mul(values[0], token_scales[token]);
        values[1] = exact_mul(values[1], token_scales[token]);
      }
    }
  };

  Accumulators accum[kMmaTilesN] = {};
  float token_scales[kMmaTilesM];
  // Whether this lane met a scale that has no factor (formats/factors.cuh).
  bool needs_fallback = false;

  DEVICE static int first_chunk() {
    return threadIdx.x / kWarp * kStepChunks + lane_index() % kStepChunks;
  }

  // The lane's first position. `x_row(token)` is the token's row in x, or negative if there is
  // none.
  template <class XRow>
  DEVICE static Position start(const W& weight, RowRange rows, const X& input, XRow x_row) {
    const int column = lane_index() / kStepChunks;
    const int chunk = first_chunk();
    Position position{{weight, rows, chunk, [&](int i) { return i * 8 + column; }}, input};
    const auto* x = reinterpret_cast<const StoredVector*>(input.values);
#pragma unroll
    for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
      const int row = x_row(kMmaColumns * m_tile + column / kParts);
      const StoredVector* in_first_row = x + (chunk * kVectors + column % kParts * kPartVectors);
      position.x_rows[m_tile] = max(row, 0);
      position.x[m_tile] =
          in_first_row + u64(position.x_rows[m_tile]) * u32(weight.chunks * kVectors);
      position.has_token[m_tile] = row >= 0;
    }
    position.chunks_left = rows.count ? weight.chunks - chunk : -kStepChunks;
    return position;
  }

  DEVICE static bool has_factor(const Chunk<W>& chunk) {
    return chunk.template has_factor<Decode>();
  }

  // A chunk whose scale has no factor gets the factor 0, so that the main loop needs no branch.
  // tf32_pass.cuh adds those chunks afterwards.
  DEVICE void make_factors(RowScales& scales, const Step& step) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      needs_fallback |= !has_factor(step.chunks[i]);
      scales[i] = step.chunks[i].template pair_scales<Decode>();
      if (!has_factor(step.chunks[i])) scales[i].factors = 0;
      // This function is also where the warp waits for the step's loads (see add_chunks). Weights
      // without group scales have no scale to wait on, so it decodes the row's first pair instead,
      // and hands that to add_vector in `factors`.
      if constexpr (!W::Scale::kHasGroups) {
        scales[i].factors = Decode::Codes::decode8(step.chunks[i].codes_for(0)).word[0];
      }
      pin(scales[i].factors);
      if constexpr (W::kHasZeroPoints) pin(scales[i].zeros);
    }
  }

  DEVICE static Words<4> operands_of(StoredVector x, float scale) {
    const u32 factors = X::kHasGroups ? pack_pair<T>(scale, scale) : 0;
    return Decode::Codes::in_order(X::template to_16_bits<T>(x, factors));
  }

  // Multiplies eight values along K, for one MMA tile of rows and all the tokens.
  DEVICE void add_vector(const Step& step, const RowScales& scales, int n_tile, int vector) {
    Words<4> weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 2 * n_tile + half;
      weights[half] = step.chunks[row].template decode8<typename Decode::Codes>(vector);
      if (!W::Scale::kHasGroups && vector == 0) weights[half].word[0] = scales[row].factors;
#pragma unroll
      for (u32& pair : weights[half].word) {
        pair = Decode::scaled(pair, scales[row].of_half(Chunk<W>::span_of(vector)));
      }
    }
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      const u32 a[4] = {weights[0].word[k], weights[1].word[k], weights[0].word[k + 1],
                        weights[1].word[k + 1]};
#pragma unroll
      for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
        const Words<4> x =
            operands_of(step.x[m_tile][vector % kPartVectors], step.x_scales[m_tile]);
        MmaOp::add(accum[n_tile][vector / kPartVectors + m_tile], a, {x.word[k], x.word[k + 1]});
      }
    }
  }

  DEVICE void add_step(const Step& step, const RowScales& scales, Unstaged, int) {
#pragma unroll
    for (int i = 0; i < kMmaTilesN * kVectors; ++i) {
      add_vector(step, scales, i / kVectors, i % kVectors);
    }
  }

  DEVICE void add_step(Step& step, const RowScales& scales, const Staged& staging, int buffer) {
    static_assert(kParts == 1);
    await_copies<1>();
    __syncwarp();
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
        step.x[m_tile][vector] = staging.template read<StoredVector>(buffer, m_tile, vector);
      }
#pragma unroll
      for (int n_tile = 0; n_tile < kMmaTilesN; ++n_tile) {
        add_vector(step, scales, n_tile, vector);
      }
    }
    __syncwarp();
  }

  // The initial contents of a Step, for lanes past the end of K, which load nothing into it.
  DEVICE static Step padding_step() {
    Step step{};
#pragma unroll
    for (Chunk<W>& chunk : step.chunks) {
      chunk = Chunk<W>::template padding<Decode>();
    }
    return step;
  }

  // The main loop. x is loaded one step ahead, with the weights, or if staged, is copied two ahead.
  template <class MaybeStaging, class Callback>
  DEVICE void add_chunks(Position& position, const MaybeStaging& staging,
                         Callback during_first_loads) {
    constexpr bool kStaged = !kSame<MaybeStaging, Unstaged>;
    static_assert(kStaged || kMmaTilesM == 1, "16 tokens leave no registers to load x ahead");
    const auto stage_x = [&](int ahead) {
      if constexpr (kStaged) {
        if (position.has_step(ahead)) staging.start(ahead % 2, position.chunks_left_in_warp(ahead));
        commit_copies();
      }
    };
    const auto pipelined_step = [&](Step& current, Step& next, int ahead) {
      // A warp's outstanding loads share one scoreboard, so waiting for the current step would also
      // wait for any later loads. Hence it first uses the current step's data, and only then issues
      // the next step's loads.
      RowScales scales;
      make_factors(scales, current);
      const bool has_next = position.has_step(ahead);
      if (has_next) {
        position.load_weights(next, ahead);
        if constexpr (!kStaged) position.load_x(next, ahead);
        // Keeps this a real branch. As predicated code, the loads would be moved after the MMAs.
        __syncwarp();
      }
      add_step(current, scales, staging, ahead - 1);
      stage_x(ahead + 1);
      return has_next;
    };
    Step even = padding_step(), odd = padding_step();
    position.load_weights(even, 0);
    during_first_loads();
    if constexpr (!kStaged) position.load_x(even, 0);
    if (!position.has_step(0)) return;
    stage_x(0);
    stage_x(1);
#pragma unroll 1
    for (bool has_next = true; has_next; position.advance(2)) {
      has_next = pipelined_step(even, odd, 1) && pipelined_step(odd, even, 2);
    }
  }

  // For K-quants, whose main loop has no register to spare for a test of each scale. A factor,
  // addend or weight that overflowed has left its row infinite or NaN for every token, even where x
  // is 0. So only the first token is examined, and a NaN in the others does not cost a fallback.
  DEVICE bool has_overflowed() const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows * kParts; ++i) {
      const int row = i / kParts;
      largest = max(largest, bits_of(accum[row / 2][i % kParts][row % 2 * 2]) & kMagnitudeBits);
    }
    return lane_index() % kStepChunks == 0 && largest >= kInfinityBits;
  }

  // Fills `accum`. `during_first_loads` is called once, after the first weights are requested and
  // before x is read.
  template <class MaybeStaging, class Callback>
  DEVICE void run(Position position, int chunks, const MaybeStaging& staging,
                  Callback during_first_loads) {
    if constexpr (X::kScalesInEpilogue) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
        // A token that is routed to no expert (experts/indices.cuh) must give zeros, even if its
        // scale is NaN.
        token_scales[m_tile] = position.has_step(0) ? position.x_scale(m_tile, 0) : 0.0f;
      }
    }
    add_chunks(position, staging, during_first_loads);
#pragma unroll
    for (int i = 0; i < kMmaTilesN * kMmaTilesM * kParts * 4; ++i) {
      float& acc = accum[i / 4 / (kMmaTilesM * kParts)][i / 4 % (kMmaTilesM * kParts)][i % 4];
      acc = Decode::without_prescale(acc);
    }
    if constexpr (!Factor::kAlwaysHasFactor) {
      if constexpr (kIsKQuant<typename W::Element>) needs_fallback = has_overflowed();
      if (__ballot_sync(kAllLanes, needs_fallback)) {
        // Back to the start of K.
        position.advance((position.chunks_left - (chunks - first_chunk())) / kStride);
        Tf32Pass<GemvWarp>{*this}.add_chunks(position);
      }
    }
  }

  // Moves this warp's accumulators to shared memory.
  DEVICE void write_partials(Partials& partials) const {
    auto& of_warp = partials.accum[threadIdx.x / kWarp];
    const int t = lane_index() % kStepChunks;
    constexpr int kTokenLanes = kStepChunks * kParts;
    if (X::kScalesInEpilogue && threadIdx.x < kWarp && lane_index() % kTokenLanes == 0) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMmaTilesM; ++m_tile) {
        partials.token_scales[m_tile * kMmaColumns + lane_index() / kTokenLanes] =
            token_scales[m_tile];
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = i * 8 + lane_index() / kStepChunks;
      const auto acc = [&](int set, int odd) { return accum[i / 2][set][i % 2 * 2 + odd]; };
      if constexpr (kParts == 2) {
        of_warp[t][row] = exact_add(acc(0, 0), acc(1, 1));
      } else {
#pragma unroll
        for (int j = 0; j < 2 * kMmaTilesM; ++j) {
          of_warp[j / 2 * kMmaColumns + 2 * t + j % 2][row] = acc(j / 2, j % 2);
        }
      }
    }
  }
};

// The queries of one CTA, and which keys they see.
//
// Layout:   a row is one head of one query. The rows that share a KV head are numbered token by
//           token, so that they read each key together, and a CTA takes kRows of them.
#pragma once

#include <attention/online_softmax.cuh>
#include <common/reduce.cuh>

// A logit for each head, in float32, float16 or bfloat16. It is read once a row, so its type is
// not worth a kernel of its own.
struct Sinks {
  const float* as_float;
  const u16* as_f16;
  const u16* as_bf16;

  // The load is apart from its use, which would wait for it.
  DEVICE u32 fetch(int head) const {
    const u16* halves = as_f16 ? as_f16 : as_bf16;
    return as_float ? bits_of(as_float[head]) : halves ? halves[head] : 0;
  }

  DEVICE float decode(u32 fetched) const {
    if (as_f16) return first_of_pair<f16>(fetched);
    if (as_bf16) return first_of_pair<bf16>(fetched);
    return as_float ? float_of(fetched) : -float_of(kInfinityBits);
  }
};

struct Queries {
  Heads q;
  Positions positions;
  Sinks sinks;
  Divider kv_heads;
  Divider heads_per_kv_head;
  Divider row_tiles;  // of each KV head
  int rows;           // likewise
  int window;
};

// The keys that some row sees, and those that every row sees. Padding counts for neither.
struct KeyRange {
  int first, end;
  int common_first, common_end;
};

constexpr int kPastCache = -1;  // as Row::first, with no keys: the result is NaN

template <class C>
struct CtaRows {
  const Queries& queries;
  int batch;
  int kv_head;
  int first;
  int count;

  // Later tokens come first, since in causal prefill they take longest.
  DEVICE CtaRows(const Queries& queries, u32 index) : queries(queries) {
    const u32 tile_index = queries.kv_heads.quotient_of(index);
    kv_head = index - tile_index * u32(queries.kv_heads.divisor);
    batch = queries.row_tiles.quotient_of(tile_index);
    first = ((batch + 1) * u32(queries.row_tiles.divisor) - 1 - tile_index) * C::kRows;
    count = min(queries.rows - first, C::kRows);
  }

  DEVICE int token(int row) const {
    return queries.heads_per_kv_head.quotient_of(u32(first + row));
  }

  DEVICE int head(int row) const {
    return (kv_head - token(row)) * int(queries.heads_per_kv_head.divisor) + first + row;
  }

  // Among the vectors of the whole result, for the CTA's `item`-th.
  DEVICE i64 result_vector(u32 item) const {
    const int row = item / C::kVectors, per_kv_head = queries.heads_per_kv_head.divisor;
    const i64 tokens_before = i64(batch) * queries.rows + token(row) * per_kv_head;
    return (tokens_before * queries.kv_heads.divisor + head(row)) * C::kVectors +
           item % C::kVectors;
  }

  // Every warp works this out for itself, so that no barrier delays its first loads. The first warp
  // also fills in `table`, but for the sinks. A guess, before await_inputs, needs no table.
  template <bool kIsGuess>
  DEVICE KeyRange find_keys(Row* table) const {
    constexpr int kLaneRows = (C::kRows + kWarp - 1) / kWarp;
    int positions[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = min(i * kWarp + lane_index(), count - 1);
      positions[i] = queries.positions.template at<kIsGuess>(batch, token(row));
    }

    // Minima are kept as the maxima of complements.
    u32 first_key = 0, end = 0, common_first = 0, common_end = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const bool is_past = positions[i] == queries.positions.length;
      const int own_end = is_past ? 0 : positions[i] + 1;
      const int own_count = min(own_end, queries.window), own_first = own_end - own_count;
      if (own_count > 0) {
        first_key = max(first_key, ~u32(own_first));
        end = max(end, u32(own_end));
        common_first = max(common_first, u32(own_first));
        common_end = max(common_end, ~u32(own_end));
      }
      if (const int row = i * kWarp + threadIdx.x;
          !kIsGuess && threadIdx.x < kWarp && row < C::kRows) {
        table[row].first = is_past ? kPastCache : own_first;
        table[row].count = row < count ? own_count : 0;
      }
    }
    const auto largest = [](u32 value) { return lanes_max<kWarp>(value); };
    end = largest(end);
    return {int(min(~largest(first_key), end)), int(end), int(largest(common_first)),
            int(~largest(common_end))};
  }

  static constexpr int kQueryVectors = C::kQueryRows * C::kVectors;
  static constexpr int kThreadVectors = (kQueryVectors + C::kThreads - 1) / C::kThreads;

  struct PendingQueries {
    Words<4> vectors[kThreadVectors];
    u32 sink;
  };

  // It calls await_inputs, once it has worked out its addresses.
  DEVICE PendingQueries await_queries() const {
    const Words<4>* sources[kThreadVectors];
#pragma unroll
    for (u32 i = 0; i < kThreadVectors; ++i) {
      const u32 item = i * C::kThreads + threadIdx.x;
      const int row = min(int(item / C::kVectors), count - 1);
      sources[i] = queries.q.template row<Words<4>>(batch, token(row), head(row));
      sources[i] = pointer_in_register(sources[i] + item % C::kVectors);
    }
    await_inputs();

    PendingQueries pending;
#pragma unroll
    for (int i = 0; i < kThreadVectors; ++i) {
      pending.vectors[i] = *sources[i];
    }
    pending.sink = queries.sinks.fetch(head(min(int(threadIdx.x), count - 1)));
    return pending;
  }

  DEVICE void store_queries(const PendingQueries& pending, u32 (*rows)[C::kQueryPitch / 4],
                            Row* table) const {
    if (threadIdx.x < C::kRows)
      table[threadIdx.x].sink = queries.sinks.decode(pending.sink) * kLog2E;
#pragma unroll
    for (u32 first_item = 0; first_item < kQueryVectors; first_item += C::kThreads) {
      const u32 item = first_item + threadIdx.x;
      if (item < kQueryVectors) {
        C::KeyTile::store_query(rows[item / C::kVectors], item % C::kVectors,
                                pending.vectors[first_item / C::kThreads]);
      }
    }
  }
};

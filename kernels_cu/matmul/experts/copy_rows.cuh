// The mover (turn.cuh) that copies rows as they are. Each is read once for all its slots.
//
// Layout:   x is [rows, length] and `sorted` is [pairs, length], in vectors of 16 bytes.
// Threads:  a batch is the next kHeld vectors for each thread, whatever rows they lie in.
#pragma once

#include <common/ptx/store.cuh>
#include <matmul/experts/turn.cuh>

struct CopyRows {
  static constexpr int kHeld = 4;  // loads in flight

  struct Loaded {
    Words<4> vectors[kHeld];
  };

  const Words<4>* x;
  Words<4>* sorted;
  i64 length;
  Divider vectors;      // by the length
  const float* scales;  // of 8-bit rows, which go with them
  float* sorted_scales;
  int scales_per_row;

  // Among the vectors of a turn's rows.
  DEVICE static i64 index_of(int batch, int i) {
    return (i64(batch) * kHeld + i) * kSortThreads + threadIdx.x;
  }

  DEVICE bool has_batch(const Turn& turn, int batch) const {
    return i64(batch) * kHeld * kSortThreads < turn.rows * length;
  }

  DEVICE Loaded load(const Turn& turn, int batch) const {
    Loaded loaded{};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const i64 index = index_of(batch, i);
      if (index < turn.rows * length) loaded.vectors[i] = x[turn.first_row * length + index];
    }
    return loaded;
  }

  DEVICE void store(const Loaded& loaded, const Turn& turn, int batch) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const i64 index = index_of(batch, i);
      if (index >= turn.rows * length) break;
      const int row = vectors.quotient(index);
      Words<4>* column = sorted + (index - row * length);
      turn.each_place(
          row, [&](int position) { store_global(column + position * length, loaded.vectors[i]); });
    }
  }

  DEVICE void finish(const Turn& turn) const {
    const int count = scales_per_row;
    const int lanes = count > 1 ? kWarp : 1;  // for each row
    for (int row = threadIdx.x / lanes; row < turn.rows; row += kSortThreads / lanes) {
      for (int i = threadIdx.x % lanes; i < count; i += lanes) {
        const float scale = scales[i64(turn.first_row + row) * count + i];
        turn.each_place(row,
                        [&](int position) { sorted_scales[i64(position) * count + i] = scale; });
      }
    }
  }
};

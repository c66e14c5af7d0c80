// What sort.cu hands to a mover, which takes the rows of x to their sorted places. A mover has
//   Loaded load(turn, batch)          only loads, so it may come before the positions are known
//   void store(loaded, turn, batch)   by whole blocks
//   bool has_batch(turn, batch)       batches are numbered from 0
//   void finish(turn)                 after the last batch
#pragma once

#include <matmul/experts/indices.cuh>

constexpr int kSortThreads = kMostExperts;

// Up to kSortThreads consecutive pairs, and the rows of x that they take. The first row and the
// last may have further slots in other turns.
struct Turn {
  const int* positions;  // of each pair, and negative for one that is skipped
  int pairs;
  int first_row;
  int rows;
  int slots;          // pairs that share a row
  int earlier_slots;  // of the first row

  DEVICE static Turn of(const int* positions, int first_pair, int end, Divider slots) {
    const int pairs = min(end - first_pair, kSortThreads);
    const int first_row = slots.quotient(first_pair);
    const int rows = int(slots.quotient(first_pair + pairs - 1)) - first_row + 1;
    const int per_row = slots.divisor;
    return {positions, pairs, first_row, rows, per_row, first_pair - first_row * per_row};
  }

  // Calls visit(position) for the places of the turn's row-th row. Each run of kLanes lanes shares
  // them out.
  template <int kLanes = 1, class Visit>
  DEVICE void each_place(int row, Visit visit) const {
    const int start = row * slots - earlier_slots;
    const int end = min(start + slots, pairs);
#pragma unroll 1
    for (int pair = max(start, 0) + lane_index() % kLanes; pair < end; pair += kLanes) {
      const int position = positions[pair];
      if (position >= 0) visit(position);
    }
  }
};

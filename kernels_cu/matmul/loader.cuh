// The loading side of tiled.cu. Warps take turns at whole stages, so each has several stages' time
// to wait for its scale bytes, whose rows are too ragged for an asynchronous copy.
#pragma once

#include <matmul/tiling.cuh>

template <class T>
struct Operands {
  TensorMap x_map;  // both unused before sm_90
  TensorMap codes_map;
  const T* x;
  Weights weights;
};

template <class C, class Tokens>
struct Loader {
  using T = typename C::Value;
  using Stage = typename C::Stage;

  // A warp must never be two laps ahead of a barrier, whose phases it tells apart by one bit.
  static constexpr int kWarps = C::kStages < kGroupWarps ? C::kStages : kGroupWarps;
  static constexpr bool kBoxesOfX = kHopper && !Tokens::kRouted;
  static constexpr int kRowSets = (C::kTokens + kWarp - 1) / kWarp;

  // A lane takes two neighbouring scales from each of kPasses rows.
  static constexpr int kRowLanes = C::kRowBlocks / 2;
  static constexpr int kPassRows = kWarp / kRowLanes;
  static constexpr int kPasses = C::kRows / kPassRows;

  // The corner of a stage's piece of W.
  struct Corner {
    int row;
    int block;
    i64 index;  // among all blocks
  };

  const Operands<T>& operands;
  const Tokens& tokens;
  const TiledShape& shape;
  typename C::Shared& shared;

  DEVICE Corner corner(const Work& work, int stage) const {
    const Weights& weights = operands.weights;
    const int row = C::kTransposed ? stage * C::kDepth : work.first_output;
    const int block = C::kTransposed ? work.first_output / kBlock : stage * C::kBlocks;
    return {row, block, (i64(work.tokens.expert) * weights.rows + row) * weights.blocks + block};
  }

  // Two bytes a word. Scales outside W are 1, over codes of zero.
  DEVICE void fetch_scales(u32 (&scales)[kPasses], Corner at) const {
    const Weights& weights = operands.weights;
    const int row = lane_index() / kRowLanes;
    const int block = lane_index() % kRowLanes * 2;
    const int blocks_left = weights.blocks - at.block - block;
    const int rows_left = blocks_left > 0 ? weights.rows - at.row - row : 0;
    const u8* source = weights.scales + at.index + i64(row) * weights.blocks + block;
    const i64 stride = i64(kPassRows) * weights.blocks;
    if (weights.blocks % 2 == 0) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += stride) {
        scales[pass] = kUnitScale * 0x0101;
        if (pass * kPassRows < rows_left) scales[pass] = *reinterpret_cast<const u16*>(source);
      }
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += stride) {
        scales[pass] = kUnitScale * 0x0101;
        // Past the row's end, the last scale serves again.
        if (pass * kPassRows < rows_left) scales[pass] = source[0] | source[blocks_left > 1] << 8;
      }
    }
  }

  DEVICE static void publish_scales(typename C::StageScales& target, u32 (&scales)[kPasses]) {
    constexpr u32 kBytes = 0xFF * kTwice;
    u32 highest = 0, lowest_flipped = 0;
#pragma unroll
    for (u32& two : scales) {
      two = __byte_perm(two, 0, 0x4140);
      highest = __vmaxu2(highest, two);
      lowest_flipped = __vmaxu2(lowest_flipped, two ^ kBytes);
    }
    const auto most = [](u32 two) {
      return __reduce_max_sync(kAllLanes, max(two & 0xFF, two >> 16));
    };
    const int lowest = Factors<T>::kLowest > 0 ? 0xFF - most(lowest_flipped) : 0;
    const Scaling scaling = Factors<T>::scaling(lowest, most(highest));
    if (lane_index() == 0) target.scaling = scaling;

    u16* mine =
        target.factors + target.place(lane_index() / kRowLanes, lane_index() % kRowLanes * 2);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 factors = Factors<T>::of(scales[pass], scaling);
      mine[target.place(pass * kPassRows, 0)] = factors;
      mine[target.place(pass * kPassRows, 1)] = factors >> 16;
    }
  }

  DEVICE void copy_boxes(Stage& target, Barrier& full, const Work& work, int stage) const {
    const Corner at = corner(work, stage);
    expect_boxes(full, sizeof(target.codes) + (kBoxesOfX ? sizeof(target.x) : 0));
    operands.codes_map.copy_box(target.codes, at.block * kBlockBytes, at.row, work.tokens.expert,
                                full);
    if constexpr (kBoxesOfX) {
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        const int column = stage * C::kDepth + slab * kSlabDepth;
        operands.x_map.copy_box(target.x[slab], column, work.tokens.first, 0, full);
      }
    }
  }

  DEVICE void copy_codes(Stage& target, Corner at) const {
    const Weights& weights = operands.weights;
    const int block = lane_index() % C::kRowBlocks;
#pragma unroll 4
    for (int row = lane_index() / C::kRowBlocks; row < C::kRows; row += kWarp / C::kRowBlocks) {
      const bool present = at.row + row < weights.rows && at.block + block < weights.blocks;
      const i64 index = present ? at.index + i64(row) * weights.blocks + block : 0;
      copy_async(target.codes + swizzled<C::kRowBytes>(row, block), weights.codes + index, present);
    }
  }

  // Tokens past `count` keep whatever was there: their sums are never stored.
  DEVICE void gather_x(Stage& target, const int (&rows)[kRowSets], int count, int stage) const {
    constexpr int kChunks = kSlabBytes / kChunkBytes;
    const int chunk = lane_index() % kChunks;
    const int first_column = stage * C::kDepth + chunk * kVector;
#pragma unroll
    for (int set = 0; set < kRowSets; ++set) {
      const int in_set = min(kWarp, count - set * kWarp);
#pragma unroll 2
      for (int first = 0; first < in_set; first += kWarp / kChunks) {
        const int lane = first + lane_index() / kChunks;
        const T* row = operands.x + i64(__shfl_sync(kAllLanes, rows[set], lane)) * shape.depth;
        const u32 place = swizzled<kSlabBytes>(set * kWarp + lane, chunk);
#pragma unroll
        for (int slab = 0; slab < C::kSlabs; ++slab) {
          const int column = first_column + slab * kSlabDepth;
          const bool present = column < shape.depth;
          copy_async(target.x[slab] + place, row + (present ? column : 0), present);
        }
      }
    }
  }

  DEVICE void run(int warp) const {
    if (warp >= kWarps) return;
    Schedule<C, Tokens> schedule{tokens, shape};
    typename C::Cursor cursor;
    int turn = 0;
    for (Work work; schedule.next(work);) {
      int rows[kRowSets];
#pragma unroll
      for (int set = 0; set < kRowSets; ++set) {
        const int token = min(set * kWarp + lane_index(), work.tokens.count - 1);
        rows[set] = tokens.x_row(tokens.y_row(work.tokens.first + token));
      }
      for (int stage = work.first_stage; stage < work.end_stage; ++stage) {
        if (turn == warp) {
          Stage& target = shared.stages[cursor.slot];
          Barrier& full = shared.full[cursor.slot];
          u32 scales[kPasses];
          fetch_scales(scales, corner(work, stage));
          shared.empty[cursor.slot].wait(cursor.parity ^ 1);
          if constexpr (kHopper) {
            if (lane_index() == 0) copy_boxes(target, full, work, stage);
          } else {
            copy_codes(target, corner(work, stage));
          }
          if constexpr (!kBoxesOfX) {
            gather_x(target, rows, work.tokens.count, stage);
            tie_copies_to(full);
          }
          publish_scales(shared.scales[cursor.slot], scales);
          __syncwarp();
          if (lane_index() == 0) full.arrive();
        }
        cursor.advance();
        turn = turn + 1 == kWarps ? 0 : turn + 1;
      }
    }
  }
};

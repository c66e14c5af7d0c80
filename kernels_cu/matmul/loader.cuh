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

  // A lane takes the scales of two neighbouring rows in every 64.
  static constexpr int kPassRows = 2 * kWarp;
  static constexpr int kPasses = C::kRows / kPassRows;
  static constexpr int kRowWords = (C::kRowBlocks + 3) / 4;
  using Scales = u32[kPasses][2][kRowWords];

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

  // In loads of a Unit each. Scales outside W are 1, over codes of zero.
  template <class Unit>
  DEVICE void fetch_units(Scales& scales, Corner at) const {
    constexpr int kUnitBytes = sizeof(Unit);
    const Weights& weights = operands.weights;
    const u8* first = weights.scales + at.index + i64(2 * lane_index()) * weights.blocks;
    const int rows_left = weights.rows - at.row - 2 * lane_index();
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int row = i / 2 * kPassRows + i % 2;
      const u8* source = first + i64(row) * weights.blocks;
#pragma unroll
      for (int block = 0; block < C::kRowBlocks; block += kUnitBytes) {
        u32 bytes = Unit(kUnitScale * 0x01010101);
        if (row < rows_left && at.block + block < weights.blocks) {
          bytes = *reinterpret_cast<const Unit*>(source + block);
        }
        u32& word = scales[i / 2][i % 2][block / 4];
        word = block % 4 ? word + (bytes << block % 4 * 8) : bytes;
      }
    }
  }

  DEVICE void fetch_scales(Scales& scales, Corner at) const {
    const u32 misalignment = u32(u64(operands.weights.scales)) | operands.weights.blocks;
    if ((misalignment | C::kRowBlocks) % 4 == 0) {
      fetch_units<u32>(scales, at);
    } else if (misalignment % 2 == 0) {
      fetch_units<u16>(scales, at);
    } else {
      fetch_units<u8>(scales, at);
    }
  }

  // Calls visit(scales, pass, block) with the bytes of a lane's two rows, 16 bits apart.
  template <class Visit>
  DEVICE static void each_pair(const Scales& scales, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPasses * C::kRowBlocks; ++i) {
      const int pass = i / C::kRowBlocks, block = i % C::kRowBlocks;
      const u32 four = __byte_perm(scales[pass][0][block / 4], scales[pass][1][block / 4],
                                   block & 2 ? kHighHalves : kLowHalves);
      visit(__byte_perm(four, 0, block % 2 ? 0x4341 : 0x4240), pass, block);
    }
  }

  DEVICE static void publish_scales(typename C::StageScales& target, const Scales& scales) {
    constexpr u32 kLowBytes = 0xFF * kTwice;
    u32 highest = 0, lowest_flipped = 0;
    each_pair(scales, [&](u32 two, int, int) {
      highest = __vmaxu2(highest, two);
      lowest_flipped = __vmaxu2(lowest_flipped, two ^ kLowBytes);
    });
    const auto most = [](u32 two) {
      return __reduce_max_sync(kAllLanes, max(two & 0xFF, two >> 16));
    };
    const int lowest = Factors<T>::kLowest > 0 ? 0xFF - most(lowest_flipped) : 0;
    const Scaling scaling = Factors<T>::scaling(lowest, most(highest));
    if (lane_index() == 0) target.scaling = scaling;

    u16* mine = target.factors + target.place(2 * lane_index(), 0);
    each_pair(scales, [&](u32 two, int pass, int block) {
      *reinterpret_cast<u32*>(mine + target.place(pass * kPassRows, block)) =
          Factors<T>::of(two, scaling);
    });
  }

  // Tokens past a tile's count keep whatever was there: their sums are never stored.
  DEVICE void copy_boxes(int slot, const Work& work, int stage) const {
    constexpr int kBoxBytes = C::kBoxTokens * kSlabBytes;
    Stage& target = shared.stages[slot];
    Barrier& landed = C::kReading == kWords ? shared.x_landed[slot] : shared.full[slot];
    const int boxes = (work.tokens.count + C::kBoxTokens - 1) / u32(C::kBoxTokens);
    expect_boxes(landed, boxes * C::kSlabs * kBoxBytes);
#pragma unroll 1
    for (int box = C::kSharers > 1 ? blockIdx.x : 0; box < boxes; box += C::kSharers) {
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        operands.x_map.template copy_box<C::kSharers>(
            target.x[slab] + box * kBoxBytes, stage * C::kDepth + slab * kSlabDepth,
            work.tokens.first + box * C::kBoxTokens, 0, landed);
      }
    }
    if (C::kReading == kWords) landed.arrive();

    const Corner at = corner(work, stage);
    expect_boxes(shared.full[slot], sizeof(target.codes));
    const int column = at.block * kBlockBytes;
    if (!Tokens::kRouted && shape.reads_once) {
      operands.codes_map.copy_box_once(target.codes, column, at.row, 0, shared.full[slot]);
    } else {
      operands.codes_map.copy_box(target.codes, column, at.row, work.tokens.expert,
                                  shared.full[slot]);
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

  DEVICE void copy_x(Stage& target, TokenTile tile, int stage) const {
    constexpr int kChunks = kSlabBytes / kChunkBytes;
    const int chunk = lane_index() % kChunks;
#pragma unroll 2
    for (int token = lane_index() / kChunks; token < tile.count; token += kWarp / kChunks) {
      const T* row = operands.x + i64(tile.first + token) * shape.depth;
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        const int column = stage * C::kDepth + slab * kSlabDepth + chunk * kVector;
        const bool present = column < shape.depth;
        copy_async(target.x[slab] + swizzled<kSlabBytes>(token, chunk),
                   row + (present ? column : 0), present);
      }
    }
  }

  // Puts x in the order of Reader<kWords>: where step s has its pair k of lane t go the values that
  // meet pair k of word s of block t. A lane does one step of one token.
  DEVICE static void reorder_x(Stage& target, int count) {
    constexpr int kOctets = C::kResident > 1 ? 1 : 2;  // of tokens, at once
    const int step = lane_index() / 8;
    const u32 from = swizzled<kSlabBytes>(lane_index() % 8, step);
    const u32 to =
        swizzled<kSlabBytes>(lane_index() % 8, step % 2 * 4) + step / 2 * sizeof(target.x[0]);
#pragma unroll 1
    for (int first = 0; first < count; first += 8 * kOctets) {
      u8* octet = reinterpret_cast<u8*>(target.x) + first * kSlabBytes;
      Words<4> blocks[kOctets][4];
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int t = i % 4;
        const u8* chunk = octet + i / 4 * 8 * kSlabBytes + t / 2 * sizeof(target.x[0]) +
                          (from ^ t % 2 * 4 * kChunkBytes);
        blocks[i / 4][t] = *reinterpret_cast<const Words<4>*>(chunk);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const auto pair = [&](int t) { return in_decoded_order(blocks[i / 4][t]).word[i % 4]; };
        *reinterpret_cast<Words<4>*>(octet + i / 4 * 8 * kSlabBytes +
                                     (to ^ i % 4 * kChunkBytes)) = {pair(0), pair(1), pair(2),
                                                                    pair(3)};
      }
    }
    fence_async_proxy();
  }

  DEVICE void start_copies(typename C::Cursor cursor, const Work& work, int stage) const {
    shared.empty[cursor.slot].wait(cursor.parity ^ 1);
    if constexpr (kHopper) {
      if (lane_index() == 0) copy_boxes(cursor.slot, work, stage);
    } else {
      copy_codes(shared.stages[cursor.slot], corner(work, stage));
      copy_x(shared.stages[cursor.slot], work.tokens, stage);
      tie_copies_to(shared.full[cursor.slot]);
    }
  }

  DEVICE void complete(typename C::Cursor cursor, const Work& work, int stage) const {
    Scales scales;
    fetch_scales(scales, corner(work, stage));
    publish_scales(shared.scales[cursor.slot], scales);
    if constexpr (C::kReading == kWords) {
      static_assert(C::kSharers == 1);
      shared.x_landed[cursor.slot].wait(cursor.parity);
      reorder_x(shared.stages[cursor.slot], work.tokens.count);
    }
    shared.full[cursor.slot].arrive();
  }

  // Brings a tile's first weights into L2, which may come before await_inputs. More is slower.
  DEVICE void prefetch(const Work& work) const {
    if (work.first_stage >= work.end_stage) return;
    const Weights& weights = operands.weights;
    const Corner at = corner(work, work.first_stage);
    const int row = threadIdx.x;
    if (row < C::kRows && at.row + row < weights.rows && at.block < weights.blocks) {
      prefetch_line(weights.scales + at.index + i64(row) * weights.blocks);
    }
    if constexpr (kHopper) {
      if (row == C::kThreads - 1)
        operands.codes_map.prefetch_box(at.block * kBlockBytes, at.row, 0);
    }
  }

  DEVICE void run(int warp, Work first) const {
    if (warp >= kWarps) return;
    typename C::Cursor cursor;
    int turn = 0;
    each_tile<C>(first, tokens, shape, [&](const Work& work) {
#pragma unroll 1
      for (int stage = work.first_stage; stage < work.end_stage; ++stage) {
        if (turn == warp) {
          start_copies(cursor, work, stage);
          complete(cursor, work, stage);
        }
        cursor.advance();
        turn = turn + 1 == kWarps ? 0 : turn + 1;
      }
    });
  }
};

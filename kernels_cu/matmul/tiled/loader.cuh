// The loading side of tiled.cu. Warps take turns at whole stages, so each has several stages' time
// to wait for its scales.
#pragma once

#include <matmul/tiled/byte_scale_loader.cuh>

template <class Input, class W>
struct Operands {
  TensorMap x_map;  // both unused before sm_90
  TensorMap codes_map;
  Input x;
  W weight;
};

template <class C, class Tokens>
struct Loader {
  using Input = typename C::Input;
  using W = typename C::Weight;
  using Stage = typename C::Stage;

  // A warp must never be two laps ahead of a barrier, whose phases it tells apart by one bit.
  static constexpr int kWarps = C::kStages < kGroupWarps ? C::kStages : kGroupWarps;

  const Operands<Input, W>& operands;
  const Tokens& tokens;
  const TiledShape& shape;
  typename C::Shared& shared;

  DEVICE static int byte_of(int column) { return u32(column) / (8 / W::kBits); }

  // Tokens past a tile's count keep whatever was there: their sums are never stored.
  DEVICE void copy_boxes(int slot, const Work& work, int stage) const {
    constexpr int kBoxBytes = C::kBoxTokens * kSlabBytes;
    Stage& target = shared.stages[slot];
    Barrier& landed = C::kReading == kReorderedX ? shared.x_landed[slot] : shared.full[slot];
    const int boxes = (work.tokens.count + C::kBoxTokens - 1) / u32(C::kBoxTokens);
    expect_boxes(landed, boxes * C::kSlabs * kBoxBytes);
#pragma unroll 1
    for (int box = C::kSharers > 1 ? blockIdx.x : 0; box < boxes; box += C::kSharers) {
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        operands.x_map.template copy_box<C::kSharers>(
            target.x[slab] + box * kBoxBytes, stage * C::kDepth + slab * C::kSlabDepth,
            work.tokens.first + box * C::kBoxTokens, 0, landed);
      }
    }
    if (C::kReading == kReorderedX) landed.arrive();

    const Corner at = work.corner<C>(stage);
    const TensorMap& map = operands.codes_map;
    Barrier& full = shared.full[slot];
    expect_boxes(full, sizeof(target.codes));
    if constexpr (!W::kIsInOrder) {
      map.copy_box_of_pairs(target.codes, byte_of(at.column), at.row, at.expert, full,
                            shape.reads_once);
    } else if (shape.reads_once) {
      map.copy_box_once(target.codes, byte_of(at.column), at.row, at.expert, full);
    } else {
      map.copy_box(target.codes, byte_of(at.column), at.row, at.expert, full);
    }
  }

  DEVICE void copy_codes(Stage& target, Corner at) const {
    const W& weight = operands.weight;
    const int own = lane_index() % C::kRowChunks;
    const int chunk = u32(at.column) / W::kChunkValues + own;
#pragma unroll 4
    for (int row = lane_index() / C::kRowChunks; row < C::kRows; row += kWarp / C::kRowChunks) {
      const bool present = at.row + row < weight.rows && chunk < weight.chunks;
      copy_async(target.codes + swizzled<C::kRowBytes>(row, own),
                 present ? weight.row_codes(at.expert, at.row + row) + chunk : weight.codes,
                 present);
    }
  }

  DEVICE void copy_x(Stage& target, TokenTile tile, int stage) const {
    constexpr int kChunks = kSlabBytes / kChunkBytes;
    const int chunk = lane_index() % kChunks;
    const int row_chunks = u32(shape.depth) / (kChunkBytes / Input::kValueBytes);
#pragma unroll 2
    for (int token = lane_index() / kChunks; token < tile.count; token += kWarp / kChunks) {
      const Words<4>* row = operands.x.values + i64(tile.first + token) * row_chunks;
#pragma unroll
      for (int slab = 0; slab < C::kSlabs; ++slab) {
        const int in_row = (stage * C::kSlabs + slab) * kChunks + chunk;
        const bool present = in_row < row_chunks;
        copy_async(target.x[slab] + swizzled<kSlabBytes>(token, chunk),
                   row + (present ? in_row : 0), present);
      }
    }
  }

  // Puts a stage of x in the order in which Reader<kReorderedX> decodes. Each token is a 4 x 4
  // matrix of vectors, which is transposed, and so is each 4 x 4 matrix of pairs that then makes a
  // step:
  //
  //   before   vector 4t + s holds the values that meet word s of chunk t
  //   after    vector 4s + k holds pair k of them, for t = 0, 1, 2, 3
  //
  // A lane does one step of one token.
  DEVICE static void reorder_x(Stage& target, int count) {
    constexpr int kOctets = C::kResident > 1 ? 1 : 2;  // of tokens, at once
    const int step = lane_index() / 8;
    const u32 from = swizzled<kSlabBytes>(lane_index() % 8, step);
    const u32 to =
        swizzled<kSlabBytes>(lane_index() % 8, step % 2 * 4) + step / 2 * sizeof(target.x[0]);
#pragma unroll 1
    for (int first = 0; first < count; first += 8 * kOctets) {
      u8* octet = reinterpret_cast<u8*>(target.x) + first * kSlabBytes;
      Words<4> vectors[kOctets][4];
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int t = i % 4;
        const u8* chunk = octet + i / 4 * 8 * kSlabBytes + t / 2 * sizeof(target.x[0]) +
                          (from ^ t % 2 * 4 * kChunkBytes);
        vectors[i / 4][t] = *reinterpret_cast<const Words<4>*>(chunk);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const auto pair = [&](int t) {
          return DecodeOf<C>::Codes::in_order(vectors[i / 4][t]).word[i % 4];
        };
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
      copy_codes(shared.stages[cursor.slot], work.corner<C>(stage));
      copy_x(shared.stages[cursor.slot], work.tokens, stage);
      tie_copies_to(shared.full[cursor.slot]);
    }
  }

  DEVICE void fill(typename C::Cursor cursor, const Work& work, int stage) const {
    if constexpr (C::kReading == kSwapped) {
      start_copies(cursor, work, stage);
    } else if constexpr (C::kOnBytes) {
      const PromotionLoader<C> scales(operands.x, operands.weight, work, stage);
      start_copies(cursor, work, stage);
      scales.write(shared.scales[cursor.slot]);
    } else {
      start_copies(cursor, work, stage);
      load_scales<C>(shared.scales[cursor.slot], operands.weight, work.corner<C>(stage));
    }
    if constexpr (C::kReading == kReorderedX) {
      static_assert(C::kSharers == 1);
      shared.x_landed[cursor.slot].wait(cursor.parity);
      reorder_x(shared.stages[cursor.slot], work.tokens.count);
    }
    shared.full[cursor.slot].arrive();
  }

  // Brings a tile's first weights into L2, which may come before await_inputs. More is slower.
  DEVICE void prefetch(const Work& work) const {
    if (work.first_stage >= work.end_stage) return;
    const W& weight = operands.weight;
    const Corner at = work.corner<C>(work.first_stage);
    const int row = at.row + threadIdx.x;
    if (W::Scale::kHasGroups && threadIdx.x < C::kRows && row < weight.rows &&
        at.column < weight.depth()) {
      const i64 index = weight.scale_index(0, row, at.column);
      prefetch_line(weight.scales.values + index);
      if constexpr (W::kHasZeroPoints) prefetch_line(weight.zeros.codes + index);
    }
    if constexpr (kHopper) {
      if (threadIdx.x == C::kThreads - 1)
        operands.codes_map.prefetch_box(byte_of(at.column), at.row, 0);
    }
  }

  DEVICE void run(int warp, Work first) const {
    if (warp >= kWarps) return;
    typename C::Cursor cursor;
    int turn = 0;
    each_tile<C>(first, tokens, shape, [&](const Work& work) {
#pragma unroll 1
      for (int stage = work.first_stage; stage < work.end_stage; ++stage) {
        if (turn == warp) fill(cursor, work, stage);
        cursor.advance();
        turn = turn + 1 == kWarps ? 0 : turn + 1;
      }
    });
  }
};

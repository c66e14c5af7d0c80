// The tiles of tiled.cu: their sizes, their place in shared memory, and the order of the work.
//
// "Outputs" run along a row of y, and "depth" along a row of x. They are N and K in x W^T, and
// change places in x W.
#pragma once

#include <common/ptx/async_copy.cuh>
#include <matmul/experts.cuh>
#include <matmul/weights.cuh>

constexpr bool kHopper = CQ_ARCH == 90;  // has wgmma and TMA
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarp;
constexpr int kChunkBytes = 16;
constexpr int kSlabBytes = 128;  // of each token: two blocks, and the span of the swizzle
constexpr int kSlabDepth = 2 * kBlock;

// Where a chunk lies among rows of kRowBytes, so that eight rows never share a bank. TMA and wgmma
// know this layout as their swizzle.
template <int kRowBytes>
DEVICE u32 swizzled(u32 row, u32 chunk) {
  const u32 line = row * kRowBytes / kSlabBytes;
  return row * kRowBytes + (chunk ^ line % (kRowBytes / kChunkBytes)) * kChunkBytes;
}

template <class T, int kTokenCount, int kGroupCount, int kTileCount, int kBlockCount,
          int kStageCount, int kResidentCount, bool kIsTransposed>
struct Tiling {
  using Value = T;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kGroups = kGroupCount;       // warpgroups that multiply
  static constexpr int kTiles = kTileCount;         // of 16 outputs, for each of their warps
  static constexpr int kBlocks = kBlockCount;       // the depth of a stage, in units of 32
  static constexpr int kStages = kStageCount;       // in the ring
  static constexpr int kResident = kResidentCount;  // blocks on a multiprocessor
  static constexpr bool kTransposed = kIsTransposed;
  static_assert(!kTransposed || kTiles == 2, "a warp takes one block of W's columns");

  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kRun = 2 * kTiles;  // consecutive outputs that a lane holds
  static constexpr int kOutputs = kWarps * 8 * kRun;
  static constexpr int kDepth = kBlocks * kBlock;
  static constexpr int kSlabs = kDepth / kSlabDepth;

  // The piece of W in a stage, as it is stored.
  static constexpr int kRows = kTransposed ? kDepth : kOutputs;
  static constexpr int kRowBlocks = kTransposed ? kOutputs / kBlock : kBlocks;
  static constexpr int kRowBytes = kRowBlocks * kBlockBytes;

  struct alignas(1024) Stage {
    u8 x[kSlabs][kTokens * kSlabBytes];
    u8 codes[kRows * kRowBytes];
  };

  struct alignas(16) StageScales {
    static constexpr int kPitch = kRows + 8;  // spreads a warp's stores over the banks

    u16 factors[kRowBlocks * kPitch];
    Scaling scaling;

    // The factors that a lane needs for a step lie together. Transposed, lane t wants those of
    // rows 2t and 2t + 1 in every eight.
    DEVICE static u32 place(u32 row, u32 block) {
      const u32 by_lane = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
      return block * kPitch + (kTransposed ? by_lane : row);
    }
  };

  struct Shared {
    Stage stages[kStages];
    StageScales scales[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  // A place in the ring of stages.
  struct Cursor {
    int slot = 0;
    u32 parity = 0;

    DEVICE void advance() {
      if (++slot == kStages) {
        slot = 0;
        parity ^= 1;
      }
    }
  };
};

// Which tokens a tile takes, and their rows in x and y.
struct AllTokens {
  static constexpr bool kRouted = false;

  int tokens;

  DEVICE int tile_count(int width) const { return (u32(tokens) + width - 1) / width; }
  DEVICE TokenTile tile(int index, int width) const {
    return {0, index * width, min(width, tokens - index * width)};
  }
  DEVICE bool is_skipped(const TokenTile&) const { return false; }
  DEVICE int y_row(int position) const { return position; }
  DEVICE int x_row(int y_row) const { return y_row; }
};

// As sort_pairs leaves them.
struct SortedTokens {
  static constexpr bool kRouted = true;

  const int* order;
  const TokenTile* tiles;
  const int* count;
  Divider slots;  // that share a row of x
  int experts;

  DEVICE int tile_count(int) const { return *count; }
  DEVICE TokenTile tile(int index, int) const { return tiles[index]; }
  DEVICE bool is_skipped(const TokenTile& tile) const { return tile.expert == experts; }
  DEVICE int y_row(int position) const { return order[position]; }
  DEVICE int x_row(int y_row) const { return slots.quotient(y_row); }
};

struct TiledShape {
  int outputs;
  int depth;           // the length of a row of x: a multiple of 8, padded with zeros
  int splits;          // blocks of a cluster, which share a tile and divide its depth
  int band;            // token tiles that sweep over W together, and stay in L2 meanwhile
  int prefetch_bytes;  // of each row of W, while the kernel before this one drains
};

struct Work {
  TokenTile tokens;
  bool is_skipped;
  int first_output;
  int first_stage;
  int end_stage;
};

// Blocks stay, and take tiles in turn. Loaders and multipliers each go through the same list.
template <class C, class Tokens>
struct Schedule {
  const Tokens& tokens;
  const TiledShape& shape;
  u32 token_tiles = tokens.tile_count(C::kTokens);
  u32 index = blockIdx.x / shape.splits;

  DEVICE bool next(Work& work) {
    const u32 output_tiles = (u32(shape.outputs) + C::kOutputs - 1) / C::kOutputs;
    if (index >= token_tiles * output_tiles) return false;
    const u32 band_start = index / (shape.band * output_tiles) * shape.band;
    const u32 band = min(u32(shape.band), token_tiles - band_start);
    const u32 within = index - band_start * output_tiles;
    work.tokens = tokens.tile(band_start + within % band, C::kTokens);
    work.is_skipped = tokens.is_skipped(work.tokens);
    work.first_output = within / band * C::kOutputs;

    const u32 stages = work.is_skipped ? 0 : (u32(shape.depth) + C::kDepth - 1) / C::kDepth;
    const u32 rank = blockIdx.x % shape.splits;
    work.first_stage = stages * rank / shape.splits;
    work.end_stage = stages * (rank + 1) / shape.splits;
    index += gridDim.x / shape.splits;
    return true;
  }
};

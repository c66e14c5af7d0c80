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

// How weights get from shared memory into registers. See readers.cuh.
enum Reading {
  kBytes,    // x W^T, with x as it is
  kWords,    // x W^T, for fewer instructions a weight, but x must be reordered
  kColumns,  // x W
};

template <class T, int kTokenCount, int kGroupCount, int kTileCount, int kBlockCount,
          int kStageCount, int kResidentCount, Reading kHow, int kSharerCount>
struct Tiling {
  using Value = T;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kGroups = kGroupCount;       // warpgroups that multiply
  static constexpr int kTiles = kTileCount;         // of 16 outputs, for each of their warps
  static constexpr int kBlocks = kBlockCount;       // the depth of a stage, in units of 32
  static constexpr int kStages = kStageCount;       // in the ring
  static constexpr int kResident = kResidentCount;  // blocks on a multiprocessor
  static constexpr Reading kReading = kHow;
  static constexpr int kSharers = kSharerCount;  // blocks of a cluster, which load x for each other
  static constexpr bool kTransposed = kReading == kColumns;

  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kRun = 2 * kTiles;  // consecutive outputs that a lane holds
  static constexpr int kOutputs = kWarps * 8 * kRun;
  static constexpr int kDepth = kBlocks * kBlock;
  static constexpr int kSlabs = kDepth / kSlabDepth;
  static constexpr int kBoxTokens = kTokens % 64 ? kTokens : 64;  // copied at once

  // The piece of W in a stage, as it is stored.
  static constexpr int kRows = kTransposed ? kDepth : kOutputs;
  static constexpr int kRowBlocks = kTransposed ? kOutputs / kBlock : kBlocks;
  static constexpr int kRowBytes = kRowBlocks * kBlockBytes;

  struct alignas(1024) Stage {
    u8 x[kSlabs][kTokens * kSlabBytes];
    u8 codes[kRows * kRowBytes];
  };

  struct alignas(16) StageScales {
    static constexpr int kPitch = kRows + 16;  // spreads a warp's loads over the banks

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
    Barrier x_landed[kStages];  // if it is still to be reordered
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

// Which tokens a tile takes, by their rows in x, and their rows in y.
struct AllTokens {
  static constexpr bool kRouted = false;

  int tokens;

  DEVICE int tile_count(int width) const { return (u32(tokens) + width - 1) / width; }
  DEVICE TokenTile tile(int index, int width) const {
    return {0, index * width, min(width, tokens - index * width)};
  }
  DEVICE bool is_skipped(const TokenTile&) const { return false; }
  DEVICE int y_row(int position) const { return position; }
};

// As sort_rows leaves them.
struct SortedTokens {
  static constexpr bool kRouted = true;

  const int* order;  // null leaves y sorted too
  const TokenTile* tiles;
  const int* count;
  int experts;

  DEVICE int tile_count(int) const { return uniform(*count); }
  DEVICE TokenTile tile(int index, int) const {
    const TokenTile found = tiles[index];
    return {uniform(found.expert), uniform(found.first), uniform(found.count)};
  }
  DEVICE bool is_skipped(const TokenTile& tile) const { return tile.expert == experts; }
  DEVICE int y_row(int position) const { return order ? order[position] : position; }
};

// Tiles of tokens that sweep over W together, and stay in L2 meanwhile.
constexpr u32 kBand = 4;

struct TiledShape {
  int outputs;
  int depth;           // the length of a row of x: a multiple of 8, padded with zeros
  int split_stages;    // that one block takes, if the blocks of a cluster divide the depth
  Divider band_tiles;  // in a whole band
  int output_tiles;    // for a cluster each
  bool reads_once;     // each cache line of W, within two stages
};

// One block's part of a tile. Clusters lie along the grid's x, stay, and take tiles in turn.
struct Work {
  TokenTile tokens;  // none, past the last tile
  int first_output;
  int first_stage;
  int end_stage;

  template <class C, class Tokens>
  DEVICE static Work at(u32 index, const Tokens& tokens, const TiledShape& shape) {
    const u32 token_tiles = tokens.tile_count(C::kTokens);
    if (index >= token_tiles * shape.output_tiles) return {};
    const u32 band_start = u32(shape.band_tiles.quotient(index)) * kBand;
    const u32 band = min(kBand, token_tiles - band_start);
    const u32 within = index - band_start * shape.output_tiles;
    const u32 sharer = C::kSharers > 1 ? blockIdx.x : 0;

    Work work;
    work.tokens = tokens.tile(band_start + within % band, C::kTokens);
    work.first_output = (within / band * C::kSharers + sharer) * C::kOutputs;
    const int stages =
        tokens.is_skipped(work.tokens) ? 0 : (u32(shape.depth) + C::kDepth - 1) / C::kDepth;
    work.first_stage = C::kSharers > 1 || Tokens::kRouted ? 0 : blockIdx.x * shape.split_stages;
    work.end_stage = min(work.first_stage + shape.split_stages, stages);
    return work;
  }
};

// Loaders and multipliers each go through the same tiles. `work` is the first.
template <class C, class Tokens, class Visit>
DEVICE void each_tile(Work work, const Tokens& tokens, const TiledShape& shape, Visit visit) {
  for (u32 index = blockIdx.y; work.tokens.count > 0;) {
    visit(work);
    index += gridDim.y;
    work = Work::at<C>(index, tokens, shape);
  }
}

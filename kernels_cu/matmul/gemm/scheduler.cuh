// The tile scheduler of gemm.cu. Clusters are persistent: cluster c takes the tiles c,
// c + gridDim.y, c + 2 gridDim.y and so on.
#pragma once

#include <matmul/experts/indices.cuh>

// A source of tokens, the kernel's `Tokens` parameter, says which rows of x each tile takes, and to
// which row of y each goes. kRouted says whether tokens are routed to experts, as in a grouped
// GEMM. A "skipped" tile holds tokens whose index names no expert, and multiplies nothing.
//
// AllTokens is the source for a single weight matrix.
struct AllTokens {
  static constexpr bool kRouted = false;

  int m;

  DEVICE int tile_count(int block_m) const { return (u32(m) + block_m - 1) / block_m; }
  DEVICE TokenTile tile(int index, int block_m) const {
    return {0, index * block_m, min(block_m, m - index * block_m)};
  }
  DEVICE bool is_skipped(const TokenTile&) const { return false; }
  DEVICE int y_row(int position) const { return position; }
};

// The source of tokens for experts, from the results of experts/sort.cu.
struct SortedTokens {
  static constexpr bool kRouted = true;

  const int* order;  // the row of y for each sorted row of x; if null, y stays sorted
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

struct GemmShape {
  int n;
  int k;                   // x is padded with zeros, if need be, to make this a multiple of 8
  int k_blocks_per_split;  // all of them, without split-K
  // This many tiles along M sweep over all of N together, so their rows of x stay in L2, and each
  // tile of W is read for all of them at about the same time.
  u32 raster_group;
  Divider raster_group_tiles;  // divides by raster_group * n_tiles
  int n_tiles;                 // with multicast, a cluster's two tiles count as one
  bool evict_first;            // W is read only once, so L2 may evict it before x
  float* partials;             // for split-K without clusters: see sum_splits.cu
};

// Where one K block's part of W starts, by the rows and columns in which W is stored.
struct TileOrigin {
  int expert;
  int row;
  int column;
};

// One CTA's job: a tile, and its share of that tile's K blocks.
struct Work {
  TokenTile tokens;  // empty past the last tile
  int first_channel;
  int first_k_block;
  int end_k_block;

  template <class C, class Tokens>
  DEVICE static Work at(u32 index, const Tokens& tokens, const GemmShape& shape) {
    const u32 m_tiles = tokens.tile_count(C::kBlockM);
    if (index >= m_tiles * shape.n_tiles) return {};
    const u32 group_start = u32(shape.raster_group_tiles.quotient(index)) * shape.raster_group;
    const u32 group_m_tiles = min(shape.raster_group, m_tiles - group_start);
    const u32 within = index - group_start * shape.n_tiles;
    const u32 cta_rank = C::kMulticast > 1 ? blockIdx.x : 0;

    Work work;
    work.tokens = tokens.tile(group_start + within % group_m_tiles, C::kBlockM);
    work.first_channel = (within / group_m_tiles * C::kMulticast + cta_rank) * C::kBlockN;
    const int k_blocks =
        tokens.is_skipped(work.tokens) ? 0 : (u32(shape.k) + C::kBlockK - 1) / C::kBlockK;
    work.first_k_block =
        C::kMulticast > 1 || Tokens::kRouted ? 0 : blockIdx.x * shape.k_blocks_per_split;
    work.end_k_block = min(work.first_k_block + shape.k_blocks_per_split, k_blocks);
    return work;
  }

  template <class C>
  DEVICE TileOrigin origin(int k_block) const {
    const int k = k_block * C::kBlockK;
    return {tokens.expert, C::kTransposed ? k : first_channel, C::kTransposed ? first_channel : k};
  }
};

// Calls visit(work) for each of the CTA's tiles, starting with `work`. The producer and the
// consumers each run this loop, and so see the same tiles.
template <class C, class Tokens, class Visit>
DEVICE void each_tile(Work work, const Tokens& tokens, const GemmShape& shape, Visit visit) {
  for (u32 index = blockIdx.y; work.tokens.count > 0;) {
    visit(work);
    index += gridDim.y;
    work = Work::at<C>(index, tokens, shape);
  }
}

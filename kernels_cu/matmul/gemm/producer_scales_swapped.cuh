// How a producer warp loads the scales of mainloop_swapped.cuh.
//
// A token's scales are contiguous along K, so a load for a single K block would touch a cache line
// for each token. Instead the warp that fills every fourth K block loads the scales of all four.
// They outlive that stage, so they go round C::Shared::scales at their own pace. Each entry serves
// at least one K block, so the one that is overwritten is at least as old as the stage.
//
// x's scales come by TMA if their rows are aligned to 16 bytes. Otherwise they come by cp.async,
// which competes with wgmma for the L1's data path, and costs a large GEMM about 15%.
//
// Threads:  lane 4g + t takes K block t of the four, and token g of every eight.
#pragma once

#include <matmul/gemm/config.cuh>
#include <matmul/gemm/scheduler.cuh>

template <class C>
struct SwappedScaleLoader {
  using W = typename C::Weight;

  const Work& work;
  int first_k_block;
  int k_block = first_k_block + lane_index() % kScaleKBlocks;  // this lane's
  u32 weight_scale;

  DEVICE bool is_loading() const {
    return first_k_block % kScaleKBlocks == 0 && k_block < work.end_k_block;
  }

  // W's scales pass through a register, so they are fetched before the wait for an empty stage.
  DEVICE void fetch(const W& weight) {
    if constexpr (W::Scale::kHasGroups) {
      const TileOrigin at = work.origin<C>(k_block);
      const int row = min(at.row + lane_index() / kScaleKBlocks % 2, weight.rows - 1);
      if (is_loading())
        weight_scale = weight.scales.values[weight.scale_index(at.expert, row, at.column)];
    }
  }

  // Tokens past the tile's last keep stale scales, as they keep stale codes.
  template <class Operands>
  DEVICE void write(typename C::StageScales& target, const Operands& operands,
                    Barrier& full) const {
    if (!is_loading()) return;
    const int g = lane_index() / kScaleKBlocks, t = lane_index() % kScaleKBlocks;
    if constexpr (C::Input::kHasGroups) {
      if (!operands.x_scales.is_valid) {
        const float* source = operands.x.scale_address(work.tokens.first, k_block * C::kBlockK, g);
#pragma unroll 2
        for (int token = g; token < work.tokens.count; token += 8) {
          copy_async_bytes<sizeof(float)>(&target.tokens[token][t], source);
          source += 8 * operands.x.scales_per_row;
        }
        tie_copies_to(full);
      } else if (lane_index() == 0) {
#pragma unroll 1
        for (int token = 0; token < work.tokens.count; token += C::kBoxM) {
          expect_bytes(full, C::kBoxM * sizeof(target.tokens[0]));
          operands.x_scales.map.copy_box(target.tokens[token], first_k_block,
                                         work.tokens.first + token, 0, full);
        }
      }
    }
    if constexpr (W::Scale::kHasGroups) {
      if (g < 2) target.weights[t][g] = W::Scale::Encoding::decode(weight_scale);
    }
  }
};

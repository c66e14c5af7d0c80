// The tiles of tiled.cu: their sizes, and their place in shared memory.
//
// "Outputs" run along a row of y, and "depth" along a row of x. They are N and K in x W^T, and
// change places in x W. A stage is a stretch of the depth, made of steps of 32: two MMAs each.
#pragma once

#include <common/ptx/async_copy.cuh>
#include <matmul/formats/weight.cuh>
#include <matmul/mma/mma.cuh>

constexpr int kGroupWarps = 4;  // in a warpgroup
constexpr int kGroupThreads = kGroupWarps * kWarp;
constexpr int kStepDepth = 32;
constexpr int kSlabBytes = 128;  // of each token: two steps, and the width of the swizzle
constexpr int kSlabDepth = 2 * kStepDepth;

// Where a chunk lies among rows of kRowBytes, so that eight rows never share a bank. TMA and wgmma
// know this layout as their swizzle.
template <int kRowBytes>
DEVICE u32 swizzled(u32 row, u32 chunk) {
  const u32 line = row * kRowBytes / kSlabBytes;
  return row * kRowBytes + (chunk ^ line % (kRowBytes / kChunkBytes)) * kChunkBytes;
}

// How weights get from shared memory into registers. See readers.cuh.
enum Reading {
  kPlainX,      // x W^T
  kReorderedX,  // x W^T, for fewer instructions a weight, after the loader has reordered x
  kColumns,     // x W
};

template <class M, class W, int kTokenCount, int kGroupCount, int kTileCount, int kStepCount,
          int kStageCount, int kResidentCount, Reading kHow, int kSharerCount>
struct Tiling {
  using Instruction = M;
  using Weight = W;
  using Decode = Dequantizer<W, typename M::Operand>;
  using Factor = typename Decode::Factor;

  static constexpr int kTokens = kTokenCount;
  static constexpr int kGroups = kGroupCount;       // warpgroups that multiply
  static constexpr int kTiles = kTileCount;         // of 16 outputs, for each of their warps
  static constexpr int kSteps = kStepCount;         // in a stage
  static constexpr int kStages = kStageCount;       // in the ring
  static constexpr int kResident = kResidentCount;  // blocks on a multiprocessor
  static constexpr Reading kReading = kHow;
  static constexpr int kSharers = kSharerCount;  // blocks of a cluster, which load x for each other
  static constexpr bool kTransposed = kReading == kColumns;

  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kRun = 2 * kTiles;  // consecutive outputs that a lane holds
  static constexpr int kOutputs = kWarps * kTiles * kTileRows;
  static constexpr int kDepth = kSteps * kStepDepth;
  static constexpr int kSlabs = kDepth / kSlabDepth;
  static constexpr int kBoxTokens = kTokens % 64 ? kTokens : 64;  // copied at once

  // The piece of W in a stage, as it is stored.
  static constexpr int kRows = kTransposed ? kDepth : kOutputs;
  static constexpr int kRowValues = kTransposed ? kOutputs : kDepth;
  static constexpr int kRowChunks = kRowValues / W::kChunkValues;
  static constexpr int kRowBytes = kRowChunks * kChunkBytes;
  static constexpr int kSpan = W::kSpan < kRowValues ? W::kSpan : kRowValues;
  static constexpr int kRowSpans = kRowValues / kSpan;

  struct alignas(1024) Stage {
    u8 x[kSlabs][kTokens * kSlabBytes];
    u8 codes[kRows * kRowBytes];
  };

  // The PairScales of a stage, as a plane of factors and perhaps one of zeros.
  struct alignas(16) StageScales {
    static constexpr int kPitch = kRows + (kSpan == 16 ? 8 : 16);  // against bank conflicts
    static constexpr int kPlane = kRowSpans * kPitch;

    u16 planes[W::Scale::kHasGroups ? (1 + W::kHasZeroPoints) * kPlane : 8];
    Scaling scaling;

    // In bytes. What a lane needs for a step lies together: transposed, lane t wants rows 2t and
    // 2t + 1 of every eight.
    DEVICE static u32 place(u32 row, u32 span) {
      const u32 by_lane = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
      return (span * kPitch + (kTransposed ? by_lane : row)) * sizeof(u16);
    }

    template <class Pairs>
    DEVICE Pairs& at(int plane, u32 place) const {
      return *(Pairs*)(reinterpret_cast<const u8*>(planes + plane * kPlane) + place);
    }

    // Of an even row and the next.
    DEVICE void write(u32 place, PairScales scales) {
      at<u32>(0, place) = scales.factors;
      if constexpr (W::kHasZeroPoints) at<u32>(1, place) = scales.zeros;
    }

    template <int kCount>
    DEVICE void read(PairScales* scales, u32 place) const {
      Words<kCount> factors{}, zeros{};
      if constexpr (W::Scale::kHasGroups) factors = at<Words<kCount>>(0, place);
      if constexpr (W::kHasZeroPoints) zeros = at<Words<kCount>>(1, place);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scales[i] = {factors.word[i], zeros.word[i]};
      }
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

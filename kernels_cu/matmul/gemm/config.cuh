// The compile-time configuration of gemm.cu: tile sizes, and the layout of shared memory.
//
// M counts tokens (rows of x and y), N counts output channels (columns of y), and K is the
// reduction axis. W is stored as [N, K] for x W^T, and as [K, N] for x W. Its "rows" and "columns"
// are always those in which it is stored.
//   tile      kBlockM tokens by kBlockN channels of y, which one CTA computes
//   K block   kBlockK of the reduction, made of kSteps K steps of 32
//   stage     one buffer of the ring in shared memory, which holds x and W for one K block
//   chunk     16 bytes of a row
//   slab      128 bytes of each row of a stage, which is the widest that TMA and wgmma can swizzle
//   MMA tile  16 channels by 8 tokens, since W is the MMA's A operand (mma/mma.cuh). `n_tile` and
//             `m_tile` index these along N and M. "Lane 4g + t" has g = lane / 4 and t = lane % 4
//   code      the stored bits of one quantized value (formats/decoders.cuh)
//   span      the consecutive weights of a row for which one scale is fetched (formats/scales.cuh)
//   factor    a scale converted to the MMA's 16-bit type (formats/factors.cuh)
//   A8        8-bit activations, as in W4A8 and W8A8
//
// These helpers come from common/:
//   Words<n>      n 32-bit registers, loaded and stored as one vector
//   kVector       8, the number of 16-bit values in 16 bytes
//   Divider       division by a launch constant, as a multiplication and a shift
//   pin(value)    a compiler barrier: the value is computed before this point, and used after it
//   exact_mul     float32 multiplication that keeps subnormals; likewise exact_add and exact_fma
//   await_inputs  waits for the previous kernel, under programmatic dependent launch (PDL)
#pragma once

#include <common/ptx/async_copy.cuh>
#include <matmul/gemm/stage_scales.cuh>
#include <matmul/mma/mma.cuh>

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarp;
constexpr int kStepK = 32;

// Returns `value`, through a shuffle that the compiler cannot see into. The value is then computed
// exactly here and kept in a register. Otherwise the compiler may recompute it at every use, or
// hoist it above the main loop, where it takes a register that the accumulators need.
DEVICE u32 kept_in_register(u32 value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

// How the consumers get weights from shared memory to the tensor cores. See readers.cuh.
enum ReadMode {
  kInOrder,      // x W^T, with x as it is stored
  kReorderedX,   // x W^T, with x permuted by the producer, which makes decoding cheaper
  kTransposedW,  // x W
  kSwapped,      // x W^T in W8A8, where wgmma reads W from shared memory: see mainloop_swapped.cuh
};

template <class MmaType, class X, class W, int kM, int kConsumerCount, int kMmaTileCount,
          int kStepCount, int kStageCount, int kCtaCount, ReadMode kMode, int kMulticastCount,
          bool kIsInvariant, int kResultRowByteCount>
struct GemmConfig {
  using MmaOp = MmaType;
  using Weight = W;
  using Input = X;
  // W4A8 or W8A8, on the 8-bit tensor cores.
  static constexpr bool kIsA8 = X::kValueBytes == 1;
  // FP8 partial sums are promoted to float32 after each K block: see mainloop_a8.cuh.
  static constexpr bool kPromotes = kIsA8 && !kSame<typename W::Element, Int8>;
  // Batch invariance: a token's result must have the same bits in any batch, so the order of
  // accumulation must not depend on the tile size. See mainloop.cuh.
  static constexpr bool kInvariant = kIsInvariant;

  static constexpr int kBlockM = kM;
  static constexpr int kConsumers = kConsumerCount;  // warpgroups
  static constexpr int kMmaTilesN = kMmaTileCount;   // per warp; with kSwapped, per CTA
  static constexpr int kSteps = kStepCount;          // in a K block
  static constexpr int kStages = kStageCount;        // in the ring
  static constexpr int kCtasPerSm = kCtaCount;
  static constexpr ReadMode kReadMode = kMode;
  static constexpr int kMulticast = kMulticastCount;  // CTAs that share a tile of x: 1 or 2
  static constexpr bool kTransposed = kReadMode == kTransposedW;

  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  // Only sm_90 can move registers from the producer to the consumers. Elsewhere a producer would
  // leave too few for the largest tiles, so their consumers take turns to load: see k_loop.cuh.
  static constexpr bool kHasProducer = kHopper || kBlockM < 128;
  static constexpr int kThreads = (kConsumers + kHasProducer) * kWarpgroupThreads;
  static constexpr int kLaneChannels = 2 * kMmaTilesN;  // consecutive channels that a lane holds
  static constexpr int kBlockN =
      (kReadMode == kSwapped ? 1 : kConsumerWarps) * kMmaTilesN * kMmaRows;
  static constexpr int kBlockK = kSteps * kStepK;
  static constexpr int kSlabK = kSlabBytes / X::kValueBytes;
  static constexpr int kSlabs = kBlockK / kSlabK;
  static constexpr int kBoxM = kBlockM % 64 ? kBlockM : 64;  // tokens in one TMA box

  // The part of W in one stage, by the rows and columns in which W is stored.
  static constexpr int kWeightRows = kTransposed ? kBlockK : kBlockN;
  static constexpr int kWeightColumns = kTransposed ? kBlockN : kBlockK;
  static constexpr int kRowChunks = kWeightColumns / W::kChunkValues;
  static constexpr int kRowBytes = kRowChunks * kChunkBytes;
  static constexpr int kSpan = W::kSpan < kWeightColumns ? W::kSpan : kWeightColumns;
  static constexpr int kRowSpans = kWeightColumns / kSpan;

  struct alignas(1024) Stage {
    u8 x[kSlabs][kBlockM * kSlabBytes];
    u8 codes[kWeightRows * kRowBytes];
  };

  using ScalesA8 = typename Choose<kReadMode == kSwapped, SwappedScales<Input, kBlockM>,
                                   PromotionScales<Input, W, kBlockM, kWeightRows>>::Type;
  using Planes = FactorScales<W, kWeightRows, kRowSpans, kTransposed>;
  using ScalesA16 = typename Choose<
      (W::kHighBits > 0),
      WithHighBits<Planes, kWeightRows, kWeightColumns * W::kHighBits / 8, kLaneChannels>,
      Planes>::Type;
  using StageScales = typename Choose<kIsA8, ScalesA8, ScalesA16>::Type;

  // The bytes of y for one token of a tile, or 0 without buffered_stores.cuh.
  static constexpr int kResultRowBytes = kResultRowByteCount;
  static constexpr bool kBuffersStores = kResultRowBytes > 0;
  static constexpr int kResultSlabs = kResultRowBytes / kSlabBytes;

  struct Ring {
    Stage stages[kStages];
    StageScales scales[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
    Barrier x_landed[kStages];  // for kReorderedX: x has arrived, and can be permuted
    Barrier partials_landed;    // for split-K: the other CTAs' partial sums have arrived
  };

  struct RingAndResults : Ring {
    alignas(1024) u8 results[kBuffersStores ? kResultSlabs : 1][kBlockM * kSlabBytes];
    Barrier results_full;
    Barrier results_empty;
  };

  using Shared = typename Choose<kBuffersStores, RingAndResults, Ring>::Type;

  // A warp's position in the ring, and the mbarrier phase bit, which flips at each wraparound.
  struct PipelineState {
    int stage = 0;
    u32 phase = 0;
    int scales = 0;      // with kSwapped, the index in `scales`: see producer_scales_swapped.cuh
    u32 tile_phase = 0;  // of the barriers of buffered stores

    DEVICE void advance() {
      if (++stage == kStages) {
        stage = 0;
        phase ^= 1;
      }
    }

    // With kSwapped, this comes before each K block.
    DEVICE void advance_scales(u32 k_block) {
      if constexpr (kReadMode == kSwapped) {
        if (k_block % kScaleKBlocks == 0 && ++scales == kStages) scales = 0;
      }
    }
  };
};

// The Dequantizer and the Factors of a configuration. They apply only to a 16-bit x.
template <class C>
using DecodeOf = Dequantizer<typename C::Weight, typename C::MmaOp::Operand>;
template <class C>
using FactorOf = typename DecodeOf<C>::Factor;

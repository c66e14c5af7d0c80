// The producer warpgroup of gemm.cu, which fills the stages with x, weight codes and scales.
//
// Threads:  its warps take K blocks round-robin, and one warp fills a whole stage. Scales come by
//           ordinary loads, which stall the warp. Taking turns gives each warp the time of several
//           K blocks to wait for them. Where there is no such warpgroup, consumer warps call
//           `fill`.
#pragma once

#include <matmul/gemm/k_quant_stage.cuh>
#include <matmul/gemm/producer_scales_a8.cuh>
#include <matmul/gemm/producer_scales_swapped.cuh>

// For a tensor that TMA can read only if its rows happen to be aligned.
struct OptionalMap {
  TensorMap map;
  bool is_valid;
};

template <class Input, class W>
struct Operands {
  TensorMap x_map;  // the maps are for TMA, and unused before sm_90
  // A shorter box for the last tokens of x, since TMA is slow to zero-fill rows outside a tensor.
  // A grouped GEMM does not use it, since the host cannot know the length of a tile.
  TensorMap x_tail_map;
  TensorMap codes_map;
  typename Choose<Input::kHasGroups, OptionalMap, Nothing>::Type x_scales;  // for kSwapped
  Input x;
  W weight;

  template <bool kRouted>
  DEVICE void prefetch_maps() const {
    codes_map.prefetch();
    x_map.prefetch();
    if constexpr (!kRouted) x_tail_map.prefetch();
    if constexpr (Input::kHasGroups) {
      if (x_scales.is_valid) x_scales.map.prefetch();
    }
  }
};

// kRouted is for a grouped GEMM.
template <class C, bool kRouted>
struct Producer {
  using Input = typename C::Input;
  using W = typename C::Weight;
  using Stage = typename C::Stage;

  // With buffered stores, the last warp has that job.
  static constexpr int kWarps = kWarpgroupWarps - C::kBuffersStores;
  // An mbarrier tells its phases apart by one bit, so a warp must not get two phases ahead of it.
  // That could happen with more warps than stages.
  static constexpr int kActiveWarps = C::kStages < kWarps ? C::kStages : kWarps;

  // K blocks to prefetch at launch. More than one was slower, except for kSwapped tiles of up to
  // 128 tokens with one CTA per SM.
  static constexpr int kPrefetchedKBlocks =
      C::kReadMode == kSwapped && C::kBlockM <= 128 && C::kCtasPerSm == 1 ? 6 : 1;

  // An unrolled copy takes registers: for its address, and on sm_75 for its bytes.
  static constexpr int kCopyUnroll = CQ_TURING || !C::kHasProducer ? 8 : 32;

  const Operands<Input, W>& operands;
  const GemmShape& shape;
  typename C::Shared& shared;

  DEVICE static void copy_tokens(const TensorMap& map, Stage& target, const Work& work, int k_block,
                                 int first_token, Barrier& landed) {
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      map.copy_box<C::kMulticast>(target.x[slab] + first_token * kSlabBytes,
                                  k_block * C::kBlockK + slab * C::kSlabK,
                                  work.tokens.first + first_token, 0, landed);
    }
  }

  // Starts the TMA copies for one stage. Rows past the tile's last token keep stale data, which is
  // harmless because their results are never stored.
  DEVICE void copy_boxes(int stage, const Work& work, int k_block) const {
    Stage& target = shared.stages[stage];
    Barrier& landed = C::kReadMode == kReorderedX ? shared.x_landed[stage] : shared.full[stage];
    // In a grouped GEMM, the last box is copied whole, and may include the next expert's tokens.
    const int boxes = (work.tokens.count + kRouted * (C::kBoxM - 1)) / u32(C::kBoxM);
    const int in_boxes = boxes * C::kBoxM;
    expect_bytes(landed, max(in_boxes, work.tokens.count) * C::kSlabs * kSlabBytes);
    const int cta_rank = C::kMulticast > 1 ? blockIdx.x : 0;
#pragma unroll 1
    for (int box = cta_rank; box < boxes; box += C::kMulticast) {
      copy_tokens(operands.x_map, target, work, k_block, box * C::kBoxM, landed);
    }
    if (!kRouted && in_boxes < work.tokens.count && cta_rank == 0) {
      copy_tokens(operands.x_tail_map, target, work, k_block, in_boxes, landed);
    }
    if (C::kReadMode == kReorderedX) landed.arrive();

    const TileOrigin at = work.origin<C>(k_block);
    const TensorMap& map = operands.codes_map;
    Barrier& full = shared.full[stage];
    expect_bytes(full, sizeof(target.codes));
    if constexpr (!W::kIsInOrder) {
      map.copy_interleaved_box(target.codes, W::byte_of(at.column), at.row, at.expert, full,
                               shape.evict_first);
    } else if (shape.evict_first) {
      map.copy_box_once(target.codes, W::byte_of(at.column), at.row, at.expert, full);
    } else {
      map.copy_box(target.codes, W::byte_of(at.column), at.row, at.expert, full);
    }
  }

  // Without TMA: the warp copies the codes by cp.async, a chunk for each lane. The loop is
  // unrolled, so that a copy costs little more than one addition to its address.
  DEVICE void copy_codes(Stage& target, TileOrigin at) const {
    constexpr int kPassRows = kWarp / C::kRowChunks;
    const W& weight = operands.weight;
    const int own_row = lane_index() / C::kRowChunks, own_chunk = lane_index() % C::kRowChunks;
    const int chunk = u32(at.column) / W::kChunkValues + own_chunk;
    const int rows_left = chunk < weight.chunks ? weight.rows - at.row - own_row : 0;
    const Words<4>* source = weight.row_codes(at.expert, at.row + own_row) + W::stored_chunk(chunk);
    const i64 stride = i64(weight.stored_row(kPassRows)) * W::stored_chunk(weight.chunks);
#pragma unroll kCopyUnroll
    for (int row = 0; row < C::kWeightRows; row += kPassRows, source += stride) {
      copy_async(target.codes + swizzled<C::kRowBytes>(own_row + row % 8, own_chunk) +
                     row / 8 * 8 * C::kRowBytes,
                 source, row < rows_left);
    }
  }

  // Likewise for x. Rows past the tile's last token keep stale data, or get zeros.
  DEVICE void copy_x(Stage& target, TokenTile tile, int k_block) const {
    constexpr int kChunks = kSlabBytes / kChunkBytes, kPassTokens = kWarp / kChunks;
    constexpr int kBatchTokens = 16;
    const int own_token = lane_index() / kChunks, own_chunk = lane_index() % kChunks;
    const int row_chunks = u32(shape.k) / (kChunkBytes / Input::kValueBytes);
    const int chunk = k_block * C::kSlabs * kChunks + own_chunk;
    const Words<4>* source = operands.x.values + i64(tile.first + own_token) * row_chunks + chunk;
#pragma unroll 1
    for (int first = 0; first < tile.count; first += kBatchTokens) {
#pragma unroll
      for (int token = 0; token < kBatchTokens; token += kPassTokens) {
        const u32 offset = swizzled<kSlabBytes>(own_token + token, own_chunk) + first * kSlabBytes;
#pragma unroll
        for (int slab = 0; slab < C::kSlabs; ++slab) {
          const bool present =
              first + own_token + token < tile.count && chunk + slab * kChunks < row_chunks;
          copy_async(target.x[slab] + offset, source + slab * kChunks, present);
        }
        source += i64(kPassTokens) * row_chunks;
      }
    }
  }

  // Permutes a stage of x along K, into the order in which Reader<kReorderedX> decodes the weights.
  // A token has 16 vectors of 8 values, or 4 pairs:
  //
  //   before   vector 4t + s holds the values that match word s of a row's chunk t
  //   after    vector 4s + i holds pair i of those four vectors, for t = 0, 1, 2, 3
  //
  // So K step s reads vectors 4s to 4s + 3. Each lane permutes one step of one token.
  DEVICE static void reorder_x(Stage& target, int count) {
    constexpr int kMmaTilesM = C::kCtasPerSm > 1 ? 1 : 2;  // of 8 tokens each, in one iteration
    const int step = lane_index() / 8;
    const u32 from = swizzled<kSlabBytes>(lane_index() % 8, step);
    const u32 to =
        swizzled<kSlabBytes>(lane_index() % 8, step % 2 * 4) + step / 2 * sizeof(target.x[0]);
#pragma unroll 1
    for (int first = 0; first < count; first += 8 * kMmaTilesM) {
      u8* first_row = reinterpret_cast<u8*>(target.x) + first * kSlabBytes;
      Words<4> vectors[kMmaTilesM][4];
#pragma unroll
      for (int i = 0; i < 4 * kMmaTilesM; ++i) {
        const int t = i % 4;
        const u8* chunk = first_row + i / 4 * 8 * kSlabBytes + t / 2 * sizeof(target.x[0]) +
                          (from ^ t % 2 * 4 * kChunkBytes);
        vectors[i / 4][t] = *reinterpret_cast<const Words<4>*>(chunk);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * kMmaTilesM; ++i) {
        const auto pair = [&](int t) {
          return DecodeOf<C>::Codes::in_order(vectors[i / 4][t]).word[i % 4];
        };
        *reinterpret_cast<Words<4>*>(first_row + i / 4 * 8 * kSlabBytes +
                                     (to ^ i % 4 * kChunkBytes)) = {pair(0), pair(1), pair(2),
                                                                    pair(3)};
      }
    }
    fence_async_proxy();
  }

  DEVICE void start_copies(typename C::PipelineState state, const Work& work, int k_block) const {
    shared.empty[state.stage].wait(state.phase ^ 1);
    if constexpr (kHopper) {
      if (lane_index() == 0) copy_boxes(state.stage, work, k_block);
    } else {
      copy_codes(shared.stages[state.stage], work.origin<C>(k_block));
      copy_x(shared.stages[state.stage], work.tokens, k_block);
    }
    if constexpr (W::kHasHighInRows) {
      copy_high_bits<C>(shared.scales[state.stage], operands.weight, work.origin<C>(k_block));
    }
    if constexpr (!kHopper || W::kHasHighInRows) tie_copies_to(shared.full[state.stage]);
  }

  // Waits until the stage is empty, fills it, and signals the consumers.
  DEVICE void fill(typename C::PipelineState state, const Work& work, int k_block) const {
    if constexpr (C::kReadMode == kSwapped) {
      SwappedScaleLoader<C> scales{work, k_block};
      scales.fetch(operands.weight);
      start_copies(state, work, k_block);
      scales.write(shared.scales[state.scales], operands, shared.full[state.stage]);
    } else {
      start_copies(state, work, k_block);
    }
    if constexpr (W::Block::kHasHighInHeader) {
      load_run_headers<C>(shared.scales[state.stage], operands.weight, work.origin<C>(k_block));
    } else if constexpr (kIsKQuant<typename W::Element>) {
      load_headers<C>(shared.scales[state.stage], operands.weight, work.origin<C>(k_block));
    } else if constexpr (!C::kIsA8) {
      load_scales<C>(shared.scales[state.stage], operands.weight, work.origin<C>(k_block));
    } else if constexpr (C::kReadMode != kSwapped) {
      PromotionScaleLoader<C>(operands.x, operands.weight, work, k_block)
          .write(shared.scales[state.stage]);
    }
    if constexpr (C::kReadMode == kReorderedX) {
      static_assert(C::kMulticast == 1);
      if constexpr (kHopper) {
        shared.x_landed[state.stage].wait(state.phase);
      } else {
        commit_copies();
        await_copies<0>();
        __syncwarp();
      }
      reorder_x(shared.stages[state.stage], work.tokens.count);
    }
    shared.full[state.stage].arrive();
  }

  // Prefetches a tile's first weights and scales into L2. The whole CTA calls this, and may do so
  // before await_inputs.
  DEVICE void prefetch(const Work& work) const {
    if (work.first_k_block >= work.end_k_block) return;
    const W& weight = operands.weight;
    const TileOrigin at = work.origin<C>(work.first_k_block);
    const int row = at.row + threadIdx.x;
    if (W::Scale::kHasGroups && threadIdx.x < C::kWeightRows && row < weight.rows &&
        at.column < weight.columns()) {
      const i64 index = weight.scale_index(0, row, at.column);
      prefetch_line(weight.scales.values + index);
      if constexpr (W::kHasZeroPoints) prefetch_line(weight.zeros.codes + index);
    }
    if constexpr (kHopper) {
      if (threadIdx.x != C::kThreads - 1) return;
      // A box past the end of W fetches nothing.
#pragma unroll
      for (int i = 0; i < kPrefetchedKBlocks; ++i) {
        const TileOrigin next = work.origin<C>(work.first_k_block + i);
        if constexpr (W::kIsInOrder) {
          operands.codes_map.prefetch_box(W::byte_of(next.column), next.row, 0);
        } else {
          operands.codes_map.prefetch_interleaved_box(W::byte_of(next.column), next.row, 0);
        }
      }
    }
  }

  template <class Tokens>
  DEVICE void run(int warp, Work first, const Tokens& tokens) const {
    if (warp >= kActiveWarps) return;
    typename C::PipelineState state;
    // The warp that fills the next stage.
    int owner = 0;
    each_tile<C>(first, tokens, shape, [&](const Work& work) {
#pragma unroll 1
      for (int k_block = work.first_k_block; k_block < work.end_k_block; ++k_block) {
        state.advance_scales(k_block);
        if (owner == warp) fill(state, work, k_block);
        state.advance();
        owner = owner + 1 == kActiveWarps ? 0 : owner + 1;
      }
    });
  }
};

// Buffered stores for gemm.cu, on sm_90. The tensor cores idle while the consumers store a tile,
// and all SMs do that at about the same time, so the stores queue for L2. Here the consumers only
// write the tile to shared memory, and begin the next. TMA copies it to y meanwhile.
//
// Layout:   C::Shared::results is the tile of y, cut into swizzled slabs.
// Threads:  one lane of the producer warpgroup's last warp starts the copies, and waits for them.
// Needs:    one weight matrix, no split-K, and an epilogue whose only output is its `y`, with rows
//           that are multiples of 16 bytes.
#pragma once

#include <matmul/gemm/config.cuh>
#include <matmul/gemm/scheduler.cuh>

template <class C>
struct BufferedStores {
  // The bytes of y for one channel, which a gated activation halves.
  static constexpr int kChannelBytes = C::kResultRowBytes / C::kBlockN;

  typename C::Shared& shared;

  // For the consumers: calls write(store), which calls store(token, channel, values). Those two
  // count from the lane's own token and channel of the tile, and share no bit with them. They are
  // constants, so that an address costs at most one XOR.
  template <class Epilogue, class Write>
  DEVICE void fill(const Epilogue& epilogue, typename C::PipelineState& state, int own_token,
                   int own_channel, Write write) const {
    const u32 own_byte = own_channel * kChannelBytes;
    const u32 own = own_byte / kSlabBytes * sizeof(shared.results[0]) + own_byte % kChunkBytes +
                    swizzled<kSlabBytes>(own_token, own_byte % kSlabBytes / kChunkBytes);
    shared.results_empty.wait(state.tile_phase ^ 1);
    write([&](int token, int channel, const auto& values) {
      const u32 byte = channel * kChannelBytes;
      const u32 within =
          swizzled<kSlabBytes>(token % 8, byte % kSlabBytes / kChunkBytes) + byte % kChunkBytes;
      u8* target = shared.results[byte / kSlabBytes] + token / 8 * 8 * kSlabBytes + (own ^ within);
      Epilogue to_buffer = epilogue;
      to_buffer.y = reinterpret_cast<decltype(epilogue.y)>(target);
      to_buffer.store(0, 0, C::kBlockN, values);
    });
    fence_async_proxy();
    shared.results_full.arrive();
    state.tile_phase ^= 1;
  }

  // For one lane of the store warp. TMA leaves out whatever lies outside y.
  template <class Tokens>
  DEVICE void drain(const TensorMap& y_map, Work first, const Tokens& tokens,
                    const GemmShape& shape) const {
    static_assert(!Tokens::kRouted);
    u32 phase = 0;
    each_tile<C>(first, tokens, shape, [&](const Work& work) {
      shared.results_full.wait(phase);
#pragma unroll
      for (int slab = 0; slab < C::kResultSlabs; ++slab) {
        y_map.store_box(shared.results[slab],
                        work.first_channel * kChannelBytes + slab * kSlabBytes, work.tokens.first);
      }
      await_box_stores();
      shared.results_empty.arrive();
      phase ^= 1;
    });
  }
};

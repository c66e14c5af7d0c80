// Split-K within a cluster, from sm_90. Each CTA has accumulated one tile over its share of K, and
// they reduce those partial sums through distributed shared memory. Sums are added in order of rank
// and without atomics, so results are repeatable.
//
// Layout:   a thread's accumulators are cut into vectors of four, each holding its channels for one
//           or two tokens (consumer.cuh). Vector i is owned by the CTA of rank i % ranks. Every CTA
//           sends each vector to its owner, which receives them in the memory of its stages, as
//           [i / ranks, sender, thread].
// Threads:  all consumer threads. Each adds up what the same thread of every CTA has sent.
// Needs:    room in the stages for the tile's accumulators, with their vectors rounded up to a
//           multiple of the ranks.
#pragma once

#include <common/ptx/cluster.cuh>
#include <matmul/experts/indices.cuh>
#include <matmul/gemm/config.cuh>

// Lane 4g + t holds tokens 2t and 2t + 1 of every eight. This is the distance from its first token
// to its i-th.
DEVICE constexpr int token_offset(u32 i) {
  return i / 2 * kMmaColumns + i % 2;
}

DEVICE int lane_token(int i) {
  return lane_index() % 4 * 2 + token_offset(i);
}

template <class C>
struct SplitK {
  static constexpr int kThreads = C::kConsumerWarps * kWarp;
  static constexpr int kVectorTokens = 4 / C::kLaneChannels;
  static constexpr int kVectors = C::kBlockM / 4 / kVectorTokens;

  typename C::Shared& shared;
  // Computed here, or the compiler would keep every vector's address live through the main loop.
  u32 thread = kept_in_register(threadIdx.x);
  int rank = uniform(blockIdx.x);
  int ranks = uniform(gridDim.x);

  // This thread's index-th vector in the receive buffer, which reuses the stages.
  DEVICE Words<4>& inbox(int index) const {
    return reinterpret_cast<Words<4>*>(shared.stages)[index * kThreads + thread];
  }

  template <class Mainloop>
  DEVICE static Words<4> vector_of(const Mainloop& mainloop, int index) {
    Words<4> vector;
#pragma unroll
    for (int token = 0; token < kVectorTokens; ++token) {
      const int i = index * kVectorTokens + token;
      float values[C::kLaneChannels];
      mainloop.get(values, i / 2, i % 2);
#pragma unroll
      for (int j = 0; j < C::kLaneChannels; ++j) {
        vector.word[token * C::kLaneChannels + j] = bits_of(values[j]);
      }
    }
    return vector;
  }

  template <class Mainloop>
  DEVICE void send(const Mainloop& mainloop) const {
    int owner = 0;
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      Words<4>& target = inbox(index - owner + rank);
      if (owner == rank) {
        target = vector_of(mainloop, index);
      } else {
        send_to_cta(target, vector_of(mainloop, index), owner, shared.partials_landed);
      }
      owner = owner + 1 == ranks ? 0 : owner + 1;
    }
  }

  DEVICE void expect_others() const {
    const int rounds = u32(kVectors - rank + ranks - 1) / ranks;
    expect_bytes(shared.partials_landed, rounds * (ranks - 1) * kThreads * sizeof(Words<4>));
    shared.partials_landed.arrive();
  }

  // Reduces, and calls store(token, values) for each result that this CTA owns.
  template <class Mainloop, class Store>
  DEVICE void add(const Mainloop& mainloop, Store store) const {
    // After this cluster barrier, every CTA expects its bytes, and no warp still reads the stages
    // that are about to be overwritten.
    release_shared_to_cluster();
    cluster_arrive();
    if (thread == 0) expect_others();
    __syncwarp();
    cluster_wait();
    send(mainloop);
    shared.partials_landed.wait_for_cluster();
#pragma unroll 1
    for (int first = 0; first + rank < kVectors; first += ranks) {
      float totals[kVectorTokens][C::kLaneChannels] = {};
#pragma unroll 2
      for (int sender = 0; sender < ranks; ++sender) {
        const Words<4> part = inbox(first + sender);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& total = totals[i / C::kLaneChannels][i % C::kLaneChannels];
          total = exact_add(total, float_of(part.word[i]));
        }
      }
#pragma unroll
      for (int token = 0; token < kVectorTokens; ++token) {
        store(lane_token((first + rank) * kVectorTokens + token), totals[token]);
      }
    }
  }
};

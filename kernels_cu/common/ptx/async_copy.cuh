// Asynchronous copies into shared memory: cp.async (16 bytes a thread) from sm_80, and TMA (a box
// of a tensor at a time) from sm_90. On sm_75 a copy goes through registers, and is synchronous.
#pragma once

#include <common/ptx/barrier.cuh>

// Copies 16 bytes, or writes zeros if not `present`.
DEVICE void copy_async(void* target, const void* source, bool present) {
#if CQ_TURING
  *static_cast<Words<4>*>(target) = present ? *static_cast<const Words<4>*>(source) : Words<4>{};
#else
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(source), "r"(present ? 16 : 0)
               : "memory");
#endif
}

// Copies 4, 8 or 16 bytes. Only 16 can bypass L1.
template <int kBytes>
DEVICE void copy_async_bytes(void* target, const void* source) {
  if constexpr (kBytes == 16) {
    copy_async(target, source, true);
  } else if constexpr (CQ_TURING) {
    *static_cast<Words<kBytes / 4>*>(target) = *static_cast<const Words<kBytes / 4>*>(source);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :
                 : "r"(shared_address(target)), "l"(source), "n"(kBytes)
                 : "memory");
  }
}

// Closes a commit group: this thread's copy_async calls since the last commit.
DEVICE void commit_copies() {
  if constexpr (!CQ_TURING) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's commit groups are still in flight.
template <int kPending>
DEVICE void await_copies() {
  if constexpr (!CQ_TURING) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Keeps the barrier's current phase open until this thread's copy_async calls have completed.
DEVICE void tie_copies_to(Barrier& barrier) {
  if constexpr (!CQ_TURING) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier))
                 : "memory");
  }
}

// Prefetches one cache line to L2. Like prefetch_to_l2, it may come before await_inputs.
DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A TMA descriptor (CUtensorMap) of a [layers, rows, columns] tensor and its box size.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  DEVICE void prefetch_box(int column, int row, int layer) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 :
                 : "l"(this), "r"(column), "r"(row), "r"(layer));
  }

  // For a descriptor made with `interleaves_halves`. A wrong count of coordinates is a fault.
  DEVICE void prefetch_interleaved_box(int column, int row, int layer) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
                 :
                 : "l"(this), "r"(column), "r"(0), "r"(row / 2), "r"(layer));
  }

  // copy_box with the evict-first L2 policy, for bytes that nothing will read again.
  DEVICE void copy_box_once(void* target, int column, int row, int layer, Barrier& barrier) const {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }"
        :
        : "r"(shared_address(target)), "l"(this), "r"(column), "r"(row), "r"(layer),
          "r"(shared_address(&barrier))
        : "memory");
  }

  // copy_box, or copy_box_once, for a box whose rows come alternately from the two halves of the
  // tensor. The descriptor must have been made with `interleaves_halves`.
  DEVICE void copy_interleaved_box(void* target, int column, int row, int layer, Barrier& barrier,
                                   bool once) const {
    u64 policy;
    if (once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(shared_address(target)), "l"(this), "r"(column), "r"(0), "r"(row / 2), "r"(layer),
          "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }

  // Copies the box that starts at these coordinates, with zeros for whatever lies outside the
  // tensor. With kCtas > 1 it is multicast to the same address and barrier in each CTA of the
  // cluster.
  template <int kCtas = 1>
  DEVICE void copy_box(void* target, int column, int row, int layer, Barrier& barrier) const {
    const u32 to = shared_address(target), on = shared_address(&barrier);
    if constexpr (kCtas == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4}], [%5];"
          :
          : "r"(to), "l"(this), "r"(column), "r"(row), "r"(layer), "r"(on)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
          :
          : "r"(to), "l"(this), "r"(column), "r"(row), "r"(layer), "r"(on),
            "h"(u16((1 << kCtas) - 1))
          : "memory");
    }
  }

  // Copies a box from shared memory to the first layer, but for whatever lies outside the tensor.
  DEVICE void store_box(const void* source, int column, int row) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(this), "r"(column), "r"(row), "r"(0), "r"(shared_address(source))
                 : "memory");
  }
};

// Waits until this thread's store_box calls have read their shared memory.
DEVICE void await_box_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// From sm_90: stores to `target` in the CTA of another rank, and completes on that CTA's `barrier`.
DEVICE void send_to_cta(Words<4>& target, Words<4> words, int rank, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 to, on;\n"
      "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 on, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [to], {%3, %4, %5, %6}, [on]; }"
      :
      : "r"(shared_address(&target)), "r"(shared_address(&barrier)), "r"(rank), "r"(words.word[0]),
        "r"(words.word[1]), "r"(words.word[2]), "r"(words.word[3])
      : "memory");
}

// Keeps the barrier's current phase open until this many bytes have arrived by TMA or send_to_cta.
DEVICE void expect_bytes(Barrier& barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;"
               :
               : "r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Makes ordinary writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() {
#if CQ_ARCH >= 90
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

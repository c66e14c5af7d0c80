// mbarriers and named barriers, for pipelines of producer and consumer warps.
#pragma once

#include <common/types.cuh>

DEVICE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Returns `variable`, with its shared address forced into a register. Otherwise the compiler
// rebuilds the address from a special register at each use, which is slow.
template <class T>
DEVICE T& with_address_in_register(T& variable) {
  return *static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(&variable), 0)));
}

// An mbarrier. A phase completes when `arrivals` threads have arrived and every copy tied to it has
// finished.
struct Barrier {
#if CQ_TURING
  // Arrivals are counted in the low half of `state`, and completed phases in the high half.
  u32 state;
  u32 expected;

  DEVICE void init(int arrivals) { state = 0, expected = arrivals; }

  // Nobody arrives for the next phase until this one is seen to be over, so two steps are safe.
  DEVICE void arrive() {
    __threadfence_block();
    if (u16(atomicAdd(&state, 1)) + 1 == expected) atomicAdd(&state, 0x10000 - expected);
  }

  DEVICE void wait(u32 parity) {
    while ((*static_cast<volatile u32*>(&state) >> 16 & 1) == parity)
      __nanosleep(20);
    __syncwarp();
    __threadfence_block();
  }
#else
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }

  // Waits for the latest phase of this parity to complete. A new barrier lets parity 1 pass.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred ended; AGAIN:\n"
#if CQ_ARCH >= 90
        "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;\n"
#endif
        "@!ended bra AGAIN; }"
        :
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
  }
#endif

  // From sm_90: arrives at the same barrier in the CTA of another rank in the cluster.
  DEVICE void arrive_in_cta(int rank) {
    asm volatile(
        "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
        :
        : "r"(shared_address(this)), "r"(rank)
        : "memory");
  }

  // From sm_90: waits for the first phase, and acquires the data that other CTAs sent with it.
  DEVICE void wait_for_cluster() {
    asm volatile(
        "{ .reg .pred ended; AGAIN:\n"
        "mbarrier.try_wait.parity.acquire.cluster.shared.b64 ended, [%0], 0;\n"
        "@!ended bra AGAIN; }"
        :
        : "r"(shared_address(this))
        : "memory");
  }
};

// Call before a cluster barrier. It releases only this CTA's shared memory, which is far cheaper
// than a fence over all memory.
DEVICE void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// Like __syncthreads, for a subset of kThreads threads that is the same at every call.
template <int kThreads>
DEVICE void named_barrier_sync() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// One-way signals on named barriers: senders do not block, and receivers wait for them. kThreads
// counts both. `signal` is 0 or 1, and must be awaited before it is sent again.
constexpr int kFirstSignalBarrier = 2;

template <int kThreads>
DEVICE void send_signal(int signal) {
  asm volatile("bar.arrive %0, %1;" ::"r"(kFirstSignalBarrier + signal), "n"(kThreads) : "memory");
}

template <int kThreads>
DEVICE void await_signal(int signal) {
  asm volatile("bar.sync %0, %1;" ::"r"(kFirstSignalBarrier + signal), "n"(kThreads) : "memory");
}

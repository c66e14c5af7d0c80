// Runs a grid as fibers, on x86-64.
#include "scheduler.h"

#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "bounds.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers and the stack pointer at `from`, and resumes `to`.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .text
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace sim {
namespace {

constexpr int kMostThreads = 1024;  // in a block
constexpr int kMostRanks = 16;
// Not a multiple of a page, or the tops of all stacks would compete for a few cache sets.
constexpr int kStackBytes = 128 * 1024 + 17 * 64;
constexpr int kSavedRegisters = 6;
constexpr int kSharedLimit = 256 * 1024;
constexpr unsigned kFlushSubnormals = 0x8040;
constexpr unsigned char kPoison = 0xFF;

struct Barrier {
  int expected = 0;
  int arrived = 0;
  unsigned generation = 0;

  void release_if_full() {
    if (arrived < expected) return;
    arrived = 0;
    ++generation;
  }

  void arrive_and_wait() {
    const unsigned mine = generation;
    ++arrived;
    progress();
    release_if_full();
    while (generation == mine) {
      yield();
    }
  }

  void leave() {
    --expected;
    release_if_full();
  }
};

struct Warp {
  Barrier barrier{kLanes};
  unsigned char lanes[2][kLanes * kLaneBytes];
};

struct Block {
  dim3 index;
  Barrier barrier;
  Warp warps[kMostThreads / kLanes];
};

// What kernels touch of the scheduler's. Only the pages that are used take memory.
struct Workspace {
  Block blocks[kMostRanks];
  alignas(16) char stacks[kMostRanks * kMostThreads][kStackBytes];
};

struct Fiber {
  void* resume;
  dim3 index;
  int thread;
  int rank;
  bool done;
};

using Entry = void (*)(void**);

std::vector<Fiber> fibers;
Workspace& workspace =
    *static_cast<Workspace*>(mmap(nullptr, sizeof(Workspace), PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Block* const blocks = workspace.blocks;
alignas(1024) unsigned char shared[kMostRanks][kSharedLimit];
Barrier cluster_barrier;
Fiber* current;
void* scheduler;
Entry entry;
void** parameters;
int ranks;
unsigned long shared_bytes;
bool progressed;
const char* error;

// A __shared__ variable is one static in C++, so the blocks of a cluster take turns to have it.
struct StaticShared {
  char* start;
  std::vector<char> saved[kMostRanks];
  int owner;

  void reset(const Region& region) {
    start = reinterpret_cast<char*>(region.start);
    std::fill_n(saved, ranks, std::vector<char>(start, start + region.bytes));
    owner = 0;
  }

  void hand_to(int rank) {
    if (rank == owner) return;
    std::copy_n(start, saved[owner].size(), saved[owner].begin());
    std::copy(saved[rank].begin(), saved[rank].end(), start);
    owner = rank;
  }
} static_shared;

void run_thread() {
  entry(parameters);
  current->done = true;
  blocks[current->rank].barrier.leave();
  cluster_barrier.leave();
  progress();
  yield();
}

void start(int number, int rank, unsigned thread) {
  Fiber& fiber = fibers[number];
  // The return address leaves the stack aligned as after a call.
  void** top = reinterpret_cast<void**>(workspace.stacks[number] + kStackBytes) - 2;
  *top = reinterpret_cast<void*>(run_thread);
  fiber.resume = top - kSavedRegisters;
  fiber.index = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
  fiber.thread = thread;
  fiber.rank = rank;
  fiber.done = false;
}

// Clusters take turns to run their threads backwards, which shows up most missing barriers.
void run_cluster(dim3 first, int threads, bool backwards) {
  const int count = ranks * threads;
  cluster_barrier = {count};
  for (int rank = 0; rank < ranks; ++rank) {
    blocks[rank].index = {first.x + rank, first.y, first.z};
    blocks[rank].barrier = {threads};
    for (Warp& warp : blocks[rank].warps) {
      warp.barrier = {kLanes};
    }
    std::memset(shared[rank], kPoison, shared_bytes);
    for (int thread = 0; thread < threads; ++thread) {
      start(rank * threads + thread, rank, thread);
    }
  }
  while (cluster_barrier.expected > 0 && !error) {
    progressed = false;
    for (int i = 0; i < count && !error; ++i) {
      current = &fibers[backwards ? count - 1 - i : i];
      threadIdx = current->index;
      blockIdx = blocks[current->rank].index;
      static_shared.hand_to(current->rank);
      if (!current->done) switch_stack(&scheduler, current->resume);
    }
    if (!progressed && !error) error = "deadlock: every thread that is left is waiting";
  }
}

}  // namespace

void fail(const char* message) {
  error = message;
  yield();
  __builtin_unreachable();
}

void yield() {
  switch_stack(&current->resume, scheduler);
}
void progress() {
  progressed = true;
}
int thread_in_block() {
  return current->thread;
}
int cluster_rank() {
  return current->rank;
}
int cluster_size() {
  return ranks;
}
unsigned char* dynamic_shared(int rank) {
  return shared[rank];
}
unsigned long dynamic_shared_bytes() {
  return shared_bytes;
}
void sync_block() {
  blocks[current->rank].barrier.arrive_and_wait();
}
void sync_cluster() {
  cluster_barrier.arrive_and_wait();
}

const unsigned char* exchange(const void* mine, int bytes) {
  Warp& warp = blocks[current->rank].warps[current->thread / kLanes];
  unsigned char* lanes = warp.lanes[warp.barrier.generation % 2];
  std::memcpy(lanes + current->thread % kLanes * kLaneBytes, mine, bytes);
  warp.barrier.arrive_and_wait();
  return lanes;
}

// Gives null, or what went wrong. `shape` is the grid, then the block. The last of the
// regions is static shared memory.
extern "C" const char* run_grid(Entry kernel, void** values, const dim3* shape, int cluster,
                                unsigned long dynamic_bytes, const Region* regions,
                                int region_count) {
  gridDim = shape[0];
  blockDim = shape[1];
  entry = kernel;
  parameters = values;
  ranks = cluster;
  shared_bytes = dynamic_bytes;
  error = nullptr;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  fibers.resize(std::max<size_t>(fibers.size(), ranks * threads));

  allow_only({reinterpret_cast<unsigned long>(&workspace), sizeof(workspace), true, "the stacks"});
  for (int rank = 0; rank < ranks; ++rank) {
    allow({reinterpret_cast<unsigned long>(shared[rank]), shared_bytes, true,
           "dynamic shared memory"});
  }
  std::for_each(regions, regions + region_count, allow);
  static_shared.reset(regions[region_count - 1]);

  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  bool backwards = false;
  for (unsigned z = 0; z < gridDim.z; ++z) {
    for (unsigned y = 0; y < gridDim.y; ++y) {
      for (unsigned x = 0; x < gridDim.x && !error; x += ranks) {
        run_cluster({x, y, z}, threads, backwards = !backwards);
      }
    }
  }
  _mm_setcsr(mode);
  return error;
}

}  // namespace sim

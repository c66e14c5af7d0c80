// Checks each load and store of a kernel, to the byte, against the memory that its launch may use.
// Kernels are built with -fsanitize=kernel-address, whose calls arrive here.
#include "bounds.h"

#include <cstdio>
#include <vector>

#include "scheduler.h"

namespace sim {
namespace {

Region threads_own;
std::vector<Region> regions;

bool holds(const Region& region, unsigned long address, unsigned long bytes) {
  return address - region.start < region.bytes && address + bytes <= region.start + region.bytes;
}

[[noreturn]] void report(unsigned long address, unsigned long bytes, bool writes) {
  const auto distance = [&](const Region& region) {
    const unsigned long end = region.start + region.bytes;
    return address < region.start ? region.start - address : address < end ? 0 : address - end;
  };
  const Region* nearest = &regions.front();
  for (const Region& region : regions) {
    if (distance(region) < distance(*nearest)) nearest = &region;
  }
  static char message[256];
  std::snprintf(message, sizeof(message), "a %s %s: %lu bytes at offset %ld of %s, which has %lu",
                writes ? "write" : "read",
                holds(*nearest, address, bytes) ? "to an input" : "out of bounds", bytes,
                long(address - nearest->start), nearest->name, nearest->bytes);
  fail(message);
}

[[gnu::noinline]] void search(unsigned long address, unsigned long bytes, bool writes) {
  for (const Region& region : regions) {
    if (holds(region, address, bytes) && (region.writable || !writes)) return;
  }
  report(address, bytes, writes);
}

inline void check(unsigned long address, unsigned long bytes, bool writes) {
  if (address - threads_own.start >= threads_own.bytes) search(address, bytes, writes);
}

}  // namespace

void allow_only(Region own) {
  threads_own = own;
  regions.clear();
}

void allow(Region region) {
  regions.push_back(region);
}

#define CHECK_ACCESSES_OF(bytes)                                         \
  extern "C" void __asan_load##bytes##_noabort(unsigned long address) {  \
    check(address, bytes, false);                                        \
  }                                                                      \
  extern "C" void __asan_store##bytes##_noabort(unsigned long address) { \
    check(address, bytes, true);                                         \
  }

CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)

extern "C" void __asan_loadN_noabort(unsigned long address, unsigned long bytes) {
  check(address, bytes, false);
}
extern "C" void __asan_storeN_noabort(unsigned long address, unsigned long bytes) {
  check(address, bytes, true);
}
extern "C" void __asan_handle_no_return() {}

// From -fsanitize=alignment, since a GPU faults where x86 forgives.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  fail("a misaligned access");
}

}  // namespace sim

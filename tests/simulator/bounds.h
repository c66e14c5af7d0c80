// The memory that a launch may use. Any other load or store ends it with an error.
#pragma once

namespace sim {

struct Region {
  unsigned long start;
  unsigned long bytes;
  bool writable;
  const char* name;
};

// Starts a launch with `own`, the threads' stacks, which most accesses go to.
void allow_only(Region own);
void allow(Region region);

}  // namespace sim

#pragma once

#include <common/types.cuh>

inline Words<4> load_with_line(const void* address) {
  return *static_cast<const Words<4>*>(address);
}

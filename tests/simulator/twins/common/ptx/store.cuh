#pragma once

#include <common/types.cuh>

inline void store_global(Words<4>* address, Words<4> words) {
  *address = words;
}

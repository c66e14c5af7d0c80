// Touches one item wherever it is told to, so that the simulator's checks can be tested.
#include <common/ptx/memory.cuh>

template <class T>
__global__ void stray(u8* array, i64 offset, bool writes) {
  T* item = reinterpret_cast<T*>((array ? array : &dynamic_shared<u8>()) + offset);
  const T value = writes ? T{} : *item;
  if (writes) *item = value;
  __shfl_sync(kAllLanes, value, 0);
}

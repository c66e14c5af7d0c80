// y[token] = the sum over its slots, in order, of routing weight times product.
//
// Layout:   products are float32 [tokens, slots, width], and y is [tokens, width].
// Threads:  one for each four columns of y; `quads` is their number in a row.
// Needs:    a width that is a multiple of 4.
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/experts/indices.cuh>

template <class T>
__global__ void sum_slots(const Words<4>* products, Indices indices, AnyFloats routing_weights,
                          T* y, int slots, Divider quads, i64 total) {
  constexpr int kBatch = 4;  // loads in flight
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int token = quads.quotient(index);
  const i64 quad = index - token * quads.divisor;
  await_inputs();
  if (index >= total) return;

  float sums[4] = {};
  for (int first = 0; first < slots; first += kBatch) {
    Words<4> values[kBatch];
    u32 weights[kBatch];
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = token * slots + min(first + i, slots - 1);
      values[i] = load_once(products + pair * quads.divisor + quad);
      weights[i] = routing_weights.load(pair);
      experts[i] = indices.expert_of(pair);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= slots || experts[i] == indices.experts) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j] =
            exact_fma(float_of(values[i].word[j]), routing_weights.convert(weights[i]), sums[j]);
      }
    }
  }
  store_run(y + index * 4, sums);
}

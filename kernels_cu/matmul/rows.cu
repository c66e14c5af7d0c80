// The small kernels round the products: summing a token's slots, and padding rows.
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>
#include <matmul/experts.cuh>

// y[token] = the sum over its slots, in order, of routing weight times product. A thread takes four
// columns; `quads` is their number in a row.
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

// Copies rows of `width` 16-bit values into rows of whole vectors, padded with zeros.
__global__ void pad_rows(const u16* x, Words<4>* padded, i64 width, Divider vectors, i64 total) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 row = vectors.quotient(index);
  const i64 column = (index - row * vectors.divisor) * kVector;
  await_inputs();
  if (index >= total) return;
  padded[index] = load_items<4>(x + row * width + column, min(width - column, i64(kVector)), false);
}

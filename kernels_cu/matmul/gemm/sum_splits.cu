// The second launch of split-K on GPUs without clusters: adds up the partial results that gemm.cu
// has left, and runs the epilogue. The order of the sum is fixed, so results are repeatable.
//
// Layout:   partial results are float32 [splits, M, pitch], where the pitch is N rounded up to a
//           multiple of 4. They include the outer scale, and the first split's include the bias.
// Threads:  each takes two adjacent channels of one token, which a gated activation needs together.
#include <common/ptx/memory.cuh>
#include <matmul/epilogue.cuh>

template <class Epilogue>
__global__ void sum_splits(const Words<2>* partials, int splits, int m, int n, Divider row_pairs,
                           Epilogue epilogue) {
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x, pairs = m * u32(row_pairs.divisor);
  const u32 token = row_pairs.quotient_of(index), channel = 2 * (index - token * row_pairs.divisor);
  await_inputs();
  if (index >= pairs || channel >= n) return;
  float totals[2] = {};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const Words<2> terms = partials[split * pairs + index];
    totals[0] = exact_add(totals[0], float_of(terms.word[0]));
    totals[1] = exact_add(totals[1], float_of(terms.word[1]));
  }
  epilogue.store(token, channel, n, totals);
}

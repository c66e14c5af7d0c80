// GEMV: y = x W^T + bias for up to 32 tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [N, K] (formats/weight.cuh), and y is [M, N].
// Threads:  a CTA takes G::kBlockN rows of W and all the tokens, where G is a GemvWarp. Its warps
//           split K (mainloop.cuh), and then each thread reduces and stores two channels of one
//           token (cta.cuh). With kStaged, x comes through shared memory (staging.cuh).
// Needs:    M up to G::kBlockM, and x and W aligned to 16 bytes.
#include <matmul/gemv/cta.cuh>

template <class G>
struct StagedShared {
  typename G::Staged::Ring rings[G::kWarps];
  CtaAccumulators<G> accum;
};

template <class G, int kCtasPerSm, bool kStaged, class Epilogue>
__global__ void __launch_bounds__(G::kWarps* kWarp, kCtasPerSm)
    gemv(typename G::Input x, typename G::Weight weight, AnyFloats bias, int m, Epilogue epilogue) {
  const int first_row = blockIdx.x * G::kBlockN;
  const RowRange rows{0, first_row, min(G::kBlockN, weight.rows - first_row)};
  // A token's row in x and in y, or -1 past M.
  const auto y_row = [&](int token) { return token < m ? token : -1; };
  const auto start = G::start(weight, rows, x, y_row);
  prefetch_rows(weight, rows, threadIdx.x, G::kWarps * kWarp);
  await_inputs();

  const auto prepare = [] {
    if (G::Decode::template prepare<G::kWarps * kWarp>()) __syncthreads();
  };
  CtaAccumulators<G>* accum;
  if constexpr (kStaged) {
    auto& shared = dynamic_shared<StagedShared<G>>();
    const typename G::Staged staging{shared.rings[threadIdx.x / kWarp], x.values, m, weight.chunks};
    accum = &shared.accum;
    accum->compute(start, weight, rows, staging, bias, prepare);
  } else {
    __shared__ CtaAccumulators<G> in_static_memory;
    accum = &in_static_memory;
    accum->compute(start, weight, rows, Unstaged{}, bias, prepare);
  }
  __syncthreads();
  accum->store(bias, epilogue, y_row, first_row, weight.rows);
}

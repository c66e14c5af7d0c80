// y = x W^T + bias for a few tokens, at the speed of reading W once.
//
// Layout:   x is [M, K], W is [N, K] (formats/weight.cuh), and y is [M, N].
// Threads:  a block takes S::kRows rows of W and all the tokens. Its warps divide K (stream.cuh),
// and
//           then a thread finishes two rows for one token. With kStaged, x comes through shared
//           memory (staging.cuh).
// Needs:    M up to S::kTokens, and x and W aligned to 16 bytes.
#include <matmul/streamed/block.cuh>

template <class S>
struct StagedShared {
  typename S::Staged::Ring rings[S::kWarps];
  BlockSums<S> sums;
};

template <class S, int kResident, bool kStaged, class Epilogue>
__global__ void __launch_bounds__(S::kWarps* kWarp, kResident)
    streamed_matmul(const Words<4>* x, typename S::Weight weight, AnyFloats bias, int tokens,
                    Epilogue epilogue) {
  const int first_row = blockIdx.x * S::kRows;
  const RowRange rows{0, first_row, min(S::kRows, weight.rows - first_row)};
  const auto start =
      S::start(weight, rows, x, [&](int token) { return token < tokens ? token : -1; });
  prefetch_rows(weight, rows, threadIdx.x, S::kWarps * kWarp);
  await_inputs();

  BlockSums<S>* sums;
  if constexpr (kStaged) {
    auto& shared = dynamic_shared<StagedShared<S>>();
    const typename S::Staged staging{shared.rings[threadIdx.x / kWarp], x, tokens, weight.chunks};
    sums = &shared.sums;
    sums->fill(start, weight, rows, staging, bias);
  } else {
    __shared__ BlockSums<S> alone;
    sums = &alone;
    sums->fill(start, weight, rows, Unstaged{}, bias);
  }
  __syncthreads();
  if (sums->token() < tokens) sums->store(bias, epilogue, sums->token(), first_row, weight.rows);
}

// The driver that passes the sink the transpose of each matrix that the source yields.
//
// Layout:   a batch of matrices, cut into patches of 128 rows by 256 bytes.
// Threads:  each transposes its 8 x 8 square in registers. The squares are then exchanged through
//           shared memory, so that 16 adjacent lanes hold 128 consecutive values of a transposed
//           row. With kReturns, the sink's values are transposed back the same way before they are
//           stored.
// Needs:    scale blocks of at most 128; with kAligned, rows and width that are multiples of 8.
#include <drivers/patch.cuh>

template <class T>
using TransposePatch = Patch<256 / sizeof(Vector<T>)>;

template <class T>
DEVICE void transpose_square(Vector<T> (&square)[kVector]) {
  Vector<T> turned[kVector];
#pragma unroll
  for (int row = 0; row < kVector; ++row) {
#pragma unroll
    for (int i = 0; i < Vector<T>::kWords; ++i) {
      if constexpr (Vector<T>::kWide) {
        turned[row].bits.word[i] = square[i].bits.word[row];
      } else {
        turned[row].bits.word[i] =
            __byte_perm(square[2 * i].bits.word[row / 2], square[2 * i + 1].bits.word[row / 2],
                        row % 2 ? kHighHalves : kLowHalves);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kVector; ++row) {
    square[row] = turned[row];
  }
}

// The transposed patch in shared memory. Fragments are XOR-swizzled to avoid bank conflicts.
template <class T>
struct TransposedPatch {
  static constexpr int kRows = TransposePatch<T>::kThreads / kSquaresDown * kVector;

  Vector<T> fragments[kRows][kSquaresDown];

  DEVICE Vector<T>& at(int row, int fragment) { return fragments[row][fragment ^ row / kVector]; }
};

// From sm_100, a source that loads two vectors would spill with two CTAs per SM.
template <class Source>
constexpr int kTransposeCtas = CQ_ARCH > 90 && sizeof(typename Source::Loaded) > 16 ? 1 : 2;

template <class Source, class Sink, bool kAligned, bool kReturns>
__global__ void __launch_bounds__(TransposePatch<typename Source::Value>::kThreads,
                                  kMinCtasPerSm<kTransposeCtas<Source>>)
    transpose(Source source, Sink sink, BatchShape shape) {
  using T = typename Source::Value;
  constexpr int kRowsAtOnce = TransposePatch<T>::kThreads / kSquaresDown;
  __shared__ TransposedPatch<T> turned;
  const TransposePatch<T> patch(shape);
  const int first_row = patch.square_column * kVector;
  await_inputs();

  auto state = sink.begin();
  Vector<T> square[kVector];
  patch.template read<kAligned>(shape, source, square);
  transpose_square(square);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    turned.at(first_row + i, patch.square_row) = square[i];
  }
  __syncthreads();

  const int fragment = threadIdx.x % kSquaresDown;
#pragma unroll 2
  for (int i = 0; i < kVector; ++i) {
    const int row = i * kRowsAtOnce + threadIdx.x / kSquaresDown;
    const Fragment at = fragment_at<kAligned>(patch.matrix * shape.width + patch.left + row,
                                              patch.top + fragment * kVector, shape.rows,
                                              patch.left + row < shape.width);
    const Piece<T> piece{turned.at(row, fragment), at};
    if constexpr (kReturns) {
      turned.at(row, fragment) = sink.decoded(state, piece, Amax{});
    } else {
      sink.put(state, piece, Amax{});
    }
  }
  sink.end(state);

  if constexpr (kReturns) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      square[i] = turned.at(first_row + i, patch.square_row);
    }
    transpose_square(square);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      square[i].store_as_warp(sink.array, patch.template fragment<kAligned>(shape, i));
    }
  }
}

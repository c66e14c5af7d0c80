// The driver for scales over a row, or over a run too long for a warp. It reads the data once.
//
// Layout:   each row of a matrix is cut into segments of `length`, one under each scale.
// Threads:  a team of blockDim.x threads holds one segment in registers, kHeld fragments each.
//           A block has blockDim.y teams.
// Needs:    teams of whole warps that cover `length`, which is the width or a multiple of 8.
#include <drivers/fragments.cuh>

struct RowsShape {
  i64 rows;
  i64 width;
  Divider segments_per_row;
  int length;
};

template <class Source, class Sink, bool kAligned, int kHeld, int kThreadLimit>
__global__ void __launch_bounds__(kThreadLimit) rows(Source source, Sink sink, RowsShape shape) {
  const i64 segment = i64(blockIdx.x) * blockDim.y + threadIdx.y;
  const i64 row = shape.segments_per_row.quotient(segment);
  const i64 start = (segment - row * shape.segments_per_row.divisor) * shape.length;
  const bool row_exists = row < shape.rows;
  const auto locate = [&](int i) {
    const int offset = (i * blockDim.x + threadIdx.x) * kVector;
    const bool inside = row_exists && offset < shape.length;
    return fragment_at<kAligned>(row, start + offset, shape.width, inside);
  };
  await_inputs();

  typename Source::Loaded loaded[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    loaded[i] = source.load(locate(i));
  }

  Piece<typename Source::Value> pieces[kHeld * Source::kRuns];
  u32 peak = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    source.yield(loaded[i], locate(i), pieces + i * Source::kRuns);
  }
#pragma unroll
  for (const auto& piece : pieces) {
    peak = max(peak, piece.values.peak());
  }
  peak = team_max(peak);

  auto state = sink.begin();
#pragma unroll
  for (int i = 0; i < kHeld * Source::kRuns; ++i) {
    sink.put(state, pieces[i], Peak{peak, segment, row_exists && i == 0 && threadIdx.x == 0});
  }
  sink.end(state);
}

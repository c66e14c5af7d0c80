// How a producer warp loads one K block's weight scales for a 16-bit x, and writes them to shared
// memory as factors (formats/factors.cuh). It uses ordinary loads, since rows of scales lack the
// 16-byte alignment that asynchronous copies need.
//
// Outside W any scale that gives finite weights will do: past N the results are never stored, and
// past K the weights are multiplied by zeros.
#pragma once

#include <common/reduce.cuh>
#include <matmul/gemm/config.cuh>
#include <matmul/gemm/scheduler.cuh>

// Returns first + rows * per_row. Computed in bytes, it compiles to a single multiply-add.
template <class T>
DEVICE const T* rows_below(const T* first, u32 rows, u32 per_row) {
  const u32 pitch = per_row * sizeof(T);
  return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(first) + u64(rows) * pitch);
}

// Loads one K block's DenseByteScales into registers. In each pass, a lane takes up to four scales
// from each of two adjacent rows. Consecutive lanes go along a row first, so that a load touches
// few cache lines.
template <class C, u32 kPaddingScale>
struct ScaleBytes {
  static constexpr int kSpans = C::kRowSpans < 4 ? C::kRowSpans : 4;
  static constexpr int kRowLanes = C::kRowSpans / kSpans;
  static constexpr int kPassRows = 2 * kWarp / kRowLanes;
  static constexpr int kPasses = C::kWeightRows / kPassRows;

  const typename C::Weight& weight;
  TileOrigin origin;
  u32 words[kPasses][2];

  DEVICE static int own_row() { return lane_index() / kRowLanes * 2; }
  DEVICE static int own_span() { return lane_index() % kRowLanes * kSpans; }

  template <class Unit>
  DEVICE void fetch_in_units() {
    constexpr int kUnitBytes = sizeof(Unit);
    const auto& layout = weight.scales.layout;
    const int first_row = origin.row + own_row();
    const int first_span = layout.column(origin.column) + own_span();
    const u8* first =
        weight.scales.values + weight.scale_index(origin.expert, first_row, 0) + first_span;
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int row = i / 2 * kPassRows + i % 2;
      const u8* source = rows_below(first, weight.stored_row(row), layout.per_row);
#pragma unroll
      for (int span = 0; span < kSpans; span += kUnitBytes) {
        u32 bytes = Unit(kPaddingScale * 0x01010101);
        if (row < weight.rows - first_row && span < layout.per_row - first_span) {
          bytes = *reinterpret_cast<const Unit*>(source + span);
        }
        u32& word = words[i / 2][i % 2];
        word = span ? word + (bytes << span * 8) : bytes;
      }
    }
  }

  // Uses the widest loads that the alignment of the rows allows.
  DEVICE void fetch() {
    const u32 misalignment = u32(u64(weight.scales.values)) | weight.scales.layout.per_row;
    if ((misalignment | kSpans) % 4 == 0) {
      fetch_in_units<u32>();
    } else if (misalignment % 2 == 0) {
      fetch_in_units<u16>();
    } else {
      fetch_in_units<u8>();
    }
  }
};

// Loads one-byte scales that are laid out as DenseByteScales (formats/scales.cuh).
template <class C>
struct DenseScaleLoader {
  using Factor = FactorOf<C>;
  using Bytes = ScaleBytes<C, Factor::kPaddingScale>;
  static constexpr int kSpans = Bytes::kSpans;

  Bytes bytes;

  DEVICE DenseScaleLoader(const typename C::Weight& weight, TileOrigin origin)
      : bytes{weight, origin} {}

  // Calls visit(two_bytes, pass, span) with the scales of the lane's two rows in one word, as
  // Factor::of_bytes takes them.
  template <class Visit>
  DEVICE void each_word(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Bytes::kPasses * kSpans; ++i) {
      const int pass = i / kSpans, span = i % kSpans;
      const u32 even = bytes.words[pass][0], odd = bytes.words[pass][1];
      if constexpr (Factor::kByteGap == 1) {
        visit(__byte_perm(even, odd, span & 2 ? 0x7362 : 0x5140) >> span % 2 * 16, pass, span);
      } else {
        const u32 four = __byte_perm(even, odd, span & 2 ? kHighHalves : kLowHalves);
        visit(__byte_perm(four, 0, span % 2 ? 0x4341 : 0x4240), pass, span);
      }
    }
  }

  // One path for the whole K block, chosen from its lowest and its highest scale.
  DEVICE ScalePath path() const {
    if constexpr (Factor::kAlwaysHasFactor) {
      return kOneMultiply;
    } else {
      u32 highest = 0, lowest_flipped = 0;
      each_word([&](u32 two_bytes, int, int) {
        highest = __vmaxu2(highest, two_bytes);
        lowest_flipped = __vmaxu2(lowest_flipped, two_bytes ^ pair_of(0xFF));
      });
      const auto warp_max = [](u32 two_bytes) {
        return lanes_max<kWarp>(max(two_bytes & 0xFF, two_bytes >> 16));
      };
      return Factor::path(Factor::kLowest > 0 ? 0xFF - warp_max(lowest_flipped) : 0,
                          warp_max(highest));
    }
  }

  DEVICE ScalePath fill(typename C::StageScales& target) {
    bytes.fetch();
    const ScalePath chosen = path();
    const u32 own = target.offset_of(Bytes::own_row(), Bytes::own_span());
    each_word([&](u32 two_bytes, int pass, int span) {
      target.write(own + target.offset_of(pass * Bytes::kPassRows, span),
                   {Factor::of_bytes(two_bytes, chosen)});
    });
    return chosen;
  }
};

// For a ScaleGrid. Consecutive lanes go along a row's spans, so that a load touches few cache
// lines, and each takes two adjacent rows in a pass.
template <class C>
struct GridScaleLoader {
  using Factor = FactorOf<C>;
  using W = typename C::Weight;
  static constexpr int kPassRows = 2 * kWarp / C::kRowSpans;
  static constexpr int kPasses = C::kWeightRows / kPassRows;
  // kBatch passes have their loads in flight together: as many as the producer has registers for.
  static constexpr int kMaxPasses = C::kBlockM <= 64 && C::kCtasPerSm == 1 ? 8 : 4;
  static constexpr int kBatch = kPasses <= kMaxPasses ? kPasses
                                : kPasses % 3         ? kMaxPasses
                                                      : kMaxPasses / 4 * 3;
  static_assert(kPasses % kBatch == 0);
  // Past K the codes are 0, which in int4 is an element as low as -15. That can overflow under a
  // scale whose own weights are all finite, unless has_factor has ruled such scales out.
  static constexpr bool kPaddingMayOverflow =
      kSame<typename W::Element, Int4> && Factor::kAlwaysHasFactor;

  const W& weight;
  TileOrigin origin;

  // A mask that clears the factors of this row and the next where they lie past K. No span is
  // partly past it: see Weight._span in cuquant/cuda/gemm/weights.py.
  DEVICE u32 mask_within_k(int row, int span) const {
    if constexpr (kPaddingMayOverflow && C::kTransposed) {
      const int rows_left = weight.rows - origin.row - row;
      return rows_left > 1 ? ~0u : rows_left > 0 ? 0xFFFF : 0;
    } else if constexpr (kPaddingMayOverflow && C::kRowSpans > 1) {
      return origin.column + span * C::kSpan < weight.columns() ? ~0u : 0;
    } else {
      return ~0u;
    }
  }

  DEVICE ScalePath fill(typename C::StageScales& target) const {
    const int span = lane_index() % C::kRowSpans, own_row = lane_index() / C::kRowSpans * 2;
    // Indices are clamped to W, which saves a branch at every load.
    const int column = min(origin.column + span * C::kSpan, weight.columns() - 1);
    const auto& layout = weight.scales.layout;
    const i64 in_first_row = weight.scale_index(origin.expert, 0, column);
    const auto* first_scale = weight.scales.values + in_first_row;
    bool has_factor = true;
#pragma unroll 1
    for (int first = own_row; first < C::kWeightRows; first += kBatch * kPassRows) {
      u32 scales[kBatch][2], zeros[kBatch][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int row = min(origin.row + first + i / 2 * kPassRows + i % 2, weight.rows - 1);
        const u32 scale_row = weight.stored_row(row) >> layout.row_shift;
        scales[i / 2][i % 2] =
            weight.scales.fetch(rows_below(first_scale, scale_row, layout.per_row),
                                weight.row_index(origin.expert, row));
        zeros[i / 2][i % 2] = weight.zeros.at(in_first_row + u64(scale_row) * u32(layout.per_row));
      }
#pragma unroll
      for (int pass = 0; pass < kBatch; ++pass) {
        has_factor &= Factor::has_factor(scales[pass][0]) & Factor::has_factor(scales[pass][1]);
        const int row = first + pass * kPassRows;
        target.write(target.offset_of(row, span),
                     {Factor::of(scales[pass][0], scales[pass][1]) & mask_within_k(row, span),
                      DecodeOf<C>::zero_pair(zeros[pass][0], zeros[pass][1])});
      }
    }
    return Factor::kAlwaysHasFactor || __all_sync(kAllLanes, has_factor) ? kOneMultiply
                                                                         : kTf32Fallback;
  }
};

template <class C>
DEVICE void load_scales(typename C::StageScales& target, const typename C::Weight& weight,
                        TileOrigin origin) {
  using Scale = typename C::Weight::Scale;
  if constexpr (Scale::kHasGroups) {
    using Loader =
        typename Choose<Scale::Layout::kIsDense, DenseScaleLoader<C>, GridScaleLoader<C>>::Type;
    const ScalePath path = Loader{weight, origin}.fill(target);
    if (!FactorOf<C>::kAlwaysHasFactor && lane_index() == 0) target.path = path;
  }
}

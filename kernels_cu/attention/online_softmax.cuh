// One warp's attention over tiles of keys: the scores, a running softmax, and the sum of values.
//
// Layout:   the warp has kOctets octets of rows, a row being one head of one query. With a lane as
//           (g, t) = (lane / 4, lane % 4):
//             scores = q K^T        row g of each octet, at keys 2t and 2t + 1 of each 8
//             result^T = V^T P^T    rows 2t and 2t + 1 of each octet, at Tile::value_dimension
//           Scores are thus laid out as the second MMA's B operand, and need no shuffle. That MMA
//           takes 8 rows where the first takes 16, which halves decode's accumulators.
// Scales:   the MMAs see the cache's unscaled elements, which 16 bits hold exactly. A key's scale
//           multiplies its score, and a value's scale its probability.
#pragma once

#include <attention/merge.cuh>
#include <attention/tiles.cuh>
#include <common/reduce.cuh>

// From q.k to a logit in base 2: `inner` multiplies it, and `outer` its tanh under a soft cap.
struct Scoring {
  float inner;
  float outer;
};

// tanh.approx is good to 2^-11, which a cap of 50 would turn into 2% of a probability.
DEVICE float accurate_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(fmaf(square, -17.0f / 315, 2.0f / 15), square, -1.0f / 3);
  const float far = fmaf(fast_reciprocal(fast_exp2(x * (2 * kLog2E)) + 1.0f), -2.0f, 1.0f);
  return square < 0.04f ? fmaf(x * square, series, x) : far;
}

// What a row sees: `count` keys from `first`, and its sink as a logit in base 2.
struct Row {
  int first;
  int count;
  float sink;
};

template <class C>
struct OnlineSoftmax {
  using T = typename C::Value;
  using KeyTile = typename C::KeyTile;
  using ValueTile = typename C::ValueTile;
  static constexpr int kOctets = C::kOctets, kKeys = C::kKeys, kGroups = C::kDim / kGroup;
  static constexpr int kRowTiles = (kOctets + 1) / 2;

  // Probabilities are 2^(logit - reference). The reference moves only when a logit gets kCeiling
  // above it, and then to kFloor under the largest, so the accumulators are seldom rescaled. For
  // float16, the floor keeps small probabilities clear of the subnormals.
  static constexpr float kFloor = kSame<T, f16> ? 7.0f : 0.0f;
  static constexpr float kCeiling = kFloor + 8.0f;
  // float16 cannot hold a probability times any scale, so scales are divided by `value_unit`.
  static constexpr bool kHasValueUnit = kSame<T, f16> && !ValueTile::kIsPlain;

  struct Scores {
    float tiles[kRowTiles][kKeys / 8][4];

    DEVICE float& at(int octet, int key, int i) {
      return tiles[octet / 2][key / 8][octet % 2 * 2 + i];
    }
  };

  float accumulators[2 * kGroups][kOctets][4] = {};
  float reference[kOctets];
  float sum[kOctets];  // of this lane's probabilities
  float value_unit = 0x1p-126f;

  // One warp of each row starts from its sink. Rows that see nothing get an infinite reference, so
  // that whatever their q holds cannot move the references of the others.
  DEVICE OnlineSoftmax(const Row* rows, bool takes_sinks) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Row row = rows[8 * octet + lane_index() / 4];
      const float sink = takes_sinks ? row.sink : -float_of(kInfinityBits);
      reference[octet] = row.count ? fmaxf(sink - kFloor, kNoLogit) : float_of(kInfinityBits);
      sum[octet] = lane_index() % 4 == 0 ? fast_exp2(sink - reference[octet]) : 0.0f;
    }
  }

  // `q` is this lane's row for ldmatrix.
  DEVICE static Scores dot_products(const u8* q, const KeyTile& keys) {
    Scores scores{};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Words<4> queries[kRowTiles][2];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int offset = i / 2 * 16 * C::kQueryPitch + (2 * group + i % 2) * 2 * kChunk;
        queries[i / 2][i % 2] = load_matrices<false>(q, offset);
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += kMmaKeys) {
        Words<4> halves[2];
        keys.template decode<false>(halves, key, group);
        add_group(scores, queries, halves[0], keys, key, group);
        add_group(scores, queries, halves[1], keys, key + 8, group);
      }
    }
    return scores;
  }

  // Adds one group of dimensions to the scores of eight keys.
  DEVICE static void add_group(Scores& scores, const Words<4> (&queries)[kRowTiles][2],
                               Words<4> decoded, const KeyTile& keys, int key, int group) {
    float scales[2] = {};
    if constexpr (KeyTile::kHasGroupScales) keys.lane_scales(scales, key, group);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      float (&total)[4] = scores.tiles[tile][key / 8];
      float unscaled[4] = {};
      float (&target)[4] = KeyTile::kHasGroupScales ? unscaled : total;
      mma_16x8x16<T>(target, queries[tile][0].word, {decoded.word[0], decoded.word[1]});
      mma_16x8x16<T>(target, queries[tile][1].word, {decoded.word[2], decoded.word[3]});
      if constexpr (KeyTile::kHasGroupScales) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          total[i] = fmaf(unscaled[i], scales[i % 2], total[i]);
        }
      }
    }
  }

  DEVICE static void to_logits(Scores& scores, const KeyTile& keys, Scoring scoring) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 8) {
      float scales[2] = {1.0f, 1.0f};
      if constexpr (KeyTile::kHasRowScales) keys.lane_scales(scales, key, 0);
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        float& score = scores.at(i / 2, key, i % 2);
        score *= KeyTile::kHasRowScales ? scales[i % 2] * scoring.inner : scoring.inner;
        if constexpr (C::kHasSoftcap) score = accurate_tanh(score) * scoring.outer;
      }
    }
  }

  DEVICE static void mask(Scores& scores, const Row* rows, int first_key) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Row row = rows[8 * octet + lane_index() / 4];
      const u32 from_first = first_key + lane_index() % 4 * 2 - row.first;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const bool is_seen = from_first + i / 2 * 8 + i % 2 < u32(row.count);
        if (!is_seen) scores.at(octet, i / 2 * 8, i % 2) = -float_of(kInfinityBits);
      }
    }
  }

  // Moves the references and the value unit, if this tile would overflow under the present ones.
  DEVICE void make_room(Scores& logits, const ValueTile& values) {
    float largest[kOctets], largest_scale = 0.0f;
    if constexpr (kHasValueUnit) largest_scale = values.largest_lane_scale();
    bool overflows = kHasValueUnit && largest_scale > value_unit;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      largest[octet] = logits.at(octet, 0, 0);
#pragma unroll
      for (int i = 1; i < kKeys / 4; ++i) {
        largest[octet] = fmaxf(largest[octet], logits.at(octet, i / 2 * 8, i % 2));
      }
      overflows |= largest[octet] - reference[octet] > kCeiling;
    }
    if (__all_sync(kAllLanes, !overflows)) return;

    float unit_ratio = 1.0f;
    if constexpr (kHasValueUnit) {
      const u32 binade = lanes_max<kWarp>(bits_of(largest_scale)) & kInfinityBits;
      const float unit = fmaxf(fminf(2 * float_of(binade), 0x1p126f), value_unit);
      unit_ratio = value_unit * fast_reciprocal(unit);
      value_unit = unit;
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      float row_largest = fmaxf(largest[octet], __shfl_xor_sync(kAllLanes, largest[octet], 1));
      row_largest = fmaxf(row_largest, __shfl_xor_sync(kAllLanes, row_largest, 2));
      const float moved = fmaxf(reference[octet], row_largest - kFloor);
      const float factor = fast_exp2(reference[octet] - moved);
      reference[octet] = moved;
      sum[octet] *= factor;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = lane_index() % 4 * 2 + i;
        const float row_factor = __shfl_sync(kAllLanes, factor * unit_ratio, 4 * row);
#pragma unroll
        for (auto& tile : accumulators) {
          tile[octet][i] *= row_factor;
          tile[octet][i + 2] *= row_factor;
        }
      }
    }
  }

  DEVICE void add_values(Scores& logits, const ValueTile& values) {
    const float per_unit = kHasValueUnit ? fast_reciprocal(value_unit) : 1.0f;
#pragma unroll
    for (int key = 0; key < kKeys; key += kMmaKeys) {
      float probabilities[kOctets][4];
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const float logit = logits.at(i / 4, key + i % 4 / 2 * 8, i % 2);
        sum[i / 4] += probabilities[i / 4][i % 4] = fast_exp2(logit - reference[i / 4]);
      }

      u32 weights[kOctets][2];
      const auto weigh = [&](int group) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float scales[2] = {1.0f, 1.0f};
          if constexpr (!ValueTile::kIsPlain) values.lane_scales(scales, key + 8 * half, group);
          const auto weight = [&](int octet, int i) {
            const float probability = probabilities[octet][2 * half + i];
            const float scale = kHasValueUnit ? scales[i] * per_unit : scales[i];
            return ValueTile::kIsPlain ? probability : probability * scale;
          };
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            weights[octet][half] = pack_pair<T>(weight(octet, 0), weight(octet, 1));
          }
        }
      };
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 0 || ValueTile::kHasGroupScales) weigh(group);
        Words<4> halves[2];
        values.template decode<true>(halves, key, group);
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i) {
          const int step = i / kOctets, octet = i % kOctets;
          const u32 *low = halves[0].word + 2 * step, *high = halves[1].word + 2 * step;
          mma_16x8x16<T>(accumulators[2 * group + step][octet], {low[0], low[1], high[0], high[1]},
                         weights[octet]);
        }
      }
    }
  }

  // Each of the warp's rows gets its dimensions, then its reference and its sum.
  DEVICE void store(float (*rows)[C::kResultPitch]) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < 8 * kGroups; ++i) {
        const float value = accumulators[i / 4][octet][i % 4];
        rows[8 * octet + lane_index() % 4 * 2 + i % 2][ValueTile::value_dimension(i / 2)] =
            kHasValueUnit ? value * value_unit : value;
      }
      float total = sum[octet] + __shfl_xor_sync(kAllLanes, sum[octet], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (lane_index() % 4 == 0) {
        rows[8 * octet + lane_index() / 4][C::kDim] = reference[octet];
        rows[8 * octet + lane_index() / 4][C::kDim + 1] = total;
      }
    }
  }
};

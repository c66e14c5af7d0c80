// Sources yield the pieces that a sink consumes. Each has
//   Value                            the type that it rounds its values to
//   kPieces                          how many pieces one fragment yields
//   Loaded load(at)                  only issues loads, so that a driver can have several in flight
//   void yield(loaded, at, pieces)   called by whole warps. Values past a piece's count are zeros
#pragma once

#include <quantize/k_quants.cuh>
#include <quantize/rules.cuh>
#include <quantize/slots.cuh>

template <class T>
struct Load {
  using Value = T;
  using Loaded = Vector<T>;
  static constexpr int kPieces = 1;

  const T* array;

  DEVICE Loaded load(Fragment at) const { return Vector<T>::load(array, at); }
  DEVICE void yield(Loaded loaded, Fragment at, Piece<T>* pieces) const { *pieces = {loaded, at}; }
};

// Wraps a source, and yields zeros from row `*end` on.
template <class Source>
struct Padded {
  using Value = typename Source::Value;
  static constexpr int kPieces = Source::kPieces;

  struct Loaded {
    typename Source::Loaded inner;
    bool is_padding;
  };

  Source source;
  const i64* end;

  DEVICE Loaded load(Fragment at) const { return {source.load(at), at.row >= *end}; }

  DEVICE void yield(const Loaded& loaded, Fragment at, Piece<Value>* pieces) const {
    source.yield(loaded.inner, at, pieces);
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      if (loaded.is_padding) pieces[n].values = {};
    }
  }
};

template <class Encoding, class Slots>
struct StoredScales {
  const typename Encoding::Stored* scales;
  Slots slots;

  DEVICE u32 load(Fragment at) const {
    const i64 slot = slots.of(at);
    if constexpr (kSame<Slots, PerRowGroup>) {
      if (slot == slots.count) return 0;
    }
    return at.count > 0 ? scales[slot] : 0;
  }

  DEVICE static float decode(u32 stored) { return Encoding::decode(stored); }
};

// Scales with a zero point beside each.
template <class Encoding>
struct StoredScalesAndZeros {
  StoredScales<Encoding, PerBlock> scales;
  const u8* zero_points;

  DEVICE u32 load(Fragment at) const { return scales.load(at); }
  DEVICE static float decode(u32 stored) { return Encoding::decode(stored); }

  DEVICE u32 load_zero(Fragment at) const {
    return at.count > 0 ? zero_points[scales.slots.of(at)] : 0;
  }
};

template <class Scales>
constexpr bool kHasZeros = false;
template <class Encoding>
constexpr bool kHasZeros<StoredScalesAndZeros<Encoding>> = true;

// Dequantizes: codes times their scales. `Outer` is nvfp4's tensor scale, or Nothing. Values past a
// piece's count are left unspecified, so the sink must be Store.
template <class T, class Element, class Inner, class Outer>
struct Decode {
  using Value = T;
  using Codes = typename CodeArray<Element::kBits>::Codes;
  static constexpr int kPieces = 1;
  static constexpr bool kTwoLevel = !kSame<Outer, Nothing>;

  struct Loaded {
    Codes codes;
    u32 inner;
    u32 outer;
    u32 zero;
  };

  CodeArray<Element::kBits> codes;
  Inner inner;
  Outer outer;

  DEVICE Loaded load(Fragment at) const {
    Loaded loaded{codes.load(at), inner.load(at)};
    if constexpr (kTwoLevel) loaded.outer = outer.load(at);
    if constexpr (kHasZeros<Inner>) loaded.zero = inner.load_zero(at);
    return loaded;
  }

  DEVICE static float scale_of(u32 inner, u32 outer) {
    float scale = Inner::decode(inner);
    if constexpr (kTwoLevel) scale = exact_mul(scale, Outer::decode(outer));
    return scale;
  }

  DEVICE static Floats elements_of(Codes codes, u32 zero) {
    if constexpr (kHasZeros<Inner>) {
      return Element::decode(codes, zero);
    } else {
      return Element::decode(codes);
    }
  }

  DEVICE void yield(const Loaded& loaded, Fragment at, Piece<T>* pieces) const {
    const float scale = scale_of(loaded.inner, loaded.outer);
    const Floats elements = elements_of(loaded.codes, loaded.zero);
    const Floats values = elements.map([&](float element) { return exact_mul(element, scale); });
    *pieces = {Vector<T>::rounded(values), at};
  }
};

// Decode for fragments that start at any column, and so may span two scale blocks. A fragment must
// be a single value, or else be aligned and have eight more values of the array after it.
template <class Decoder>
struct DecodeAnywhere;

template <class T, class Element, class Inner, class Outer>
struct DecodeAnywhere<Decode<T, Element, Inner, Outer>> {
  using Decoder = Decode<T, Element, Inner, Outer>;
  using Value = T;
  static constexpr int kPieces = 1;

  struct Loaded {
    Words<2> codes;
    u32 inner[2];  // of the first value and of the last
    u32 zero[2];
    u32 outer;
  };

  Decoder decoder;

  DEVICE Loaded load(Fragment at) const {
    // An empty fragment loads the array's first values, which is cheaper than predicated loads.
    if (at.count == 0) at.row = at.column = at.index = 0;
    at.count = at.aligned ? kVector : 1;
    Loaded loaded{decoder.codes.load_around(at)};
    if constexpr (Decoder::kTwoLevel) loaded.outer = decoder.outer.load(at);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      loaded.inner[side] = decoder.inner.load(at);
      if constexpr (kHasZeros<Inner>) loaded.zero[side] = decoder.inner.load_zero(at);
      at.column += at.count - 1;
    }
    return loaded;
  }

  DEVICE void yield(const Loaded& loaded, Fragment at, Piece<T>* pieces) const {
    const auto codes = decoder.codes.within(loaded.codes, at);
    float scales[2];
    Floats elements[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      scales[side] = Decoder::scale_of(loaded.inner[side], loaded.outer);
      const bool differs = side == 0 || kHasZeros<Inner>;
      elements[side] = differs ? Decoder::elements_of(codes, loaded.zero[side]) : elements[0];
    }
    // Scales change only at columns that are multiples of 8.
    const u32 under_first = first_items(kVector) >> (u32(at.column) % kVector);
    Floats values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const bool first = i == 0 || under_first >> i & 1;
      values[i] = exact_mul(first ? elements[0][i] : elements[1][i], first ? scales[0] : scales[1]);
    }
    *pieces = {Vector<T>::rounded(values), at};
  }
};

// Dequantizes K-quants (quantize/k_quants.cuh). Rows are whole blocks, so a fragment's
// index alone places it. Each word of a run holds two values of every fragment, so the four lanes
// whose fragments make a run all load the whole of it.
template <class T, class Element>
struct DecodeKQuant {
  using Value = T;
  static constexpr int kPieces = 1;

  struct Loaded {
    Words<4> low;
    Words<Element::kHighWords == 2 ? 2 : 1> high;
    typename Element::Scales scales;
  };

  const u8* codes;
  const u32* headers;

  DEVICE Loaded load(Fragment at) const {
    const u64 index = at.count > 0 ? at.index : 0, block = index / Element::kBlockValues;
    const u32 run = u32(index) / kRunValues % Element::kBlockRuns;
    const u8* bytes = codes + block * Element::kBlockBytes;
    const u32* header = headers + block * Element::kHeaderWords;
    Loaded loaded{reinterpret_cast<const Words<4>*>(bytes)[run]};
    if constexpr (Element::kHasHighInHeader) {
      loaded.high = {header[1]};
    } else if constexpr (Element::kHighWords > 0) {
      loaded.high = reinterpret_cast<const decltype(loaded.high)*>(bytes + Element::kLowBytes)[run];
    }
    loaded.scales = {header[0], reinterpret_cast<const u16*>(header + 1)[run]};
    return loaded;
  }

  DEVICE void yield(const Loaded& loaded, Fragment at, Piece<T>* pieces) const {
    constexpr u32 kTwoTo23 = 0x4B000000;  // a float32 whose last mantissa bit is worth 1
    constexpr float kOffset = 0x1p23f + (Element::kHasMinimum ? 0 : Element::kMiddle);
    const u32 eighth = u32(at.column) / kVector % 4;  // which eight values of the run
    const float scale = loaded.scales.scale(eighth / 2);
    Floats values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const u32 high = loaded.high.word[Element::high_index(i / 2)];
      const u32 bytes = Element::codes_of(loaded.low.word[i / 2], high, i / 2, eighth / 2);
      const u32 code = bytes >> eighth % 2 * 8 >> i % 2 * 16;
      const float element = float_of(select_bits(Element::kCodeMask, code, kTwoTo23)) - kOffset;
      values[i] = Element::kHasMinimum ? exact_fma(element, scale, -loaded.scales.minimum())
                                       : exact_mul(element, scale);
    }
    *pieces = {Vector<T>::rounded(values), at};
  }
};

// An array with zeros where a byte mask is 0. The mask has a byte for each row or for each column.
template <class T, bool kOnePerRow>
struct Prune {
  using Value = T;
  static constexpr int kPieces = 1;

  struct Loaded {
    Vector<T> values;
    Words<2> mask;
  };

  const T* array;
  const u8* mask;

  DEVICE Loaded load(Fragment at) const {
    if constexpr (kOnePerRow) {
      const u32 repeated = at.count > 0 ? mask[at.row] * 0x01010101u : 0;
      return {Vector<T>::load(array, at), {repeated, repeated}};
    } else {
      return {Vector<T>::load(array, at), load_items<2>(mask + at.column, at.count, at.aligned)};
    }
  }

  DEVICE void yield(Loaded loaded, Fragment at, Piece<T>* pieces) const {
    constexpr int kPerWord = sizeof(u32) / sizeof(T);
    constexpr u32 kValueBits = 0xFFFFFFFF >> (32 - 8 * sizeof(T));
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const bool dropped = (loaded.mask.word[i / 4] & 0xFFu << (i % 4 * 8)) == 0;
      if (dropped) loaded.values.bits.word[i / kPerWord] &= ~(kValueBits << (i % kPerWord * 16));
    }
    *pieces = {loaded.values, at};
  }
};

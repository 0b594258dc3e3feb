// From weights to each format's fields and codes. See Note [Scale search].
#include "kernels/linear/quantize.h"

#include "kernels/linear/formats.h"
#include "kernels/linear/scale_search.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// One of the file's blocks in each lane, as its 32-bit words.
template <class F>
struct Blocks {
  static constexpr FileBlock kFile = F::kFile;
  static constexpr int kBytes = kFile.size();

  VecU words[ceil_div(kBytes, 4)] = {};

  CPUOPS_INLINE_MEMBER void put(unsigned bit, VecI value, int bits) {
    words[bit / 32] |= (VecU(value) & ((1u << bits) - 1)) << bit % 32;
  }

  CPUOPS_INLINE_MEMBER void put_half(int i, Vec value) {
    uint16_t halves[kLanes];
    store_float16(halves, value);
    put(F::bit(kFile.halves.start + 2 * i), VecI(load_words(halves)), 16);
  }

  CPUOPS_INLINE_MEMBER void put_byte(int i, VecI value, int shift = 0, int bits = 8) {
    put(F::bit(kFile.bytes.start + i, shift), value, bits);
  }

  CPUOPS_INLINE_MEMBER void put_codes(const VecI* codes) {
    for (int first = 0; first < kFile.weights; first += kGroup) {
      CPUOPS_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const VecI code = codes[first + i];
        put(F::low_bit(first + i), code, kFile.low_bits);
        if constexpr (kFile.high_bits > 0)
          put(F::high_bit(first + i), code >> kFile.low_bits, kFile.high_bits);
      }
    }
  }

  CPUOPS_INLINE_MEMBER void store(int lane, uint8_t* to) const {
    _Pragma("GCC unroll 9") for (int byte = 0; byte < kBytes; byte += 4) {
      const uint32_t word = words[byte / 4][lane];
      std::memcpy(to + byte, &word, byte + 4 <= kBytes ? 4 : 2);
    }
  }
};

// Each `encode` writes the scales of one block of weights `x`, and gives their codes.

// Q8_0 and Q4_0 have no search, and round as llama.cpp does, to the last bit.
CPUOPS_INLINE void encode(const Vec* x, Blocks<Q8_0>& out, VecI* codes) {
  const Vec scale = abs(Span{x, kGroup}.extremes().peak()) / 127.0f, inverse = inverse_of(scale);
  out.put_half(0, scale);
  for (int i = 0; i < kGroup; ++i) {
    const Vec steps = x[i] * inverse;
    codes[i] = truncated(steps + steps) - truncated(steps);  // Halves go away from zero.
  }
}

CPUOPS_INLINE void encode(const Vec* x, Blocks<Q4_0>& out, VecI* codes) {
  Vec peak = x[0];  // the first of equal sizes
  for (int i = 1; i < kGroup; ++i) peak = abs(x[i]) > abs(peak) ? x[i] : peak;
  const Vec scale = peak / -8.0f, inverse = inverse_of(scale);
  out.put_half(0, scale);
  for (int i = 0; i < kGroup; ++i) codes[i] = truncated(at_most(x[i] * inverse + 8.5f, splat(15)));
}

// `places` are where on the levels to try the peak. Either end can take it, by the scale's sign.
// These and the other lists of tries are those that gained most on language models' weights.
template <class F, class Levels, int Count>
CPUOPS_INLINE void encode_peak(const Vec* x, Blocks<F>& out, VecI* codes, Levels levels,
                               const float (&places)[Count]) {
  Search<Levels> search = {{x, kGroup}, levels};
  const Vec peak = search.span.extremes().peak();
  for (const float place : places) search.consider(as_half(peak / place));
  out.put_half(0, search.best.scale);
  search.round(codes);
}

CPUOPS_INLINE void encode(const Vec* x, Blocks<Q5_0>& out, VecI* codes) {
  encode_peak(x, out, codes, EvenLevels{-16, 15}, {-16, -16.4f, -15.8f, -15.1f});
}

CPUOPS_INLINE void encode(const Vec* x, Blocks<IQ4_NL>& out, VecI* codes) {
  encode_peak(x, out, codes, UnevenLevels{},
              {-139, -135, -131, -129, -127, -125, -121, -109, 111, 115, 117, 121});
}

CPUOPS_INLINE void encode(const Vec* x, Blocks<Q5_1>& out, VecI* codes) {
  // How many steps the extremes lie outside the levels, below and above.
  static constexpr float kOverhangs[][2] = {{0, 0}, {0.4f, -0.2f}, {-0.2f, 0.3f}, {0.2f, -0.1f}};
  Search<EvenLevels> search = {{x, kGroup}, {0, 31}};
  const auto [low, high] = search.span.extremes();
  for (const auto& [below, above] : kOverhangs) {
    const Vec scale = (high - low) / (31 + below + above);
    search.consider(as_half(scale), as_half(low + below * scale));
  }
  out.put_half(0, search.best.scale);
  out.put_half(1, search.best.minimum);
  search.round(codes);
}

// What the scales of a K-quant's spans are multiples of. It is often subnormal in fp16, and is then
// rounded up, so that the widest span still fits.
CPUOPS_INLINE Vec unit_of(Vec least) { return as_half(least + 0x1p-25f); }

CPUOPS_INLINE void encode(const Vec* x, Blocks<Q6_K>& out, VecI* codes) {
  constexpr int kWeights = Q6_K::kFile.weights, kSpan = Q6_K::kCoding.span;
  constexpr int kWidest = 120;  // its scale, which leaves room to try larger ones
  const Vec unit = unit_of(abs(Span{x, kWeights}.extremes().peak()) / (32.0f * kWidest));
  out.put_half(0, unit);
  for (int first = 0; first < kWeights; first += kSpan) {
    Search<EvenLevels> search = {{x + first, kSpan}, {-32, 31}, {unit}};
    const Vec peak = search.span.extremes().peak() * inverse_of(unit);
    const Vec outwards = peak < 0.0f ? splat(1) : splat(-1), obvious = rounded(peak / -32.0f);
    for (float more = -1; more <= 9; ++more)
      search.consider(clamp(obvious + more * outwards, -128, 127));
    out.put_byte(first / kSpan, truncated(search.best.scale));
    search.round(codes + first);
  }
}

// Q4_K and Q5_K. Each scale is tried with the minimums around the one that centres the levels.
template <class F>
CPUOPS_INLINE void encode(const Vec* x, Blocks<F>& out, VecI* codes) {
  constexpr int kSpans = F::kFile.weights / kGroup;
  constexpr float kTop = F::kCoding.largest, kLargestField = 63;
  Extremes spans[kSpans];
  Vec widest = {}, lowest = {};
  for (int j = 0; j < kSpans; ++j) {
    spans[j] = Span{x + j * kGroup, kGroup}.extremes();
    spans[j].low = at_most(spans[j].low, Vec{});  // A minimum can only be subtracted.
    widest = at_least(widest, spans[j].high - spans[j].low);
    lowest = at_most(lowest, spans[j].low);
  }
  // The widest span and the lowest one get room to try larger fields. Minimums that are under an
  // eighth of a step apart would waste the tries.
  const Scale units = {unit_of(widest / (kTop * 62)),
                       -unit_of(at_least(-lowest / 61, widest / (kTop * 8)))};
  const Scale inverses = {inverse_of(units.scale), inverse_of(units.minimum)};
  out.put_half(0, units.scale);
  out.put_half(1, -units.minimum);

  for (int j = 0; j < kSpans; ++j) {
    Search<EvenLevels> search = {{x + j * kGroup, kGroup}, {0, kTop}, units};
    const auto [low, high] = spans[j];
    const Vec obvious = rounded((high - low) / kTop * inverses.scale);
    for (float more = -4; more <= 2; ++more) {
      const Vec scale = clamp(obvious + more, 0, kLargestField);
      const Vec centring = (low + high - kTop * scale * units.scale) * 0.5f * inverses.minimum;
      for (float lower = -2; lower <= 2; ++lower)
        search.consider(scale, rounded(clamp(centring + lower, 0, kLargestField)));
    }
    search.round(codes + j * kGroup);

    const VecI fields[] = {truncated(search.best.scale), truncated(search.best.minimum)};
    for (int i = 0; i < 2; ++i) {  // where Q4_K::scale reads them
      if (j < 4) {
        out.put_byte(4 * i + j, fields[i]);
      } else {
        out.put_byte(4 + j, fields[i], 4 * i, 4);
        out.put_byte(4 * i + j - 4, fields[i] >> 4, 6, 2);
      }
    }
  }
}

template <class F>
float quantize(Matrix weights, int64_t rows, int64_t inputs, uint8_t* blocks) {
  constexpr int kWeights = F::kFile.weights, kBytes = F::kFile.size();
  const int64_t count = inputs / kWeights;
  LargestSize largest;
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int lanes = lesser(kLanes, rows - row);
    for (int64_t block = 0; block < count; ++block) {
      Vec x[kWeights];
      load_tile(weights.from(row, block * kWeights).transposed(), kWeights, lanes,
                reinterpret_cast<float*>(x), kLanes);
      for (const Vec weight : x) largest.add(weight);
      Blocks<F> out;
      VecI codes[kWeights];
      encode(x, out, codes);
      out.put_codes(codes);
      for (int lane = 0; lane < lanes; ++lane)
        out.store(lane, blocks + ((row + lane) * count + block) * kBytes);
    }
  }
  return largest.value();
}

constexpr float kPastHalves = 65520;  // rounds to infinity in fp16

template <class F>
constexpr Quantizer quantizer(double time, float limit = kPastHalves) {
  return {F::kName, F::kFile.weights, F::kFile.size(), limit, time, quantize<F>};
}

constexpr Quantizer kQuantizers[] = {quantizer<Q8_0>(0.4, 127 * kPastHalves),
                                     quantizer<Q6_K>(3),
                                     quantizer<Q5_K>(6),
                                     quantizer<Q5_1>(1),
                                     quantizer<Q5_0>(1),
                                     quantizer<Q4_K>(6),
                                     quantizer<Q4_0>(0.4, 8 * kPastHalves),
                                     quantizer<IQ4_NL>(8)};

}  // namespace

extern const linear::QuantizerTable quantizer_table = {kQuantizers,
                                                       sizeof kQuantizers / sizeof *kQuantizers};

}  // namespace cpuops::CPUOPS_ISA

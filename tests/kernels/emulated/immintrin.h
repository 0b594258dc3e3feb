// Stands in for <immintrin.h>, so that the AVX-512 and AVX-VNNI kernels compile for an AVX2 CPU.
// That runs their vector widths and tile shapes, though not their machine code. Each function
// follows the intrinsic's description in Intel's guide; a kernel that uses another will not
// compile.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

namespace emulated {

template <class T, int Count>
using Lanes [[gnu::vector_size(Count * sizeof(T))]] = T;

// Out of line, or the unrolled kernels take minutes to compile under the sanitizers.
#define EMULATED [[gnu::noinline, gnu::unused]] static

template <class T, int Count, class Lane>
static auto each(Lane lane) {
  Lanes<T, Count> result = {};
  for (int i = 0; i < Count; ++i) result[i] = lane(i);
  return result;
}

template <class V>
EMULATED V dpbusd(V sums, V unsigned_bytes, V signed_bytes) {
  const auto a = Lanes<unsigned char, sizeof(V)>(unsigned_bytes);
  const auto b = Lanes<signed char, sizeof(V)>(signed_bytes);
  auto result = Lanes<unsigned, sizeof(V) / 4>(sums);
  for (unsigned i = 0; i < sizeof(V); ++i) result[i / 4] += a[i] * b[i];
  return V(result);
}

using Words = Lanes<short, 32>;

EMULATED __m512i maddubs(__m512i unsigned_bytes, __m512i signed_bytes) {
  const auto a = Lanes<unsigned char, 64>(unsigned_bytes);
  const auto b = Lanes<signed char, 64>(signed_bytes);
  return __m512i(each<short, 32>([&](int i) {
    const int sum = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    return sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }));
}

EMULATED __m512i madd(__m512i x, __m512i y) {
  const Words a = Words(x), b = Words(y);
  return __m512i(
      each<int, 16>([&](int i) { return a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]; }));
}

EMULATED __m512i add_words(__m512i a, __m512i b) {
  return __m512i(Lanes<unsigned short, 32>(a) + Lanes<unsigned short, 32>(b));
}

EMULATED __m512i average_words(__m512i x, __m512i y) {
  const auto a = Lanes<unsigned short, 32>(x), b = Lanes<unsigned short, 32>(y);
  return __m512i(each<unsigned short, 32>([&](int i) { return (a[i] + b[i] + 1) / 2; }));
}

EMULATED __m512i set_words(short value) { return __m512i(Words{} + value); }

EMULATED __m512i permute_words(__m512i indices, __m512i x) {
  return __m512i(each<short, 32>([&](int i) { return Words(x)[Words(indices)[i] & 31]; }));
}

// Subnormals become zero, and a NaN stays one.
EMULATED __m512bh cvtne2ps(__m512 high, __m512 low) {
  return __m512bh(each<unsigned short, 32>([&](int i) {
    const float x = i < 16 ? low[i] : high[i - 16];
    const unsigned bits = __builtin_bit_cast(unsigned, x);
    if (x != x) return bits >> 16 | 0x40;
    return (bits & 0x7f800000 ? bits + 0x7fff + (bits >> 16 & 1) : bits & 0x80000000) >> 16;
  }));
}

EMULATED __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
  const auto at = [](__m512bh x, int i) {
    return __builtin_bit_cast(float, unsigned(Lanes<unsigned short, 32>(x)[i]) << 16);
  };
  for (int i = 31; i >= 0; --i) sums[i / 2] = __builtin_fmaf(at(a, i), at(b, i), sums[i / 2]);
  return sums;
}

EMULATED __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return each<float, 16>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

EMULATED __m512 max(__m512 a, __m512 b) { return a > b ? a : b; }
EMULATED __m512 min(__m512 a, __m512 b) { return a < b ? a : b; }

EMULATED float reduce_add(__m512 x) {
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return x[0];
}

EMULATED int reduce_max(__m512i x) {
  const auto lanes = Lanes<int, 16>(x);
  int largest = lanes[0];
  for (int i = 1; i < 16; ++i) largest = lanes[i] > largest ? lanes[i] : largest;
  return largest;
}

EMULATED __m512 permutex2var(__m512 a, __m512i indices, __m512 b) {
  const auto index = Lanes<int, 16>(indices);
  return each<float, 16>(
      [&](int i) { return index[i] & 16 ? b[index[i] & 15] : a[index[i] & 15]; });
}

EMULATED __m512i shuffle_bytes(__m512i table, __m512i indices) {
  const auto from = Lanes<signed char, 64>(table), index = Lanes<signed char, 64>(indices);
  return __m512i(each<signed char, 64>(
      [&](int i) { return index[i] < 0 ? 0 : from[i / 16 * 16 + (index[i] & 15)]; }));
}

EMULATED __m512i broadcast_four(__m128i x) {
  return __m512i(each<int, 16>([&](int i) { return Lanes<int, 4>(x)[i % 4]; }));
}

template <class From, class To, class V>
static auto convert(V x) {
  return __builtin_convertvector(Lanes<From, 16>(x), Lanes<To, 16>);
}

EMULATED __m512i cvtepu16_epi32(__m256i x) { return __m512i(convert<unsigned short, int>(x)); }
EMULATED __m512i cvtepu8_epi32(__m128i x) { return __m512i(convert<unsigned char, int>(x)); }
EMULATED __m256i cvtepi32_epi16(__m512i x) { return __m256i(convert<int, short>(x)); }
EMULATED __m128i cvtepi32_epi8(__m512i x) { return __m128i(convert<int, signed char>(x)); }

EMULATED __m512 cvtph_ps(__m256i x) {
  const auto halves = Lanes<unsigned short, 16>(x);
  return each<float, 16>([&](int i) { return _cvtsh_ss(halves[i]); });
}

template <int Rounding>
EMULATED __m256i cvtps_ph(__m512 x) {
  return __m256i(each<unsigned short, 16>([&](int i) { return _cvtss_sh(x[i], Rounding); }));
}

}  // namespace emulated

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtps_ph
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_madd_epi16 emulated::madd
#define _mm512_add_epi16 emulated::add_words
#define _mm512_avg_epu16 emulated::average_words
#define _mm512_set1_epi16 emulated::set_words
#define _mm512_permutexvar_epi16 emulated::permute_words
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_min_ps emulated::min
#define _mm512_reduce_add_ps emulated::reduce_add
#define _mm512_reduce_max_epi32 emulated::reduce_max
#define _mm512_permutex2var_ps emulated::permutex2var
#define _mm512_shuffle_epi8 emulated::shuffle_bytes
#define _mm512_broadcast_i32x4 emulated::broadcast_four
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepi32_epi16 emulated::cvtepi32_epi16
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated::cvtps_ph<rounding>(x)

// The kernels' only assembly is empty, and may pin a vector to a register that AVX2 lacks.
#define asm(...)

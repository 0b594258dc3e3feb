// Stands in for <immintrin.h>, so that the avx512 and avx_vnni kernels compile for an AVX2 CPU.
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

EMULATED __m512 permutevar(__m512 a, __m512i indices) {
  const auto index = Lanes<int, 16>(indices);
  return each<float, 16>([&](int i) { return a[i / 4 * 4 + (index[i] & 3)]; });
}

template <class From, class To, class V>
static auto convert(V x) {
  return __builtin_convertvector(Lanes<From, 16>(x), Lanes<To, 16>);
}

EMULATED __m512i cvtepu16_epi32(__m256i x) { return __m512i(convert<unsigned short, int>(x)); }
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
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_min_ps emulated::min
#define _mm512_reduce_add_ps emulated::reduce_add
#define _mm512_reduce_max_epi32 emulated::reduce_max
#define _mm512_permutex2var_ps emulated::permutex2var
#define _mm512_permutevar_ps emulated::permutevar
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepi32_epi16 emulated::cvtepi32_epi16
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated::cvtps_ph<rounding>(x)

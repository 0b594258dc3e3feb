// AVX-512 as Cascade Lake has it: F, BW, VL, DQ and VNNI. See portable.h and dot_int16.h for what
// each function means.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace cpuops::CPUOPS_ISA {

constexpr int kRegisters = 32;

CPUOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// These instructions return their second operand when either is NaN.
CPUOPS_INLINE Vec at_least(Vec x, Vec low) { return _mm512_max_ps(low, x); }
CPUOPS_INLINE Vec at_most(Vec x, Vec high) { return _mm512_min_ps(high, x); }

CPUOPS_INLINE float reduce_add(Vec x) { return _mm512_reduce_add_ps(x); }
CPUOPS_INLINE int32_t reduce_max(VecI x) { return _mm512_reduce_max_epi32(__m512i(x)); }

CPUOPS_INLINE void zip(Vec a, Vec b, Vec& first, Vec& second) {
  const VecI order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  first = _mm512_permutex2var_ps(a, __m512i(order), b);
  second = _mm512_permutex2var_ps(a, __m512i(order + 8), b);
}

CPUOPS_INLINE VecU load_words(const void* from) {
  return VecU(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
}

CPUOPS_INLINE void store_words(void* to, VecU x) {
  const __m256i words = _mm512_cvtepi32_epi16(__m512i(x));
  std::memcpy(to, &words, sizeof words);
}

CPUOPS_INLINE void store_bytes(void* to, VecI x) {
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));
  std::memcpy(to, &bytes, sizeof bytes);
}

CPUOPS_INLINE Vec load_float16(const void* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }

CPUOPS_INLINE void store_float16(void* to, Vec x) {
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
}

CPUOPS_INLINE Vec code_values(VecU codes) {
  const Vec values = {-1, 0, 1, 2, -1, 0, 1, 2, -1, 0, 1, 2, -1, 0, 1, 2};
  return _mm512_permutevar_ps(values, __m512i(codes));
}

CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return value; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  return VecU(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return VecI(sums); }

}  // namespace cpuops::CPUOPS_ISA

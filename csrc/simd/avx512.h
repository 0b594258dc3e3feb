// AVX-512 as Skylake has it (F, BW, VL and DQ), with or without VNNI and BF16. See portable.h and
// dot_int16.h for what each function means.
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
constexpr double kFmaTime = 0.2;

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

CPUOPS_INLINE VecI load_bytes(const void* from) {
  return VecI(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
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

CPUOPS_INLINE VecU look_up_bytes(ByteTable table, VecU indices) {
  return VecU(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(indices)));
}

#if defined(__AVX512BF16__)

// The elements of both vectors, rounded to bfloat16: one vector after the other, or interleaved.
CPUOPS_INLINE Vec bfloat16_run(Vec first, Vec second) {
  return Vec(_mm512_cvtne2ps_pbh(second, first));
}

CPUOPS_INLINE Vec bfloat16_pairs(Vec low, Vec high) {
  const VecU lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const VecU order = lanes | (lanes + kLanes) << 16;
  return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(bfloat16_run(low, high))));
}

// Adds to each lane the dot product of its two bfloat16 in `a` and in `b`.
CPUOPS_INLINE Vec dot2(Vec sums, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

#endif

#if defined(__AVX512VNNI__)

constexpr double kDotTime = 0.18;
constexpr bool kDotIsNarrow = false, kDotIsSigned = false;

CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return value; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  return VecU(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return VecI(sums); }

#else

constexpr double kDotTime = 0.4;
constexpr bool kDotIsNarrow = true, kDotIsSigned = false;

// In int16 halves, as in avx2.h.
CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return uint32_t(value) << 16; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(codes), __m512i(inputs));
  return in_register(VecU(_mm512_add_epi16(__m512i(sums), pairs)));
}

CPUOPS_INLINE VecI dot_total(VecU sums) {
  return VecI(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

#define CPUOPS_SHORT_SUMS
CPUOPS_INLINE VecU mean_of_halves(VecU a, VecU b) {
  return VecU(_mm512_avg_epu16(__m512i(a), __m512i(b)));
}

#endif

constexpr float kInputZero = 128;

CPUOPS_INLINE VecI signed_dot4(VecI sums, VecU codes, VecU inputs) {
  if constexpr (!kDotIsNarrow) return VecI(dot4(VecU(sums), inputs, codes));
  return in_register(sums + dot_total(dot4(VecU{}, inputs, codes)));
}

}  // namespace cpuops::CPUOPS_ISA

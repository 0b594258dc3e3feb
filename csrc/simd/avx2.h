// AVX2 with FMA and F16C, with or without AVX-VNNI. See portable.h and dot_int16.h for what each
// function means.
#pragma once

#include <immintrin.h>

namespace cpuops::CPUOPS_ISA {

constexpr int kRegisters = 16;
constexpr double kFmaTime = 0.2;

CPUOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// These instructions return their second operand when either is NaN.
CPUOPS_INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
CPUOPS_INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }

CPUOPS_INLINE __m128i low_half(__m256i x) { return _mm256_castsi256_si128(x); }
CPUOPS_INLINE __m128i high_half(__m256i x) { return _mm256_extracti128_si256(x, 1); }

CPUOPS_INLINE float reduce_add(Vec x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

CPUOPS_INLINE int32_t reduce_max(VecI x) {
  const __m128i four = _mm_max_epi32(low_half(__m256i(x)), high_half(__m256i(x)));
  const __m128i two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
  return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_epi64(two, 32)));
}

CPUOPS_INLINE void zip(Vec a, Vec b, Vec& first, Vec& second) {
  const Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  first = _mm256_insertf128_ps(low, _mm256_castps256_ps128(high), 1);
  second = _mm256_permute2f128_ps(low, high, 0x31);
}

// Half the shuffles of three rounds of `zip`, since only the last round crosses the halves.
CPUOPS_INLINE void transpose(Vec (&block)[8]) {
  CPUOPS_UNROLL
  for (int round = 0; round < 2; ++round) {
    CPUOPS_UNROLL
    for (int i = 0; i < 8; i += 4) {
      const Vec a = block[i], b = block[i + 1], c = block[i + 2], d = block[i + 3];
      block[i] = _mm256_unpacklo_ps(a, c), block[i + 1] = _mm256_unpackhi_ps(a, c);
      block[i + 2] = _mm256_unpacklo_ps(b, d), block[i + 3] = _mm256_unpackhi_ps(b, d);
    }
  }
  CPUOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Vec upper = block[i], lower = block[i + 4];
    block[i] = _mm256_insertf128_ps(upper, _mm256_castps256_ps128(lower), 1);
    block[i + 4] = _mm256_permute2f128_ps(upper, lower, 0x31);
  }
}

CPUOPS_INLINE VecU load_words(const void* from) {
  return VecU(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
}

CPUOPS_INLINE void store_words(void* to, VecU x) {
  const __m128i words = _mm_packus_epi32(low_half(__m256i(x)), high_half(__m256i(x)));
  std::memcpy(to, &words, sizeof words);
}

CPUOPS_INLINE VecI load_bytes(const void* from) {
  return VecI(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}

CPUOPS_INLINE void store_bytes(void* to, VecI x) {
  const __m128i words = _mm_packs_epi32(low_half(__m256i(x)), high_half(__m256i(x)));
  const __m128i bytes = _mm_packs_epi16(words, words);
  std::memcpy(to, &bytes, kLanes);
}

CPUOPS_INLINE Vec load_float16(const void* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }

CPUOPS_INLINE void store_float16(void* to, Vec x) {
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
}

CPUOPS_INLINE VecU look_up_bytes(ByteTable table, VecU indices) {
  return VecU(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(indices)));
}

#if defined(__AVXVNNI__)

constexpr double kDotTime = 0.18;
constexpr bool kDotIsNarrow = false, kDotIsSigned = false;

CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return value; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  return VecU(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(inputs)));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return VecI(sums); }

#else

constexpr double kDotTime = 0.25;
constexpr bool kDotIsNarrow = true, kDotIsSigned = false;

// Sums stay in int16 halves to the end, as in dot_int16.h, which saves a multiply in every step.
CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return uint32_t(value) << 16; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
  return in_register(VecU(_mm256_add_epi16(__m256i(sums), pairs)));
}

CPUOPS_INLINE VecI dot_total(VecU sums) {
  return VecI(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

// Of each unsigned half, rounded up. A set that has this takes R8's short sums.
#define CPUOPS_SHORT_SUMS
CPUOPS_INLINE VecU mean_of_halves(VecU a, VecU b) {
  return VecU(_mm256_avg_epu16(__m256i(a), __m256i(b)));
}

#endif

constexpr float kInputZero = 128;

CPUOPS_INLINE VecI signed_dot4(VecI sums, VecU codes, VecU inputs) {
  if constexpr (!kDotIsNarrow) return VecI(dot4(VecU(sums), inputs, codes));
  return in_register(sums + dot_total(dot4(VecU{}, inputs, codes)));
}

}  // namespace cpuops::CPUOPS_ISA

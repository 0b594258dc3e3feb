// The vector vocabulary of the kernels, for the instruction set being compiled.
//
// Vectors are the compiler's own vector types, so + - * / & | << >> < and ?: work on them. Each
// instruction set's header adds only what operators cannot say.
//
// Note [Code in per-ISA objects]
// The linker keeps one copy of each inline function and template. If that copy was compiled for
// AVX-512, the baseline path crashes on it. So everything here is force-inlined or has internal
// linkage, and kernels use nothing from the standard library but types and memcpy.
#pragma once

#include <cstdint>
#include <cstring>

#define CPUOPS_INLINE static inline __attribute__((always_inline))
#define CPUOPS_INLINE_MEMBER inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define CPUOPS_UNROLL _Pragma("GCC unroll 32")

namespace cpuops::CPUOPS_ISA {

#if defined(CPUOPS_ISA_avx512)
constexpr int kLanes = 16;
#elif defined(CPUOPS_ISA_avx2) || defined(CPUOPS_ISA_avx_vnni)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecI = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class V>
CPUOPS_INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

CPUOPS_INLINE Vec load(const float* from) { return load_as<Vec>(from); }

// Stored as floats, not bytes: the compiler then knows that no pointer or size has changed.
CPUOPS_INLINE void store(float* to, Vec value) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// Only a hint, so the address may lie past the end of a buffer.
CPUOPS_INLINE void prefetch(const void* base, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

// Keeps a loaded vector in its register. Left alone, GCC loads it again for each use.
CPUOPS_INLINE VecU in_register(VecU x) {
#if defined(__AVX512F__)
  asm("" : "+v"(x));
#endif
  return x;
}

CPUOPS_INLINE Vec splat(float value) { return value - Vec{}; }
CPUOPS_INLINE VecU splat_bits(uint32_t value) { return value + VecU{}; }
CPUOPS_INLINE Vec to_float(VecI value) { return __builtin_convertvector(value, Vec); }
CPUOPS_INLINE Vec abs(Vec x) { return Vec(VecU(x) & 0x7fffffffu); }

CPUOPS_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
CPUOPS_INLINE int64_t whole_vectors(int64_t count) {
  return (count + kLanes - 1) / kLanes * kLanes;
}

}  // namespace cpuops::CPUOPS_ISA

#if defined(CPUOPS_ISA_avx512)
#include "simd/avx512.h"
#elif defined(CPUOPS_ISA_avx2) || defined(CPUOPS_ISA_avx_vnni)
#include "simd/avx2.h"
#elif defined(CPUOPS_ISA_neon) || defined(CPUOPS_ISA_neon_dot)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace cpuops::CPUOPS_ISA {

CPUOPS_INLINE Vec clamp(Vec x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

constexpr int kLaneBits = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;

// Perfect shuffles of N vectors read as one array. Each round rotates the bits of every element's
// index left by one, so `kLaneBits` rounds transpose a square block.
template <int Rounds, int N>
CPUOPS_INLINE void riffle(Vec (&block)[N]) {
  CPUOPS_UNROLL
  for (int round = 0; round < Rounds; ++round) {
    Vec next[N];
    CPUOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) zip(block[i], block[i + N / 2], next[2 * i], next[2 * i + 1]);
    CPUOPS_UNROLL
    for (int i = 0; i < N; ++i) block[i] = next[i];
  }
}

}  // namespace cpuops::CPUOPS_ISA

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

// The compiler's flags choose the header. CPUOPS_ISA only names the namespace.
#if defined(CPUOPS_PORTABLE)
#define CPUOPS_VECTOR_HEADER "simd/portable.h"
#define CPUOPS_LANES 4
#elif defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define CPUOPS_VECTOR_HEADER "simd/avx512.h"
#define CPUOPS_LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define CPUOPS_VECTOR_HEADER "simd/avx2.h"
#define CPUOPS_LANES 8
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define CPUOPS_VECTOR_HEADER "simd/neon.h"
#define CPUOPS_LANES 4
#else
#error "No vector header fits this target's flags. See csrc/isa/targets.json."
#endif

namespace cpuops::CPUOPS_ISA {

constexpr int kLanes = CPUOPS_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecI = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU = uint32_t __attribute__((vector_size(4 * kLanes)));
using ByteTable = int8_t __attribute__((vector_size(16)));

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

// Only a hint, so the address may lie past the end of a buffer. It asks for L2, which can wait for
// more lines at once than L1: on Zen 4 that reads memory up to twice as fast.
CPUOPS_INLINE void prefetch(const void* base, int64_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, /*locality=*/2);
}

// Makes the compiler compute a vector here and hold it. Left alone, GCC repeats a load for each
// use.
template <class V>
CPUOPS_INLINE V in_register(V x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}

// Makes the compiler forget what it has loaded through a pointer, and load that again.
template <class T>
CPUOPS_INLINE T* unknown(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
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

#include CPUOPS_VECTOR_HEADER

namespace cpuops::CPUOPS_ISA {

CPUOPS_INLINE Vec clamp(Vec x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

constexpr int kLaneBits = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;

// Perfect shuffles of N vectors read as one array. Each round rotates the bits of every element's
// index left by one, so `kLaneBits` rounds transpose a square block.
template <int Rounds, int N>
CPUOPS_INLINE void riffle(Vec (&block)[N]) {
#if CPUOPS_LANES == 8
  if constexpr (N == kLanes && Rounds == kLaneBits) return transpose(block);
#endif
  CPUOPS_UNROLL
  for (int round = 0; round < Rounds; ++round) {
    Vec next[N];
    CPUOPS_UNROLL
    for (int i = 0; i < N / 2; ++i) zip(block[i], block[i + N / 2], next[2 * i], next[2 * i + 1]);
    CPUOPS_UNROLL
    for (int i = 0; i < N; ++i) block[i] = next[i];
  }
}

// Lane i of the result is the sum of the lanes of block[i], for a fraction of kLanes reductions.
template <int N = kLanes>
CPUOPS_INLINE Vec reduce_each(const Vec* block) {
  Vec halved[N / 2];
  CPUOPS_UNROLL
  for (int i = 0; i < N / 2; ++i) {
    Vec first, second;
    zip(block[i], block[i + N / 2], first, second);
    halved[i] = first + second;
  }
  if constexpr (N > 2) return reduce_each<N / 2>(halved);
  return halved[0];
}

}  // namespace cpuops::CPUOPS_ISA

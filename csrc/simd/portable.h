// Four lanes in plain C++: SSE2 on x86-64, and whatever the baseline has elsewhere.
// The comments here define each function for all instruction sets.
#pragma once

#include "simd/dot_int16.h"

namespace cpuops::CPUOPS_ISA {

constexpr int kRegisters = 16;

// Rough nanoseconds for an `fma` in a busy loop. Kernels state their costs in these.
constexpr double kFmaTime = 0.35;

// a·b + c, fused where the hardware can.
CPUOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// A NaN in `x` passes through both.
CPUOPS_INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
CPUOPS_INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }

CPUOPS_INLINE float reduce_add(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }

CPUOPS_INLINE int32_t reduce_max(VecI x) {
  const int32_t a = x[0] > x[1] ? x[0] : x[1], b = x[2] > x[3] ? x[2] : x[3];
  return a > b ? a : b;
}

// Interleaves the lanes of `a` and `b`: a0 b0 a1 b1 ...
CPUOPS_INLINE void zip(Vec a, Vec b, Vec& first, Vec& second) {
  first = Vec{a[0], b[0], a[1], b[1]};
  second = Vec{a[2], b[2], a[3], b[3]};
}

// Between 32-bit lanes and narrower integers in memory. The values must fit.
using Words = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

CPUOPS_INLINE VecU load_words(const void* from) {
  return __builtin_convertvector(load_as<Words>(from), VecU);
}

CPUOPS_INLINE void store_words(void* to, VecU x) {
  const Words words = __builtin_convertvector(x, Words);
  std::memcpy(to, &words, sizeof words);
}

// Unsigned, unlike those that are stored.
CPUOPS_INLINE VecI load_bytes(const void* from) {
  return __builtin_convertvector(load_as<Bytes>(from), VecI) & 0xff;
}

CPUOPS_INLINE void store_bytes(void* to, VecI x) {
  const Bytes bytes = __builtin_convertvector(x, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// IEEE half precision. Neither direction passes through a subnormal float, so both still work
// while subnormals are flushed.
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

CPUOPS_INLINE Vec load_float16(const void* from) {
  const VecU half = load_words(from);
  const VecI magnitude = VecI(half & 0x7fff);
  const VecU normal = (VecU(magnitude) << 13) + kHalfRebias;
  const VecU finite = magnitude < 0x400 ? VecU(to_float(magnitude) * 0x1p-24f) : normal;
  return Vec((magnitude < 0x7c00 ? finite : normal + kHalfRebias) | ((half & 0x8000) << 16));
}

CPUOPS_INLINE void store_float16(void* to, Vec x) {
  const Vec magnitude = abs(x);
  const VecU bits = VecU(magnitude);
  const VecU normal = (bits - kHalfRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats from 0.5 up are 2^-24 apart, as subnormal halves are: the addition rounds for us.
  const VecU subnormal = VecU(magnitude + 0.5f) - VecU(splat(0.5f));
  const VecU infinite = x == x ? splat_bits(0x7c00) : splat_bits(0x7e00);
  const VecU finite = magnitude < 0x1p-14f ? subnormal : normal;
  store_words(to, (magnitude < 0x1p16f ? finite : infinite) | ((VecU(x) >> 16) & 0x8000));
}

// Replaces each byte, which is under 16, with that entry of the table.
CPUOPS_INLINE VecU look_up_bytes(ByteTable table, VecU indices) {
  ByteTable found = ByteTable(indices);
  _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) found[i] = table[found[i]];
  return VecU(found);
}

// What `signed_dot4` wants added to its inputs: 128 where one operand must be unsigned.
constexpr float kInputZero = 0;

// As `dot4`, but for signed codes and whole int32 sums. Codes 0 and 1, and 2 and 3, must sum to at
// most ±128.
CPUOPS_INLINE VecI signed_dot4(VecI sums, VecU codes, VecU inputs) {
  return in_register(sums + dot_total(VecU(pair_products(codes, inputs))));
}

}  // namespace cpuops::CPUOPS_ISA

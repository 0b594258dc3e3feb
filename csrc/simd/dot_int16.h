// Byte dot products for CPUs with no instruction for them. The comments here define each function
// for all instruction sets.
//
// A sum starts from a `dot_seed`, takes some `dot4` steps and is read with `dot_total`.
#pragma once

namespace cpuops::CPUOPS_ISA {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr double kDotTime = 0.6;  // rough nanoseconds for a `dot4` in a busy loop
// A narrow lane is two int16 halves. A step adds two products to each, and the caller must keep
// them from overflowing. Codes are unsigned bytes, unless the dot product is signed.
constexpr bool kDotIsNarrow = true, kDotIsSigned = false;

// The lane that stands for `value`, which must fit a half. Seeds may be added and multiplied.
CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return uint32_t(value) << 16; }

// Adds to each lane the product of its four codes and its four signed input bytes.
CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  const Shorts even = Shorts(UnsignedShorts(inputs) << 8) >> 8, odd = Shorts(inputs) >> 8;
  // Left alone, the compiler regroups these additions into a tree and spills its products.
  const Shorts half = in_register(Shorts(sums) + (Shorts(codes) & 0xff) * even);
  return VecU(in_register(half + (Shorts(codes) >> 8) * odd));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return (VecI(sums << 16) >> 16) + (VecI(sums) >> 16); }

// What `signed_dot4` wants added to its inputs: 128 where one operand must be unsigned.
constexpr float kInputZero = 0;

// As `dot4`, but for signed codes and whole int32 sums. Codes 0 and 1, and 2 and 3, must sum to at
// most ±128.
CPUOPS_INLINE VecI signed_dot4(VecI sums, VecU codes, VecU inputs) {
  const auto even = [](VecU bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; };
  const auto odd = [](VecU bytes) { return Shorts(bytes) >> 8; };
  return in_register(sums + dot_total(VecU(even(codes) * even(inputs) + odd(codes) * odd(inputs))));
}

}  // namespace cpuops::CPUOPS_ISA

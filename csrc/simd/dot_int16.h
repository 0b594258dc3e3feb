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

CPUOPS_INLINE Shorts even_bytes(VecU x) { return Shorts(UnsignedShorts(x) << 8) >> 8; }
CPUOPS_INLINE Shorts odd_bytes(VecU x) { return Shorts(x) >> 8; }

// Each half is the dot product of its two signed bytes.
CPUOPS_INLINE Shorts pair_products(VecU a, VecU b) {
  return even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b);
}

// Adds to each lane the product of its four codes and its four signed input bytes.
CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  const Shorts even = even_bytes(inputs), odd = odd_bytes(inputs);
  // Left alone, the compiler regroups these additions into a tree and spills its products.
  const Shorts half = in_register(Shorts(sums) + (Shorts(codes) & 0xff) * even);
  return VecU(in_register(half + (Shorts(codes) >> 8) * odd));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return (VecI(sums << 16) >> 16) + (VecI(sums) >> 16); }

}  // namespace cpuops::CPUOPS_ISA

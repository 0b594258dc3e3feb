// Byte dot products for CPUs with no instruction for them. The comments here define each function
// for all instruction sets.
//
// A sum starts from `dot_seed`, takes up to eight `dot4` steps and is read with `dot_total`. Each
// lane is kept as two int16 halves, which cannot overflow: 16·3·127 + 32·127 < 2^15.
#pragma once

namespace cpuops::CPUOPS_ISA {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr double kDotTime = 0.6;  // rough nanoseconds for a `dot4` in a busy loop

// The lane that stands for `value`, which is at most 32·127 in size.
CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return uint16_t(value); }

// Adds to each lane the product of its four codes (0 to 3) and its four signed input bytes.
CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  const Shorts even = Shorts(UnsignedShorts(inputs) << 8) >> 8, odd = Shorts(inputs) >> 8;
  // Left alone, the compiler regroups these additions into a tree and spills its products.
  const Shorts half = in_register(Shorts(sums) + (Shorts(codes) & 0xff) * even);
  return VecU(in_register(half + (Shorts(codes) >> 8) * odd));
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return (VecI(sums << 16) >> 16) + (VecI(sums) >> 16); }

}  // namespace cpuops::CPUOPS_ISA

// AArch64 NEON, with or without the dot-product extension. See portable.h and dot_int16.h for what
// each function means.
#pragma once

#include <arm_neon.h>

#if !defined(__ARM_FEATURE_DOTPROD)
#include "simd/dot_int16.h"
#endif

namespace cpuops::CPUOPS_ISA {

constexpr int kRegisters = 32;
constexpr double kFmaTime = 0.2;

CPUOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

CPUOPS_INLINE Vec at_least(Vec x, Vec low) { return vmaxq_f32(x, low); }
CPUOPS_INLINE Vec at_most(Vec x, Vec high) { return vminq_f32(x, high); }

CPUOPS_INLINE float reduce_add(Vec x) { return vaddvq_f32(x); }
CPUOPS_INLINE int32_t reduce_max(VecI x) { return vmaxvq_s32(x); }

CPUOPS_INLINE void zip(Vec a, Vec b, Vec& first, Vec& second) {
  first = vzip1q_f32(a, b);
  second = vzip2q_f32(a, b);
}

CPUOPS_INLINE VecU load_words(const void* from) { return vmovl_u16(load_as<uint16x4_t>(from)); }

CPUOPS_INLINE void store_words(void* to, VecU x) {
  const uint16x4_t words = vmovn_u32(x);
  std::memcpy(to, &words, sizeof words);
}

CPUOPS_INLINE VecI load_bytes(const void* from) {
  return VecI(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(from))))));
}

CPUOPS_INLINE void store_bytes(void* to, VecI x) {
  const int16x4_t words = vmovn_s32(x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  std::memcpy(to, &bytes, kLanes);
}

CPUOPS_INLINE Vec load_float16(const void* from) {
  return vcvt_f32_f16(load_as<float16x4_t>(from));
}

CPUOPS_INLINE void store_float16(void* to, Vec x) {
  const float16x4_t halves = vcvt_f16_f32(x);
  std::memcpy(to, &halves, sizeof halves);
}

CPUOPS_INLINE VecU look_up_bytes(ByteTable table, VecU indices) {
  return VecU(vqtbl1q_s8(table, uint8x16_t(indices)));
}

#if defined(__ARM_FEATURE_DOTPROD)

constexpr double kDotTime = 0.18;
constexpr bool kDotIsNarrow = false, kDotIsSigned = true;

CPUOPS_INLINE uint32_t dot_seed(int32_t value) { return value; }

CPUOPS_INLINE VecU dot4(VecU sums, VecU codes, VecU inputs) {
  // By element, which saves the broadcast. Volatile, or GCC hoists all the loads and spills them.
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(inputs[0]));
  return sums;
}

CPUOPS_INLINE VecI dot_total(VecU sums) { return VecI(sums); }

#endif

constexpr float kInputZero = 0;

CPUOPS_INLINE VecI signed_dot4(VecI sums, VecU codes, VecU inputs) {
#if defined(__ARM_FEATURE_DOTPROD)
  return VecI(dot4(VecU(sums), codes, inputs));
#else
  return in_register(vpadalq_s16(sums, pair_products(codes, inputs)));
#endif
}

}  // namespace cpuops::CPUOPS_ISA

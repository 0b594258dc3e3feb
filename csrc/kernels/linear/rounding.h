// What the quantizers share.
#pragma once

#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

CPUOPS_INLINE VecI truncated(Vec x) { return __builtin_convertvector(x, VecI); }
CPUOPS_INLINE Vec rounded(Vec x) { return x + kRoundingShift - kRoundingShift; }  // if it is small

// Sizes are compared as integers, which puts a NaN above them all.
struct LargestSize {
  VecI bits = {};

  CPUOPS_INLINE_MEMBER void add(Vec x) { bits = VecI(abs(x)) > bits ? VecI(abs(x)) : bits; }
  CPUOPS_INLINE_MEMBER float value() const { return __builtin_bit_cast(float, reduce_max(bits)); }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

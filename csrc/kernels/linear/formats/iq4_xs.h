// d·(s − 32) times IQ4_NL's levels, with a 6-bit s for each 32 weights.
#pragma once

#include "kernels/linear/formats/iq4_nl.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct IQ4_XS : IQ4_NL {
  static constexpr const char* kName = "IQ4_XS";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 4, .halves = {0, 1}, .bytes = {2, 6}};

  static constexpr int low_bit(int i) { return stacked(8, 16, 4, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int span) {
    const VecI low = fields.byte(2 + span / 2) >> (span % 2 * 4) & 15;
    const VecI high = fields.byte(span / 4) >> (span % 4 * 2) & 3;
    return {fields.half(0) * to_float((low | high << 4) - 32)};
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

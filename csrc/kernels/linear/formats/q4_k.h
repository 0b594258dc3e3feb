// d·s·code − dmin·m, with a 6-bit s and m for each 32 weights.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q4_K : Decoder {
  static constexpr const char* kName = "Q4_K";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 4, .halves = {0, 2}, .bytes = {4, 12}};
  static constexpr Coding kCoding = {.largest = 15, .has_minimum = true};

  static constexpr int low_bit(int i) { return stacked(16, 32, 4, i); }
  // The last four spans keep their high bits in the spare bits of the first four.
  CPUOPS_INLINE Scale scale(Fields fields, int span) {
    VecI s = fields.byte(span % 4), m = fields.byte(4 + span % 4);
    if (span >= 4) {
      const VecI nibbles = fields.byte(4 + span);
      s = (nibbles & 15) | (s >> 2 & 48);
      m = nibbles >> 4 | (m >> 2 & 48);
    }
    return {fields.half(0) * to_float(s & 63), -fields.half(1) * to_float(m & 63)};
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

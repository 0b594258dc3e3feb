// d·s·code − dmin·m, where s and m are the nibbles of a byte for each 16 weights.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q2_K : Decoder {
  static constexpr const char* kName = "Q2_K";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 2, .halves = {80, 2}, .bytes = {0, 16}};
  static constexpr Coding kCoding = {.largest = 3, .span = 16, .has_minimum = true};

  static constexpr int low_bit(int i) { return stacked(16, 32, 2, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int span) {
    const VecI both = fields.byte(span);
    return {fields.half(0) * to_float(both & 15), -fields.half(1) * to_float(both >> 4)};
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

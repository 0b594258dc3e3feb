// d·(s − 32)·(code − 4), with a 6-bit s for each 16 weights.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q3_K : Decoder {
  static constexpr const char* kName = "Q3_K";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 2, .high_bits = 1, .halves = {108, 1}, .bytes = {96, 12}};
  static constexpr Coding kCoding = {.largest = 7, .offset = 4, .span = 16};

  static constexpr int low_bit(int i) { return stacked(32, 32, 2, i); }
  static constexpr int high_bit(int i) { return stacked(0, 32, 1, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int span) {
    const VecI low = fields.byte(span % 8) >> (span / 8 * 4) & 15;
    const VecI high = fields.byte(8 + span % 4) >> (span / 4 * 2) & 3;
    return {fields.half(0) * to_float((low | high << 4) - 32)};
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

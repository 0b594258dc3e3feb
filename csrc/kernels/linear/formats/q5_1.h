// d·code + m.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q5_1 : Decoder {
  static constexpr const char* kName = "Q5_1";
  static constexpr FileBlock kFile = {
      .weights = 32, .low_bits = 4, .high_bits = 1, .halves = {0, 2}};
  static constexpr Coding kCoding = {.largest = 31, .has_minimum = true};

  static constexpr int low_bit(int i) { return stacked(8, 16, 4, i); }
  static constexpr int high_bit(int i) { return bit(4) + i; }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0), fields.half(1)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

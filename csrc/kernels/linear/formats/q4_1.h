// d·code + m.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q4_1 : Decoder {
  static constexpr const char* kName = "Q4_1";
  static constexpr FileBlock kFile = {.weights = 32, .low_bits = 4, .halves = {0, 2}};
  static constexpr Coding kCoding = {.largest = 15, .has_minimum = true};

  static constexpr int low_bit(int i) { return stacked(4, 16, 4, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0), fields.half(1)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

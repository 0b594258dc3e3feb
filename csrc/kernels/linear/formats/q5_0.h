// d·(code − 16).
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q5_0 : Decoder {
  static constexpr const char* kName = "Q5_0";
  static constexpr FileBlock kFile = {
      .weights = 32, .low_bits = 4, .high_bits = 1, .halves = {0, 1}};
  static constexpr Coding kCoding = {.largest = 31, .offset = 16};

  static constexpr int low_bit(int i) { return stacked(6, 16, 4, i); }
  static constexpr int high_bit(int i) { return bit(2) + i; }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

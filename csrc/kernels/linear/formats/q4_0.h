// d·(code − 8).
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q4_0 : Decoder {
  static constexpr const char* kName = "Q4_0";
  static constexpr FileBlock kFile = {.weights = 32, .low_bits = 4, .halves = {0, 1}};
  static constexpr Coding kCoding = {.largest = 15, .offset = 8};

  static constexpr int low_bit(int i) { return stacked(2, 16, 4, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

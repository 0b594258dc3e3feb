// Ternary weights, d·(code − 1). Code 3 is legal too.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct PQ2_0 : Decoder {
  static constexpr const char* kName = "PQ2_0";
  static constexpr FileBlock kFile = {.weights = 128, .low_bits = 2, .halves = {0, 1}};
  static constexpr Coding kCoding = {.largest = 3, .offset = 1, .span = 128};

  static constexpr int low_bit(int i) { return bit(2) + 2 * i; }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

// d times a signed byte.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q8_0 : Decoder {
  static constexpr const char* kName = "Q8_0";
  static constexpr FileBlock kFile = {.weights = 32, .low_bits = 8, .halves = {0, 1}};
  static constexpr Coding kCoding = {.largest = 255, .offset = 128};

  static constexpr int low_bit(int i) { return bit(2 + i); }
  CPUOPS_INLINE VecU code(VecU stored) { return stored ^ 0x80808080u; }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

// d times one of 16 unevenly spaced levels.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct IQ4_NL : Decoder {
  static constexpr const char* kName = "IQ4_NL";
  static constexpr FileBlock kFile = {.weights = 32, .low_bits = 4, .halves = {0, 1}};
  static constexpr Coding kCoding = {.largest = 255, .offset = 128};
  static constexpr ByteTable kLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr ByteTable kCodes = kLevels ^ int8_t(-128);

  static constexpr int low_bit(int i) { return stacked(2, 16, 4, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int) { return {fields.half(0)}; }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

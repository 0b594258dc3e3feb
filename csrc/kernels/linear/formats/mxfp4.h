// A 4-bit float times 2^(e − 127). The floats are doubled into integers, and the scale is halved.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct MXFP4 : Decoder {
  static constexpr const char* kName = "MXFP4";
  static constexpr FileBlock kFile = {.weights = 32, .low_bits = 4, .bytes = {0, 1}};
  static constexpr Coding kCoding = {.largest = 31, .offset = 16};
  static constexpr ByteTable kDoubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr ByteTable kCodes = kDoubled + 16;

  static constexpr int low_bit(int i) { return stacked(1, 16, 4, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int) {
    const VecI e = fields.byte(0);
    return {Vec(e < 2 ? (e + 1) << 21 : (e - 1) << 23)};  // the two smallest are subnormal
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

// d·s·(code − 32), with a signed byte s for each 16 weights.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q6_K : Decoder {
  static constexpr const char* kName = "Q6_K";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 4, .high_bits = 2, .halves = {208, 1}, .bytes = {192, 16}};
  static constexpr Coding kCoding = {.largest = 63, .offset = 32, .span = 16};

  static constexpr int low_bit(int i) { return stacked(0, 64, 4, i); }
  static constexpr int high_bit(int i) { return stacked(128, 32, 2, i); }
  CPUOPS_INLINE Scale scale(Fields fields, int span) {
    return {fields.half(0) * to_float((fields.byte(span) ^ 128) - 128)};
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

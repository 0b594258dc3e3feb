// Q4_K's scales, on codes of five bits.
#pragma once

#include "kernels/linear/formats/q4_k.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Q5_K : Q4_K {
  static constexpr const char* kName = "Q5_K";
  static constexpr FileBlock kFile = {
      .weights = 256, .low_bits = 4, .high_bits = 1, .halves = {0, 2}, .bytes = {4, 12}};
  static constexpr Coding kCoding = {.largest = 31, .has_minimum = true};

  static constexpr int low_bit(int i) { return stacked(48, 32, 4, i); }
  static constexpr int high_bit(int i) { return stacked(16, 32, 1, i); }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA

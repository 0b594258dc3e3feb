// Random matrices of each format, with their weights decoded from GGUF's blocks one at a time.
#pragma once

#include <vector>

#include "checks.h"

namespace cpuops::test {

// Weight `i` of one of GGUF's blocks.
double weight_in(const char* format, const uint8_t* block, int i);

class Packed {
 public:
  // `bytes` gives every byte of the blocks but their fp16 or exponent scales, which are random.
  Packed(const Isa& isa, int format, int64_t outputs, int64_t inputs,
         const Elements& bytes = uniform(0, 256));

  operator const linear::Weights&() const { return weights; }
  double operator()(int64_t output, int64_t input) const {
    return values_[output * inputs + input];
  }
  // The sum of the sizes of a weight's terms, by which its rounding is judged.
  double size(int64_t output, int64_t input) const { return sizes_[output * inputs + input]; }

  const char* const name;
  const int64_t outputs, inputs;
  linear::Weights weights;

 private:
  Guarded data_;
  std::vector<double> values_, sizes_;
};

}  // namespace cpuops::test

// Rounds float weights into GGUF's blocks, or into R8's.
#pragma once

#include "kernels/matrix.h"

namespace cpuops::linear {

struct Quantizer {
  const char* name;
  int64_t block_weights, block_bytes;
  float limit;  // the least size of a weight that it cannot hold
  double time;  // rough nanoseconds for a weight
  // Writes rows of blocks side by side. Returns the largest size among the weights, or a NaN.
  float (*quantize)(Matrix weights, int64_t rows, int64_t inputs, uint8_t* blocks);
};

struct QuantizerTable {
  const Quantizer* rows;
  int count;
};

// These take one row of weights. Each array of floats is padded with zeros to whole vectors.
struct R8Quantizer {
  // For the columns' factors. Takes the sizes of `row` times `inverses`, over the largest of those.
  // Adds their squares to `squares`, and raises `peaks` to them. Returns as `quantize` does.
  float (*add_sizes)(const float* row, int64_t inputs, const float* inverses, float* squares,
                     float* peaks);
  // Writes a rotated row's scale and codes.
  void (*round)(const float* row, int64_t inputs, uint8_t* to);
};

}  // namespace cpuops::linear

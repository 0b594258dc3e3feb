// Whole matrices of floats into blocks. No result depends on the number of threads.
#pragma once

#include "isa/isa.h"

namespace cpuops::linear {

struct DenseMatrix {
  Matrix weights;
  int64_t outputs, inputs;
};

// Returns the largest size among the weights, or a NaN. The blocks are of no use past the limit.
float quantize(const Quantizer& quantizer, const DenseMatrix& matrix, uint8_t* blocks);

// Each column's sum of squares and its largest size, once it is multiplied by its one of
// `inverses` and each row is divided by its largest size. Returns as `quantize` does.
float r8_column_sizes(const Isa& isa, const DenseMatrix& matrix, Matrix inverses, float* squares,
                      float* peaks);

// All the rows of R8's blocks but the last. `inverses` are those of the columns' factors.
void quantize_r8(const Isa& isa, const DenseMatrix& matrix, Matrix inverses, uint8_t* blocks);

}  // namespace cpuops::linear

// The greedy choice among a vocabulary's scores. On one thread it would outlast a layer on many.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// For each float32 row with a column stride of 1: its first NaN, or else its first largest score.
void argmax(Matrix scores, int64_t rows, int64_t columns, int64_t* places);

}  // namespace cpuops

// Threaded passes over the rows of a matrix, which ops and larger plans share.
#pragma once

#include "isa/isa.h"

namespace cpuops {

// Each matrix has a column stride of 1, and all have one dtype. `up` and `grad_up` may be absent.
void activation_forward(const Isa& isa, const Activation& activation, int64_t rows, int64_t columns,
                        Matrix gate, Matrix up, Matrix out);
void activation_backward(const Isa& isa, const Activation& activation, int64_t rows,
                         int64_t columns, Matrix gate, Matrix up, Matrix grad_out, Matrix grad_gate,
                         Matrix grad_up);

// to[0] = the sum of the rows of `from`, added in order.
void sum_rows(const Isa& isa, Matrix from, int64_t rows, int64_t columns, Matrix to);

}  // namespace cpuops

// Whole matrices into and out of the kernels' layout. See Note [Packed layout].
#pragma once

#include "isa/isa.h"

namespace cpuops::linear {

// Even an empty matrix has a strip, so that its size always tells its inputs.
inline int64_t padded_outputs(int64_t outputs) { return round_up(outputs ? outputs : 1, kStrip); }

// The matrix at `data`, which has the size of `padded_outputs` rows of the file.
Weights weights_at(const Isa& isa, uint8_t* data, int format, int64_t outputs, int64_t inputs);

// `stride` is the bytes from a row of blocks to the next.
void pack(const Isa& isa, const uint8_t* blocks, int64_t stride, int64_t outputs,
          const Weights& weights);
void unpack(const Isa& isa, const Weights& weights, int64_t outputs, uint8_t* blocks,
            int64_t stride);

// Whether the matrix is PQ2_0 with no code 3.
bool is_ternary(const Weights& weights, int64_t outputs);

}  // namespace cpuops::linear

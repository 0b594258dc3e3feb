// Whole matrices into and out of the kernels' layout. See Note [Packed layout].
#pragma once

#include "isa/isa.h"

namespace cpuops::linear {

// Even an empty matrix has a strip, so that its size always tells its inputs.
inline int64_t padded_outputs(int64_t outputs) { return round_up(outputs ? outputs : 1, kStrip); }

// The bytes of a packed matrix.
int64_t packed_bytes(const Isa& isa, int format, int64_t outputs, int64_t inputs);

Weights weights_at(const Isa& isa, uint8_t* data, int format, int64_t outputs, int64_t inputs);

// R8's blocks have a row for each output, with its float scale and its codes. A last row has four
// zeros, and for each column a sign bit over an exponent e, for a factor of 2^(e − 64), or of 0.
constexpr int64_t kR8ScaleBytes = sizeof(float);

// The first output of R8's blocks with neighbouring codes that sum past ±128, or else `outputs`.
int64_t first_unbounded(const uint8_t* blocks, int64_t stride, int64_t outputs, int64_t inputs);

// `stride` is the bytes from a row of blocks to the next.
void pack(const Isa& isa, const uint8_t* blocks, int64_t stride, int64_t outputs,
          const Weights& weights);
void unpack(const Isa& isa, const Weights& weights, int64_t outputs, uint8_t* blocks,
            int64_t stride);

// Whether the matrix is PQ2_0 with no code 3.
bool is_ternary(const Weights& weights, int64_t outputs);

}  // namespace cpuops::linear

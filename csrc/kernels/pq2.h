// Products with 2-bit weights. A weight is (code − 1)·d, with one fp16 d for each 128 inputs.
//
// Note [Packed layout]
// Outputs are taken 16 at a time, a tile. For each tile and block of 128 inputs there are eight
// 64-byte lines of codes. In line j, output n owns four bytes, and bits 2p and 2p+1 of its byte b
// hold input 16j + 4p + b. A shift and a mask thus give every 32-bit lane four adjacent inputs of
// its own output, ready for a byte dot product with four broadcast activations, whatever the
// vector width. The scales lie apart, in the same order, so that the lines stay aligned.
#pragma once

#include "kernels/matrix.h"

namespace cpuops::pq2 {

constexpr int64_t kBlock = 128;  // inputs that share a weight scale
constexpr int64_t kGroup = 32;   // inputs that share an activation scale
constexpr int64_t kGroups = kBlock / kGroup;
constexpr int64_t kTile = 16;   // outputs packed together
constexpr int64_t kStrip = 64;  // outputs multiplied together; matrices are padded to whole strips
constexpr int64_t kLineBytes = 64;
constexpr int64_t kCodeBytes = kTile * kBlock / 4;  // of one tile and block
constexpr int64_t kScaleBytes = kTile * 2;

struct Weights {
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t blocks;

  CPUOPS_SHARED const uint8_t* codes_at(int64_t output, int64_t block) const {
    return codes + (output / kTile * blocks + block) * kCodeBytes + output % kTile * 4;
  }
  CPUOPS_SHARED const uint8_t* scales_at(int64_t output, int64_t block) const {
    return scales + (output / kTile * blocks + block) * kScaleBytes + output % kTile * 2;
  }
};

// One block of one row of activations.
struct QuantizedBlock {
  int8_t values[kBlock];
  float scales[kGroups];
  uint32_t seeds[kGroups];  // minus each group's sum, which turns codes into code − 1
};

// Activations lie block by block, so that a pass over the rows reads them in order.
template <class Block>
struct Inputs {
  const Block* data;
  int64_t rows;
  int64_t block_stride;
};

struct FloatBlock {
  float values[kBlock];
};

// `sums` is one [rows, kStrip] for each strip of the outputs. A call that starts inside a strip
// ends in it.
template <class Block>
struct PackedProduct {
  Tiles tiles;
  void (*multiply)(Inputs<Block>, Weights, int64_t first_output, int64_t outputs, float* sums,
                   float* scratch);
};

struct Int8Kernels {
  PackedProduct<QuantizedBlock> product;
  // Fills `groups` groups of `to`, from `first_group` on.
  void (*quantize)(const float* from, int64_t first_group, int64_t groups, QuantizedBlock* to);
};

struct FloatKernels {
  PackedProduct<FloatBlock> product;
  // sums[rows, kBlock] += grad[rows, outputs]·weights[outputs, block]. It has the product's tiles,
  // and needs rows·kStrip more scratch.
  void (*add_transposed)(Matrix grad, int64_t rows, int64_t outputs, Weights, int64_t block,
                         float* sums, float* scratch);
  void (*dequantize_row)(Weights, int64_t output, float* to);
  void (*add_bias)(Matrix bias, int64_t rows, int64_t outputs, float* sums);
  // The orthonormal Walsh-Hadamard transform of each run of `size`. `count` is whole blocks.
  void (*hadamard)(float* x, int64_t count, int64_t size);
  void (*apply_signs)(float* x, int64_t count, const int8_t* signs);
};

}  // namespace cpuops::pq2

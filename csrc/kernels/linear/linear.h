// Products with packed weights of any format. A weight is scale·(code − offset) + minimum.
//
// Note [Packed layout]
// Outputs are taken 16 at a time, a tile, and inputs 32 at a time, a group. A tile's group has a
// 64-byte line for each bit of a code: first the plane of the codes' low bits, then that of any
// high bits. In every line, output n owns bytes 4n to 4n + 3. They hold four adjacent inputs, a
// step, in their lowest bits, the next step above that, and so on. A shift and a mask thus give
// every 32-bit lane four inputs of its own output, ready for a byte dot product with four broadcast
// activations, whatever the vector width.
//
// The scales lie apart, so that the lines stay aligned. For each tile and block of the file they
// are the file's own fields, the fp16 ones first, each as a run of 16 outputs.
//
// Note [R8]
// One scale for a whole row keeps float steps out of the product's loop, but an outlier ruins it.
// So R8 first spreads the outliers, by the same rotation of a row of weights and of an input:
//   1. Each input is multiplied by its column's factor, and each weight divided by it. A factor has
//      a random sign, and its size is 1 unless the column's weights are far off the others'.
//   2. Each whole run of 128 gets the Hadamard transform. Fewer inputs have shorter runs.
//   3. If inputs are left over, the last 128 get their factors' signs and the transform once more.
// The codes of inputs 2i and 2i + 1 sum to at most ±128, so x86's products of byte pairs never
// saturate. They lie as one 8-bit plane, padded to whole groups. Then come a tile's 16 scales and
// the 16 sums of its rows' codes, for each tile, and last the factors. All of those are floats.
#pragma once

#include "kernels/matrix.h"

namespace cpuops::linear {

constexpr int64_t kGroup = 32;   // inputs that share an activation scale
constexpr int64_t kBlock = 128;  // inputs multiplied together; a row may end in part of a block
constexpr int64_t kGroups = kBlock / kGroup;
constexpr int64_t kTile = 16;   // outputs packed together
constexpr int64_t kStrip = 64;  // outputs multiplied together; matrices are padded to whole strips
constexpr int64_t kLineBytes = 64;
constexpr int64_t kRun = 128;  // of R8's rotation
constexpr int64_t kR8TileScaleBytes = 2 * kTile * sizeof(float);

constexpr int kTernary = 0, kQ8 = 1;  // the rows of PQ2_0 and Q8_0 in each table of formats
constexpr int kR8 = -1;               // which has no row, since it has no blocks

struct Weights {
  int format;
  int64_t inputs;
  uint8_t *codes, *scales;
  int64_t tile_code_bytes, tile_scale_bytes;
  uint8_t* factors;  // only in R8

  CPUOPS_SHARED int64_t blocks() const { return ceil_div(inputs, kBlock); }
  CPUOPS_SHARED uint8_t* codes_of(int64_t output) const {
    return codes + output / kTile * tile_code_bytes + output % kTile * 4;
  }
  CPUOPS_SHARED uint8_t* r8_scale_of(int64_t output) const {
    return scales + output / kTile * kR8TileScaleBytes + output % kTile * sizeof(float);
  }
};

// A format as GGUF stores it, and the way between that and the kernels' layout.
struct Format {
  const char* name;
  int64_t block_weights, block_bytes, code_bits;
  void (*pack_row)(const uint8_t* blocks, const Weights&, int64_t output);
  void (*unpack_row)(const Weights&, int64_t output, uint8_t* blocks);
};

struct FormatTable {
  const Format* rows;
  int count;
};

// One block of one row of activations.
struct QuantizedBlock {
  int8_t values[kBlock];
  float scales[kGroups];
  float sums[kGroups];  // of each group's values, which a minimum multiplies
  // Minus that sum, and minus that of the group's first half, as the start of a dot product.
  uint32_t seeds[kGroups], half_seeds[kGroups];
};

struct FloatBlock {
  float values[kBlock];
};

// Activations lie block by block, so that a pass over the rows reads them in order.
template <class Block>
struct Inputs {
  const Block* data;
  int64_t rows;
  int64_t block_stride;
};

// `sums` is one [rows, kStrip] for each strip of the outputs. A call that starts inside a strip
// ends in it.
template <class Block>
struct PackedProduct {
  Tiles tiles;
  void (*multiply)(Inputs<Block>, const Weights&, int64_t first_output, int64_t outputs,
                   float* sums, float* scratch);
};

struct Int8Kernels {
  const PackedProduct<QuantizedBlock>* products;  // for each format; only their times differ
  // Fills `groups` groups of `to`, from `first_group` on.
  void (*quantize)(const float* from, int64_t first_group, int64_t groups, QuantizedBlock* to);
};

// R8's activations. A row has its scale and a bound for each run (Note [Short sums]), and then,
// from a new line, its bytes.
struct R8Rows {
  uint8_t *data, *values;
  int64_t stride;

  CPUOPS_SHARED static int64_t stride_for(int64_t inputs) {
    return round_up(4 + 2 * ceil_div(inputs, kRun), kLineBytes) + round_up(inputs, kLineBytes);
  }
  CPUOPS_SHARED static R8Rows at(void* data, int64_t inputs) {
    uint8_t* const first = static_cast<uint8_t*>(data);
    return {first, first + stride_for(inputs) - round_up(inputs, kLineBytes), stride_for(inputs)};
  }
  CPUOPS_SHARED R8Rows from(int64_t row) const {
    return {data + row * stride, values + row * stride, stride};
  }
  CPUOPS_SHARED uint8_t* bound_of(int64_t run) const { return data + 4 + 2 * run; }
};

// Where R8's product leaves x·weightᵀ + bias, in whole tiles.
struct R8Results {
  const float* bias;
  float* data;
  int64_t stride;
};

struct R8Kernels {
  Tiles tiles;
  // For outputs within one strip. `sums` is [rows, kStrip] of scratch, and may be the results too.
  void (*multiply)(R8Rows, int64_t rows, const Weights&, int64_t first_output, int64_t outputs,
                   float* sums, R8Results);
  void (*quantize)(const float* from, int64_t count, R8Rows to);  // one row, of whole groups
};

constexpr int64_t kRowsAhead = 3;  // how far off an upcoming row should be

// These take R8's matrix as it is stored, still rotated, and padded to whole groups.
struct FloatKernels {
  PackedProduct<FloatBlock> product;
  // sums[rows, kBlock] += grad[rows, outputs]·weights[outputs, block]. It has the product's tiles,
  // and needs twice its scratch and rows·kStrip more.
  void (*add_transposed)(Matrix grad, int64_t rows, int64_t outputs, const Weights&, int64_t block,
                         float* sums, float* scratch);
  // A row has a line of memory for every few weights, so this also prefetches an `upcoming` one.
  void (*dequantize_row)(const Weights&, int64_t output, int64_t upcoming, float* to);
  void (*add_bias)(Matrix bias, int64_t rows, int64_t outputs, float* sums);
};

struct RotationKernels {
  // The orthonormal Walsh-Hadamard transform of each run of `size`.
  void (*hadamard)(float* x, int64_t count, int64_t size);
  void (*apply_signs)(float* x, int64_t count, const int8_t* signs);
  // What R8 does to an input, and the transpose of that. `from` may be `to`.
  void (*rotate)(const float* from, float* to, int64_t count, const uint8_t* factors);
  void (*rotate_transposed)(float* x, int64_t count, const uint8_t* factors);
};

}  // namespace cpuops::linear

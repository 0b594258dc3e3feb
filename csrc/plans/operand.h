// The activations of a product, and one thread's way to multiply them.
#pragma once

#include "plans/layer.h"
#include "plans/memory.h"
#include "plans/tiling.h"

namespace cpuops::linear {

// Long inputs are taken this many rows at a time, which bounds the prepared copy.
constexpr int64_t kSlabRows = 576;

template <class Body>
void for_each_slab(int64_t rows, Body body) {
  if (rows == 0) return;
  const int64_t slab = even_share(rows, kSlabRows, 48);
  for (int64_t first = 0; first < rows; first += slab) body(first, std::min(slab, rows - first));
}

// A slab of activations as the kernels read them: rotated, and quantized or widened.
class Operand {
 public:
  // For `layer`, and any other that takes its input as that does. Many rows are prepared now, in
  // parallel. A few are left for each thread to prepare for itself, which is quicker than waiting.
  Operand(const Isa& isa, Matrix x, int64_t rows, const Layer& layer, Precision precision,
          Rotation rotation);
  // Room for int8 blocks that the caller fills in, through `quantize`.
  Operand(const Isa& isa, int64_t rows, int64_t features);

  // Takes whole groups of features, within one strip.
  void quantize(int64_t row, Range strip, const float* values) const;

  const Isa& isa;
  const int64_t rows, features;
  const Precision precision;

 private:
  friend class Multiplier;

  bool is_r8() const { return factors_ && precision == Precision::kInt8; }
  int64_t padded_features() const { return round_up(features, kGroup); }
  int64_t prepared_floats(int64_t rows) const;
  void prepare_row(int64_t row, float* blocks, float* widened) const;

  Matrix x_ = {};
  Rotation rotation_;
  const uint8_t* factors_ = nullptr;
  Buffer shared_;
};

// The items of the quickest kernel for so many rows of `layer`, in a job of `all_outputs`.
Tiling tiling_for(const Isa& isa, Precision precision, const Layer& layer, int64_t rows,
                  int64_t all_outputs);

// The most that a thread's items need: rows, and floats for one result and for the kernels'
// scratch.
struct Room {
  int64_t rows = 0, result = 0, scratch = 0;

  void fit(const Isa& isa, const Tiling& tiling);
};

class Multiplier {
 public:
  // With `sources`, row r means row sources[r] of the operand, which is then not for R8.
  Multiplier(const Operand& operand, Room room, int results, const int64_t* sources = nullptr);

  // Computes an item of x·weightᵀ + bias, as one [rows, kStrip] for each strip of its outputs.
  float* multiply(const Layer& layer, const Tiling& tiling, Range rows, Range outputs,
                  int result = 0);
  void multiply_into(Matrix out, const Layer& layer, const Tiling& tiling, Range rows,
                     Range outputs);

  // Of the room's size, and free between two items.
  float* scratch() const { return scratch_; }

 private:
  template <class Block>
  Inputs<Block> inputs_of(Range rows);
  void multiply_r8(const Layer& layer, Range rows, Range outputs, float* sums, float* to,
                   int64_t to_stride) const;

  const Operand& operand_;
  const int64_t* const sources_;
  const int64_t result_floats_;
  float *blocks_, *gathered_, *results_, *scratch_;
  Range gathered_rows_ = {};
};

}  // namespace cpuops::linear

// Threaded products of rows with packed matrices, which the pq2 ops are assembled from.
#pragma once

#include <span>

#include "ops/parallel.h"
#include "ops/pq2_layer.h"

namespace cpuops::pq2 {

// Long inputs are taken this many rows at a time, which bounds the prepared copy.
constexpr int64_t kSlabRows = 576;
// The most rows of one work item: their sums and an unpacked panel share L1.
constexpr int64_t kItemRows = 96;

enum class Precision { kInt8, kFloat };

Precision checked_precision(std::string_view activations);

template <class Body>
void for_each_slab(int64_t rows, Body body) {
  if (rows == 0) return;
  const int64_t slab = ceil_div(rows, ceil_div(rows, kSlabRows));
  for (int64_t first = 0; first < rows; first += slab) body(first, std::min(slab, rows - first));
}

// A slab of activations as the kernels read them: rotated, and quantized or widened.
class Operand {
 public:
  // Many rows are prepared now, in parallel. A few are left for each thread to prepare for itself,
  // which is quicker than waiting for another.
  Operand(const Isa& isa, Matrix x, int64_t rows, int64_t features, Precision precision,
          const Rotation& rotation);
  // Room for int8 activations that the caller fills in, through `quantize`.
  Operand(const Isa& isa, int64_t rows, int64_t features);

  void quantize(int64_t row, int64_t first_feature, const float* strip) const;

  // One thread's access to the operand, with scratch for `strips` results.
  class Multiplier {
   public:
    Multiplier(const Operand& operand, int strips);
    // Leaves rows × outputs of x·weightᵀ + bias in result `strip`, as rows of kStrip floats.
    float* multiply(const Layer& layer, Range rows, Range outputs, int strip = 0) const;

   private:
    const Operand& operand_;
    const void* blocks_;
    float *panel_, *sums_;
  };

  const Isa& isa;
  const int64_t rows, features;
  const Precision precision;

  // Items of work are cut from rows and outputs like this.
  int64_t row_batches() const { return ceil_div(rows, kItemRows); }
  Range row_batch(int64_t index) const;
  int64_t least_outputs() const {
    return precision == Precision::kInt8 && rows <= kStreamedRows ? kTile : kStrip;
  }
  double output_time() const;

 private:
  int64_t prepared_floats() const;
  void prepare_row(int64_t row, float* blocks, float* widened) const;

  Matrix x_ = {};
  const Rotation* rotation_ = nullptr;
  Tensor shared_;
};

struct Destination {
  const Layer* layer;
  Matrix out;
};

// out = x·weightᵀ + bias for each destination, in one parallel region.
void multiply(const Operand& x, std::span<const Destination> destinations);

// grad_x = Σ grad·weight over the sources, taken back through the rotation.
void multiply_transposed(const Isa& isa, int64_t rows, std::span<const Destination> sources,
                         const Rotation& rotation, Matrix grad_x);

}  // namespace cpuops::pq2

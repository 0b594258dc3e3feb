// Threaded products of rows with packed matrices, which the pq2 ops are assembled from.
#pragma once

#include <span>

#include "ops/parallel.h"
#include "ops/pq2_layer.h"
#include "ops/tiling.h"

namespace cpuops::pq2 {

// Long inputs are taken this many rows at a time, which bounds the prepared copy.
constexpr int64_t kSlabRows = 576;

enum class Precision { kInt8, kFloat };

Precision checked_precision(std::string_view activations);

template <class Body>
void for_each_slab(int64_t rows, Body body) {
  if (rows == 0) return;
  const int64_t slab = even_share(rows, kSlabRows, 48);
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

  // One thread's access to the operand, with scratch for `results` results.
  class Multiplier {
   public:
    Multiplier(const Operand& operand, const Tiling& tiling, int results);
    // Computes an item of x·weightᵀ + bias, as one [rows, kStrip] for each strip of its outputs.
    float* multiply(const Layer& layer, Range rows, Range outputs, int result = 0) const;

   private:
    const Operand& operand_;
    const bool may_look_up_;
    const void* blocks_;
    const int64_t result_floats_;
    float *results_, *scratch_;
  };

  const Isa& isa;
  const int64_t rows, features;
  const Precision precision;

  Tiling tiling(int64_t outputs) const;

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

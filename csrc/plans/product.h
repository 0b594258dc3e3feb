// Threaded products of rows with packed matrices.
#pragma once

#include <span>
#include <vector>

#include "plans/dense.h"

namespace cpuops::linear {

// Some rows of the operand times one layer. Row 0 of `out` is for the first of them.
struct Destination {
  const Layer* layer;
  Range rows;
  Matrix out;
};

// out = x·weightᵀ + bias for each destination, in one parallel region. Binding chooses each
// destination's kernel and cuts it into items. It can then run on one operand after another.
class Product {
 public:
  // The `dense` products have inputs of their own, and only share the region.
  Product(const Isa& isa, Precision precision, std::span<const Destination> destinations,
          std::vector<DenseProduct> dense = {});

  void run(const Operand& x) const;

 private:
  std::vector<Destination> destinations_;
  std::vector<DenseProduct> dense_;
  Items items_;
};

// grad_x = Σ grad·weight over the sources, taken back through the rotation. Each source's `out` is
// its gradient, and all have the same rows.
void multiply_transposed(const Isa& isa, std::span<const Destination> sources, Rotation rotation,
                         Matrix grad_x);

// out[i] = row indices[i] of `table`, taken back through the rotation.
void look_up_rows(const Isa& isa, const Layer& table, std::span<const int64_t> indices,
                  Rotation rotation, Matrix out);

}  // namespace cpuops::linear

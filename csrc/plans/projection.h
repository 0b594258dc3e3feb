// A linear layer of a larger plan, packed or dense.
#pragma once

#include <initializer_list>

#include "plans/layer.h"

namespace cpuops {

struct Projection {
  linear::Layer layer = {};  // of a dense one, only the sizes and the bias
  linear::Precision precision = {};
  linear::Rotation rotation = {};
  Matrix dense = {};  // [outputs, inputs] with a column stride of 1, or absent

  static Projection of_dense(Matrix weight, int64_t outputs, int64_t inputs) {
    Projection projection = {.dense = weight};
    projection.layer.outputs = outputs;
    projection.layer.weights.inputs = inputs;
    return projection;
  }

  int64_t inputs() const { return layer.inputs(); }
  int64_t outputs() const { return layer.outputs; }

  // Whether both are packed, with one precision and one rotation.
  bool is_alike(const Projection& other) const;
};

struct Projected {
  const Projection* by;  // null leaves it out
  Matrix out;
};

// out = x·weightᵀ + bias for each, in as few jobs as they allow. `x` is float32 with a column
// stride of 1.
void project(const Isa& isa, Matrix x, int64_t rows, std::initializer_list<Projected> all);

}  // namespace cpuops

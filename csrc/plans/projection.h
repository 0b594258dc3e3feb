// Several linear layers on one input, packed or dense.
#pragma once

#include <span>

#include "plans/layer.h"

namespace cpuops {

struct Projection {
  linear::Layer layer = {};  // of a dense one, only the sizes and the bias
  linear::Precision precision = {};
  linear::Rotation rotation = {};
  Matrix dense = {};  // [outputs, inputs], or absent

  static Projection of_dense(Matrix weight, int64_t outputs, int64_t inputs) {
    Projection projection = {.dense = weight};
    projection.layer.outputs = outputs;
    projection.layer.weights.inputs = inputs;
    return projection;
  }

  int64_t inputs() const { return layer.inputs(); }
  int64_t outputs() const { return layer.outputs; }

  // Whether one prepared copy of an input serves both of these packed layers.
  bool takes_input_as(const Projection& other) const;
};

struct Projected {
  Projection by;
  Matrix out;
};

// out = x·weightᵀ + bias for each. Packed layers that take their input alike share its preparation
// and one parallel region, which the dense ones join. For those, `x` is float32 with a column
// stride of 1.
void project(const Isa& isa, Matrix x, int64_t rows, std::span<const Projected> all);

namespace linear {

struct Result {
  const Layer* layer;
  Matrix out;
};

// `project`, for packed layers of one precision and one rotation.
void multiply(const Isa& isa, Matrix x, int64_t rows, Precision precision, Rotation rotation,
              std::span<const Result> results);

}  // namespace linear
}  // namespace cpuops

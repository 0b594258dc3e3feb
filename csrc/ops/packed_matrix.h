// From the tensors of a packed layer to what the plans take, with every check.
#pragma once

#include "ops/checks.h"
#include "plans/layer.h"

namespace cpuops::linear {

// What errors call a matrix and its number of rows.
struct ArgumentNames {
  const char* data = "data";
  const char* outputs = "out_features";
  const char* bias = "bias";
};

// Short names, for the long lists of arguments.
using Required = const Tensor&;
using Optional = const OptionalTensor&;
using Name = std::string_view;

struct CheckedLayer : Layer {
  // Checks the header of `data` against its size, `format` and `outputs`.
  CheckedLayer(const Tensor& data, std::string_view format, int64_t outputs,
               const OptionalTensor& bias = {});

 private:
  Tensor storage_;
};

// [experts, bytes], with a packed matrix in each row, and perhaps [experts, outputs] of biases.
// Each matrix is checked when it is asked for.
class CheckedStack {
  const Tensor storage_;
  const ArgumentNames names_;
  const std::string_view format_;
  Matrix biases_ = {};

 public:
  CheckedStack(ArgumentNames names, const Tensor& data, std::string_view format, int64_t outputs,
               const OptionalTensor& bias = {});

  int64_t count() const { return storage_.size(0); }
  Layer operator[](int64_t expert) const;

  const Layer first;
};

struct CheckedRotation : Rotation {
  CheckedRotation(const OptionalTensor& signs, int64_t size, int64_t features);

 private:
  Tensor storage_;
};

void check_inputs(const Tensor& x, int64_t inputs);
void check_down_inputs(const Layer& down, int64_t hidden_features);

// A contiguous int64 copy, so that nobody can change it once it has been checked.
Tensor checked_indices(const Tensor& indices, int64_t limit);

inline Precision checked_precision(std::string_view activations) {
  return Precision(check_choice("activations", activations, {"int8", "float"}));
}

}  // namespace cpuops::linear

// From the tensors of a packed layer to what the plans take, with every check.
#pragma once

#include "ops/checks.h"
#include "plans/layer.h"

namespace cpuops::linear {

// The pq2_* ops are the packed_* ops with this format.
constexpr std::string_view kTernaryName = "PQ2_0";

struct CheckedLayer : Layer {
  // Checks the header of `data` against its size, `format` and `outputs`.
  CheckedLayer(const Tensor& data, std::string_view format, int64_t outputs,
               const OptionalTensor& bias = {});

  void check_input(const Tensor& x) const;

 private:
  Tensor storage_;
};

struct CheckedRotation : Rotation {
  CheckedRotation(const OptionalTensor& signs, int64_t size, int64_t features);

 private:
  Tensor storage_;
};

inline Precision checked_precision(std::string_view activations) {
  return Precision(check_choice("activations", activations, {"int8", "float"}));
}

}  // namespace cpuops::linear

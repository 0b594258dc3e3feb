// From the tuples that Python passes to the parts of a decoder, with every check.
#pragma once

#include <tuple>

#include "ops/held_memory.h"
#include "ops/packed_matrix.h"
#include "plans/decoder/decoder.h"

namespace cpuops::decoder {

// The matrix, its format or None if it is dense, its outputs, the bias, `activations`, and the
// rotation's signs and block size.
using LinearArguments = std::tuple<Tensor, std::optional<std::string>, int64_t, OptionalTensor,
                                   std::string, OptionalTensor, int64_t>;
// The weight, eps and zero_centered.
using NormArguments = std::tuple<Tensor, double, bool>;
// The name, beta and linear_beta.
using ActivationArguments = std::tuple<std::string, double, std::optional<double>>;
// Gate, up and down.
using MlpArguments =
    std::tuple<LinearArguments, LinearArguments, LinearArguments, ActivationArguments>;
// The stack, its format and its outputs.
using StackArguments = std::tuple<Tensor, std::string, int64_t>;

// Makes parts, and keeps the memory that they point into, whatever becomes of its tensors.
class Parts {
 public:
  // Negative `outputs` may be any.
  Projection projection(const char* name, const LinearArguments& arguments, int64_t inputs,
                        int64_t outputs = -1);
  Norm norm(const std::optional<NormArguments>& arguments, int64_t width);
  GatedMlp mlp(const MlpArguments& arguments, int64_t width);
  std::vector<linear::GatedLayers> experts(const StackArguments& gate, const StackArguments& up,
                                           const StackArguments& down, int64_t width);
  // Contiguous floats of this shape.
  Tensor floats(const char* name, const Tensor& tensor, at::IntArrayRef shape, const char* layout);

  bool is_lost() const { return memory_.is_lost(); }

 private:
  Tensor held(const Tensor& tensor);

  HeldMemory memory_;
};

}  // namespace cpuops::decoder

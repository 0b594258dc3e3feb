#include "ops/decoder_parts.h"

#include "ops/activation.h"
#include "ops/tensors.h"

namespace cpuops::decoder {

Tensor Parts::held(const Tensor& tensor) {
  Tensor contiguous = tensor.contiguous();
  memory_.hold(contiguous);
  return contiguous;
}

Tensor Parts::floats(const char* name, const Tensor& tensor, at::IntArrayRef shape,
                     const char* layout) {
  check_float(name, tensor);
  check_shape(name, tensor, shape, layout);
  TORCH_CHECK_VALUE(tensor.numel() > 0, name, " must not be empty, got ", shape);
  return held(tensor);
}

Projection Parts::projection(const char* name, const LinearArguments& arguments, int64_t inputs,
                             int64_t outputs) {
  const auto& [data, format, rows, bias, activations, signs, block_size] = arguments;
  Projection projection;
  if (format) {
    check_dtype(name, data, at::kByte);
    if (signs) check_dtype("signs", *signs, at::kChar);
    projection.layer = linear::CheckedLayer(held(data), *format, rows);
    projection.precision = linear::checked_precision(activations);
    projection.rotation =
        linear::CheckedRotation(signs ? held(*signs) : signs, block_size, projection.inputs());
  } else {
    const RowMajor weight(floats(name, data, {rows, inputs}, "[N, K]"));
    projection = Projection::of_dense(weight.matrix, rows, inputs);
  }
  TORCH_CHECK_VALUE(projection.inputs() == inputs && rows > 0 && (outputs < 0 || rows == outputs),
                    name, " must be ", outputs < 0 ? "N" : std::to_string(outputs), " x ", inputs,
                    ", got ", rows, " x ", projection.inputs());
  if (bias) projection.layer.bias = row_of(floats("bias", *bias, {rows}, "[N]"));
  return projection;
}

Norm Parts::norm(const std::optional<NormArguments>& arguments, int64_t width) {
  if (!arguments) return {};
  const auto& [weight, eps, zero_centered] = *arguments;
  check_eps(eps);
  return {row_of(floats("weight", weight, {width}, "[D]")), width, float(eps), zero_centered};
}

GatedMlp Parts::mlp(const MlpArguments& arguments, int64_t width) {
  const auto& [gate, up, down, activation] = arguments;
  const Projection first = projection("gate_proj", gate, width);
  return {first, projection("up_proj", up, width, first.outputs()),
          projection("down_proj", down, first.outputs(), width),
          std::apply(fused_activation, activation)};
}

std::vector<linear::GatedLayers> Parts::experts(const StackArguments& gate,
                                                const StackArguments& up,
                                                const StackArguments& down, int64_t width) {
  const auto checked = [&](const char* name, const StackArguments& arguments, int64_t inputs,
                           int64_t outputs) {
    const auto& [data, format, rows] = arguments;
    check_dtype(name, data, at::kByte);
    const linear::CheckedStack stack({name}, held(data), format, rows);
    TORCH_CHECK_VALUE(stack.first.inputs() == inputs && rows == outputs && rows > 0 &&
                          stack.count() == std::get<0>(gate).size(0),
                      name, " must hold gate_proj's number of ", outputs, " x ", inputs,
                      " matrices");
    return stack;
  };
  const int64_t hidden = std::get<2>(gate);
  const linear::CheckedStack gates = checked("gate_proj", gate, width, hidden),
                             ups = checked("up_proj", up, width, hidden),
                             downs = checked("down_proj", down, hidden, width);
  std::vector<linear::GatedLayers> experts;
  for (int64_t i = 0; i < gates.count(); ++i) experts.push_back({gates[i], ups[i], downs[i]});
  return experts;
}

}  // namespace cpuops::decoder

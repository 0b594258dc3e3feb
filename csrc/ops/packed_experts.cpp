#include "ops/packed_experts.h"

#include <torch/library.h>

#include <deque>

#include "ops/activation.h"
#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/experts.h"

namespace cpuops::linear {

CheckedExperts::CheckedExperts(const ExpertArguments& given)
    : activation(with_clamps(fused_activation(given.activation, given.beta, given.linear_beta),
                             given.alpha, given.gate_limit, given.up_limit, given.up_offset)),
      precision(checked_precision(given.activations)),
      up_({"up_data", "hidden_features", "up_bias"}, given.up_data, given.up_format,
          given.hidden_features, given.up_bias),
      down_({"down_data", "out_features", "down_bias"}, given.down_data, given.down_format,
            given.out_features, given.down_bias) {
  if (given.gate_data) {
    gate_.emplace(ArgumentNames{"gate_data", "hidden_features", "gate_bias"}, *given.gate_data,
                  given.gate_format, given.hidden_features, given.gate_bias);
  } else {
    TORCH_CHECK_VALUE(
        !given.gate_bias && activation.kind != ActivationKind::kClampedSilu,
        "experts without a gate take no gate_bias, alpha, gate_limit, up_limit or up_offset");
  }
  const CheckedStack& gate = gate_ ? *gate_ : up_;
  TORCH_CHECK_VALUE(gate.count() == count() && down_.count() == count(),
                    "gate_data, up_data and down_data must hold as many experts, got ",
                    gate.count(), ", ", count(), " and ", down_.count());
  TORCH_CHECK_VALUE(gate.first.inputs() == inputs(),
                    "gate_data and up_data must take as many features, got ", gate.first.inputs(),
                    " and ", inputs());
  check_down_inputs(down_.first, given.hidden_features);
}

GatedLayers CheckedExperts::operator[](int64_t expert) const {
  if (gate_) return {(*gate_)[expert], up_[expert], down_[expert]};
  return {up_[expert], {}, down_[expert], /*has_up=*/false};
}

namespace {

class RoutedCall {
 public:
  RoutedCall(Required x, Optional gate_data, Required up_data, Required down_data, Name gate_format,
             Name up_format, Name down_format, int64_t hidden_features, int64_t out_features,
             Required indices, Required weights, const auto&... options)
      : x_(x),
        weights_(weights),
        experts_({gate_data, up_data, down_data, gate_format, up_format, down_format,
                  hidden_features, out_features, options...}) {
    check_inputs(x, experts_.inputs());
    check_rank("x", x, 2, "[T, K]");
    check_integer("indices", indices);
    check_rank("indices", indices, 2, "[T, top_k]");
    check_shape("indices", indices, {x.size(0), indices.size(1)}, "[T, top_k]");
    check_float("weights", weights);
    check_shape("weights", weights, indices.sizes(), "[T, top_k]");

    indices_ = checked_indices(indices, experts_.count());
    wide_weights_ = weights.to(at::kFloat).contiguous();
    routing_ = {x.size(0), indices.size(1), indices_.const_data_ptr<int64_t>(),
                wide_weights_.const_data_ptr<float>()};
    by_number_.resize(experts_.count());
    for (const int64_t expert : std::span(routing_.experts, indices_.numel())) {
      if (!by_number_[expert]) by_number_[expert] = &used_.emplace_back(experts_[expert]);
    }
  }

  Tensor forward() const {
    Tensor out = new_tensor({routing_.tokens, experts_.outputs()}, x_.scalar_type());
    plan().forward(RowMajor(x_).matrix, routing_, RowMajor(out).matrix);
    return out;
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad) const {
    check_float("grad", grad);
    check_shape("grad", grad, {routing_.tokens, experts_.outputs()}, "[T, N]");
    const Tensor grad_x = new_like(x_), grad_weights = new_like(wide_weights_);
    plan().backward(RowMajor(x_).matrix, routing_, RowMajor(grad).matrix, RowMajor(grad_x).matrix,
                    grad_weights.mutable_data_ptr<float>());
    return {grad_x, grad_weights.to(weights_.scalar_type())};
  }

 private:
  Experts plan() const {
    return {active_isa(),       by_number_,          experts_.inputs(),
            experts_.outputs(), experts_.activation, experts_.precision};
  }

  const Tensor &x_, &weights_;
  const CheckedExperts experts_;
  Tensor indices_, wide_weights_;
  Routing routing_;
  std::deque<GatedLayers> used_;
  std::vector<const GatedLayers*> by_number_;
};

// Both ops hand their long list of arguments straight to the constructor.
template <class... Arguments>
struct ExpertOpsWith {
  static Tensor forward(Arguments... arguments) { return RoutedCall(arguments...).forward(); }
  static std::tuple<Tensor, Tensor> backward(Required grad, Arguments... arguments) {
    return RoutedCall(arguments...).backward(grad);
  }
};

using MaybeNumber = std::optional<double>;
using ExpertOps =
    ExpertOpsWith<Required, Optional, Required, Required, Name, Name, Name, int64_t, int64_t,
                  Required, Required, Name, double, MaybeNumber, Name, Optional, Optional, Optional,
                  double, MaybeNumber, MaybeNumber, double>;

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_experts", TORCH_FN(ExpertOps::forward));
  m.impl("packed_experts_backward", TORCH_FN(ExpertOps::backward));
}

}  // namespace cpuops::linear

// A stack is [experts, bytes], with a whole packed matrix in each row.
#include <torch/library.h>

#include <deque>

#include "ops/activation.h"
#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/experts.h"

namespace cpuops::linear {
namespace {

// The checked arguments of one call. Only the experts that it uses are read.
class CheckedExperts {
 public:
  CheckedExperts(const Tensor& x, const Tensor& gate_data, const Tensor& up_data,
                 const Tensor& down_data, std::string_view gate_format, std::string_view up_format,
                 std::string_view down_format, int64_t hidden_features, int64_t out_features,
                 const Tensor& indices, const Tensor& weights, std::string_view activation,
                 double beta, std::optional<double> linear_beta, std::string_view activations)
      : x_(x),
        weights_(weights),
        gate_({"gate_data", "hidden_features"}, gate_data, gate_format, hidden_features),
        up_({"up_data", "hidden_features"}, up_data, up_format, hidden_features),
        down_({"down_data"}, down_data, down_format, out_features),
        activation_(fused_activation(activation, beta, linear_beta)),
        precision_(checked_precision(activations)) {
    const int64_t count = gate_.count();
    TORCH_CHECK_VALUE(up_.count() == count && down_.count() == count,
                      "gate_data, up_data and down_data must hold as many experts, got ", count,
                      ", ", up_.count(), " and ", down_.count());
    check_inputs(x, gate_.first.inputs());
    check_inputs(x, up_.first.inputs());
    check_rank("x", x, 2, "[T, K]");
    check_down_inputs(down_.first, hidden_features);
    check_integer("indices", indices);
    check_rank("indices", indices, 2, "[T, top_k]");
    check_shape("indices", indices, {x.size(0), indices.size(1)}, "[T, top_k]");
    check_float("weights", weights);
    check_shape("weights", weights, indices.sizes(), "[T, top_k]");

    indices_ = checked_indices(indices, count);
    wide_weights_ = weights.to(at::kFloat).contiguous();
    routing_ = {x.size(0), indices.size(1), indices_.const_data_ptr<int64_t>(),
                wide_weights_.const_data_ptr<float>()};
    by_number_.resize(count);
    for (const int64_t expert : std::span(routing_.experts, indices_.numel())) {
      if (by_number_[expert]) continue;
      used_.push_back({gate_[expert], up_[expert], down_[expert]});
      by_number_[expert] = &used_.back();
    }
  }

  Tensor forward() const {
    Tensor out = new_tensor({routing_.tokens, down_.first.outputs}, x_.scalar_type());
    plan().forward(RowMajor(x_).matrix, routing_, RowMajor(out).matrix);
    return out;
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad) const {
    check_float("grad", grad);
    check_shape("grad", grad, {routing_.tokens, down_.first.outputs}, "[T, N]");
    const Tensor grad_x = new_like(x_), grad_weights = new_like(wide_weights_);
    plan().backward(RowMajor(x_).matrix, routing_, RowMajor(grad).matrix, RowMajor(grad_x).matrix,
                    grad_weights.mutable_data_ptr<float>());
    return {grad_x, grad_weights.to(weights_.scalar_type())};
  }

 private:
  Experts plan() const {
    return {active_isa(), by_number_, x_.size(1), down_.first.outputs, activation_, precision_};
  }

  const Tensor &x_, &weights_;
  const CheckedStack gate_, up_, down_;
  const Activation activation_;
  const Precision precision_;
  Tensor indices_, wide_weights_;
  Routing routing_;
  std::deque<GatedLayers> used_;
  std::vector<const GatedLayers*> by_number_;
};

// Both ops hand their long list of arguments straight to the constructor.
template <class... Arguments>
struct ExpertOpsWith {
  static Tensor forward(Arguments... arguments) { return CheckedExperts(arguments...).forward(); }
  static std::tuple<Tensor, Tensor> backward(Required grad, Arguments... arguments) {
    return CheckedExperts(arguments...).backward(grad);
  }
};

using ExpertOps =
    ExpertOpsWith<Required, Required, Required, Required, Name, Name, Name, int64_t, int64_t,
                  Required, Required, Name, double, std::optional<double>, Name>;

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_experts", TORCH_FN(ExpertOps::forward));
  m.impl("packed_experts_backward", TORCH_FN(ExpertOps::backward));
}

}  // namespace cpuops::linear

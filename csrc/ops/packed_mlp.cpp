#include <torch/library.h>

#include "ops/activation.h"
#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/mlp.h"

namespace cpuops::linear {
namespace {

using MlpResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The checked arguments of one call.
class CheckedMlp {
 public:
  CheckedMlp(const Tensor& x, const Tensor& gate_data, const Tensor& up_data,
             const Tensor& down_data, std::string_view gate_format, std::string_view up_format,
             std::string_view down_format, int64_t hidden_features, int64_t out_features,
             const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
             const OptionalTensor& down_bias, std::string_view activation, double beta,
             std::optional<double> linear_beta, std::string_view activations,
             const OptionalTensor& signs, int64_t block_size, const OptionalTensor& down_signs,
             int64_t down_block_size)
      : x_(x),
        biases_{&or_undefined(gate_bias), &or_undefined(up_bias), &or_undefined(down_bias)},
        gate_(gate_data, gate_format, hidden_features, gate_bias),
        up_(up_data, up_format, hidden_features, up_bias),
        down_(down_data, down_format, out_features, down_bias),
        rotation_(signs, block_size, gate_.inputs()),
        down_rotation_(down_signs, down_block_size, down_.inputs()),
        plan_{{gate_, up_, down_},
              active_isa(),
              fused_activation(activation, beta, linear_beta),
              checked_precision(activations),
              rotation_,
              down_rotation_} {
    check_inputs(x, gate_.inputs());
    check_inputs(x, up_.inputs());
    check_down_inputs(down_, hidden_features);
  }

  Tensor forward() const {
    Tensor out = new_tensor(with_last_axis(x_, down_.outputs), x_.scalar_type());
    const RowMajor x(x_);
    plan_.forward(x.matrix, x.rows, RowMajor(out).matrix);
    return out;
  }

  MlpResults backward(const Tensor& grad) const {
    check_float("grad", grad);
    check_shape("grad", grad, with_last_axis(x_, down_.outputs), "[..., N]");
    const RowMajor x(x_), grad_out(grad);
    const Tensor grad_x = new_like(x_), gate_bias = new_gradient(*biases_[0]),
                 up_bias = new_gradient(*biases_[1]), down_bias = new_gradient(*biases_[2]);
    plan_.backward(
        x.matrix, x.rows, grad_out.matrix,
        {RowMajor(grad_x).matrix, row_of(gate_bias), row_of(up_bias), row_of(down_bias)});
    return {grad_x, gate_bias, up_bias, down_bias};
  }

 private:
  const Tensor& x_;
  const Tensor* const biases_[3];
  const CheckedLayer gate_, up_, down_;
  const CheckedRotation rotation_, down_rotation_;
  const Mlp plan_;
};

// The ops hand their long list of arguments straight to the constructor.
template <class... Arguments>
struct MlpOpsWith {
  static Tensor forward(Arguments... arguments) { return CheckedMlp(arguments...).forward(); }
  static MlpResults backward(Required grad, Arguments... arguments) {
    return CheckedMlp(arguments...).backward(grad);
  }
};

using MlpOps = MlpOpsWith<Required, Required, Required, Required, Name, Name, Name, int64_t,
                          int64_t, Optional, Optional, Optional, Name, double,
                          std::optional<double>, Name, Optional, int64_t, Optional, int64_t>;

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_mlp", TORCH_FN(MlpOps::forward));
  m.impl("packed_mlp_backward", TORCH_FN(MlpOps::backward));
}

}  // namespace cpuops::linear

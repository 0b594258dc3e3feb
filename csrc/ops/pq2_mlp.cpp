// down(activation(gate(x), up(x))) in two parallel regions. The hidden values stay in float32 until
// they are quantized for the down projection.
#include <torch/library.h>

#include "ops/activation.h"
#include "ops/active_isa.h"
#include "ops/pq2_product.h"
#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

Activation checked_activation(std::string_view name, double beta,
                              std::optional<double> linear_beta) {
  const auto kind = ActivationKind(
      check_choice("activation", name, {"silu", "situ", "gelu_none", "gelu_tanh", "gelu_quick"}));
  return kind == ActivationKind::kSitu ? situ_activation(beta, linear_beta)
                                       : Activation{kind, 0, 0};
}

// The checked arguments of one call.
class Mlp {
 public:
  Mlp(const Tensor& x, const Tensor& gate_data, const Tensor& up_data, const Tensor& down_data,
      int64_t hidden_features, int64_t out_features, const OptionalTensor& gate_bias,
      const OptionalTensor& up_bias, const OptionalTensor& down_bias, std::string_view activation,
      double beta, std::optional<double> linear_beta, std::string_view activations,
      const OptionalTensor& signs, int64_t block_size, const OptionalTensor& down_signs,
      int64_t down_block_size)
      : x_(x),
        biases_{&or_undefined(gate_bias), &or_undefined(up_bias), &or_undefined(down_bias)},
        gate_(gate_data, hidden_features, gate_bias),
        up_(up_data, hidden_features, up_bias),
        down_(down_data, out_features, down_bias),
        hidden_(hidden_features),
        activation_(checked_activation(activation, beta, linear_beta)),
        precision_(checked_precision(activations)),
        rotation_(signs, block_size, gate_.inputs),
        down_rotation_(down_signs, down_block_size, down_.inputs) {
    gate_.check_input(x);
    up_.check_input(x);
    TORCH_CHECK_VALUE(down_.inputs == hidden_, "down_data must take hidden_features = ", hidden_,
                      " inputs, got ", down_.inputs);
  }

  Tensor forward() const {
    Tensor out = new_tensor(with_last_axis(x_, down_.outputs), x_.scalar_type());
    const RowMajor x(x_);
    for_each_slab(x.rows, [&](int64_t first, int64_t rows) {
      const Operand input(isa_, x.matrix.from(first), rows, x.columns, precision_, rotation_);
      const Destination result = {&down_, RowMajor(out).matrix.from(first)};
      if (precision_ == Precision::kInt8 && !down_rotation_) {
        const Operand hidden(isa_, rows, hidden_);
        activate(input, [&](int64_t row, int64_t feature, const float* strip) {
          hidden.quantize(row, feature, strip);
        });
        multiply(hidden, {&result, 1});
      } else {
        const Tensor hidden = new_tensor({rows, hidden_}, at::kFloat);
        float* const values = hidden.mutable_data_ptr<float>();
        activate(input, [&](int64_t row, int64_t feature, const float* strip) {
          std::copy_n(strip, kStrip, values + row * hidden_ + feature);
        });
        multiply(
            Operand(isa_, float_matrix(values, hidden_), rows, hidden_, precision_, down_rotation_),
            {&result, 1});
      }
    });
    return out;
  }

  // Gate and up are recomputed a slab at a time, so nothing but `x` is kept from the forward pass.
  std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad) const {
    check_float("grad", grad);
    check_shape("grad", grad, with_last_axis(x_, down_.outputs), "[..., N]");
    const RowMajor x(x_), grad_out(grad);
    const Tensor grad_x = new_like(x_);
    // For each slab, its sums for the gate's and the up's bias, side by side.
    const Tensor slab_sums = new_tensor({ceil_div(x.rows, kSlabRows), 2 * hidden_}, at::kFloat);
    const Matrix sums = RowMajor(slab_sums).matrix;
    int64_t slabs = 0;

    for_each_slab(x.rows, [&](int64_t first, int64_t rows) {
      const Tensor buffer = new_tensor({rows, 3 * hidden_}, at::kFloat);
      const Matrix gate = RowMajor(buffer).matrix, up = gate.from(0, hidden_),
                   grad_hidden = up.from(0, hidden_);
      const Destination halves[] = {{&gate_, gate}, {&up_, up}},
                        down = {&down_, grad_out.matrix.from(first)};
      multiply(Operand(isa_, x.matrix.from(first), rows, x.columns, precision_, rotation_), halves);
      multiply_transposed(isa_, rows, {&down, 1}, down_rotation_, grad_hidden);
      activation_backward(activation_, rows, hidden_, gate, up, grad_hidden, gate, up);  // in place
      multiply_transposed(isa_, rows, halves, rotation_, RowMajor(grad_x).matrix.from(first));
      if (gate_.bias.data || up_.bias.data) sum_rows(gate, rows, 2 * hidden_, sums.from(slabs++));
    });

    const auto bias_gradient = [](const Tensor* bias, Matrix terms, int64_t rows) {
      Tensor gradient = new_gradient(*bias);
      sum_rows(terms, rows, gradient.numel(), row_of(gradient));
      return gradient;
    };
    return {grad_x, bias_gradient(biases_[0], sums, slabs),
            bias_gradient(biases_[1], sums.from(0, hidden_), slabs),
            bias_gradient(biases_[2], grad_out.matrix, x.rows)};
  }

 private:
  // Calls emit(row, first feature, kStrip values) as each strip of the hidden layer is finished.
  template <class Emit>
  void activate(const Operand& input, Emit emit) const {
    Tiling tiling = input.tiling(hidden_);
    tiling.outputs = round_up(tiling.outputs, kStrip);
    const int64_t columns = ceil_div(hidden_, tiling.outputs);
    parallel(tiling.row_batches() * columns, 2 * tiling.item_time(input.features), [&](Work& work) {
      const Operand::Multiplier multiplier(input, tiling, 2);
      work.for_each([&](int64_t item) {
        const Range rows = tiling.row_batch(item / columns);
        const int64_t first = item % columns * tiling.outputs;
        const Range features = {first, std::min(first + tiling.outputs, hidden_)};
        float* values = multiplier.multiply(gate_, rows, features, 0);
        const float* const up = multiplier.multiply(up_, rows, features, 1);
        const int64_t count = (rows.end - rows.begin) * (features.end - first);
        isa_.activation.forward(activation_, DType::kFloat32, count, values, up, values);
        for (int64_t feature = first; feature < features.end; feature += kStrip) {
          for (int64_t r = rows.begin; r < rows.end; ++r, values += kStrip)
            emit(r, feature, values);
        }
      });
    });
  }

  const Isa& isa_ = active_isa();
  const Tensor& x_;
  const Tensor* const biases_[3];
  const Layer gate_, up_, down_;
  const int64_t hidden_;
  const Activation activation_;
  const Precision precision_;
  const Rotation rotation_, down_rotation_;
};

// Both ops hand their long list of arguments straight to the constructor.
template <class... Arguments>
struct Ops {
  static Tensor forward(Arguments... arguments) { return Mlp(arguments...).forward(); }
  static std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad,
                                                             Arguments... arguments) {
    return Mlp(arguments...).backward(grad);
  }
};

using Required = const Tensor&;
using Optional = const OptionalTensor&;
using MlpOps = Ops<Required, Required, Required, Required, int64_t, int64_t, Optional, Optional,
                   Optional, std::string_view, double, std::optional<double>, std::string_view,
                   Optional, int64_t, Optional, int64_t>;

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("pq2_mlp", TORCH_FN(MlpOps::forward));
  m.impl("pq2_mlp_backward", TORCH_FN(MlpOps::backward));
}

}  // namespace cpuops::pq2

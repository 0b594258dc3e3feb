#include "ops/activation.h"

#include <torch/library.h>

#include <cmath>

#include "ops/active_isa.h"
#include "ops/overlap.h"
#include "ops/tensors.h"
#include "plans/rows.h"

namespace cpuops {
namespace {

Activation silu_activation() { return {ActivationKind::kSilu, 0, 0}; }

Activation gelu_activation(std::string_view approximate) {
  constexpr ActivationKind kKinds[] = {ActivationKind::kGelu, ActivationKind::kGeluTanh,
                                       ActivationKind::kGeluQuick};
  return {kKinds[check_choice("approximate", approximate, {"none", "tanh", "quick"})], 0, 0};
}

// Calls `write` on `out` itself, or on a new tensor if `out` is not rows or may overlap an input.
template <class Write>
void write_into(const Tensor& out, const Tensor& x, const Tensor& up, Write write) {
  check_elements_distinct("out", out);
  const bool is_rows = row_stride(out) && (out.dim() == 0 || out.stride(-1) == 1);
  if (is_rows && !may_overlap(out, x) && !may_overlap(out, up)) {
    out.mutable_data_ptr();  // a copy-on-write tensor gets its own memory here
    return write(out);
  }
  const Tensor apart = new_like(out);
  write(apart);
  out.copy_(apart);
}

struct Halves {
  Matrix gate, up;
};

// The gate and up of either calling form, and the shape of the result.
class Gated {
 public:
  Gated(const Tensor& x, const OptionalTensor& up, bool swapped)
      : x_(x), up_(or_undefined(up)), swapped_(swapped), sizes_(x.sizes()) {
    check_float("x", x);
    if (up_.defined()) {
      check_dtype("up", up_, x.scalar_type());
      check_shape("up", up_, x.sizes(), "x.shape");
    } else {
      check_has_last_axis("x", x);
      TORCH_CHECK_VALUE(x.size(-1) % 2 == 0,
                        "x holds gate and up, so its last axis must be even, got ", x.sizes());
      sizes_.back() /= 2;
    }
  }

  Tensor forward(const Activation& activation) const {
    Tensor out = new_tensor(sizes_, x_.scalar_type());
    write(activation, out);
    return out;
  }

  void forward_into(const Activation& activation, const Tensor& out) const {
    check_result("out", out);
    write_into(out, x_, up_, [&](const Tensor& to) { write(activation, to); });
  }

  std::tuple<Tensor, Tensor> backward(const Activation& activation, const Tensor& grad) const {
    check_result("grad", grad);
    const Tensor grad_x = new_like(x_), grad_up = new_gradient(up_);
    const RowMajor x(x_, true), up(up_, true), grad_out(grad, true);
    const Halves inputs = halves(x, up), grads = halves(RowMajor(grad_x), RowMajor(grad_up));
    activation_backward(active_isa(), activation, grad_out.rows, grad_out.columns, inputs.gate,
                        inputs.up, grad_out.matrix, grads.gate, grads.up);
    return {grad_x, grad_up};
  }

 private:
  void check_result(const char* name, const Tensor& result) const {
    check_dtype(name, result, x_.scalar_type());
    check_shape(name, result, sizes_, "gate.shape");
  }

  Halves halves(const RowMajor& x, const RowMajor& up) const {
    if (up_.defined()) return {x.matrix, up.matrix};
    const Matrix second = x.matrix.from(0, x.columns / 2);
    return swapped_ ? Halves{second, x.matrix} : Halves{x.matrix, second};
  }

  void write(const Activation& activation, const Tensor& out) const {
    const RowMajor x(x_, true), up(up_, true), result(out);
    const Halves inputs = halves(x, up);
    activation_forward(active_isa(), activation, result.rows, result.columns, inputs.gate,
                       inputs.up, result.matrix);
  }

  const Tensor& x_;
  const Tensor& up_;
  const bool swapped_;
  at::DimVector sizes_;
};

// The three ops of a gated activation, from the function that reads its options.
template <auto Make>
struct GatedOps;

template <class... Options, Activation (*Make)(Options...)>
struct GatedOps<Make> {
  static Tensor forward(const Tensor& x, const OptionalTensor& up, bool swapped,
                        Options... options) {
    return Gated(x, up, swapped).forward(Make(options...));
  }
  static void into(const Tensor& out, const Tensor& x, const OptionalTensor& up, bool swapped,
                   Options... options) {
    Gated(x, up, swapped).forward_into(Make(options...), out);
  }
  static std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& x,
                                             const OptionalTensor& up, bool swapped,
                                             Options... options) {
    return Gated(x, up, swapped).backward(Make(options...), grad);
  }
  static void define(torch::Library& m, const std::string& name) {
    m.impl(name.c_str(), TORCH_FN(forward));
    m.impl((name + "_out").c_str(), TORCH_FN(into));
    m.impl((name + "_backward").c_str(), TORCH_FN(backward));
  }
};

void write_gelu(const Activation& activation, const Tensor& x, const Tensor& out) {
  const RowMajor input(x, true);
  activation_forward(active_isa(), activation, input.rows, input.columns, input.matrix, {},
                     RowMajor(out).matrix);
}

Tensor gelu(const Tensor& x, std::string_view approximate) {
  check_float("x", x);
  Tensor out = new_like(x);
  write_gelu(gelu_activation(approximate), x, out);
  return out;
}

void gelu_out(const Tensor& out, const Tensor& x, std::string_view approximate) {
  check_float("x", x);
  check_dtype("out", out, x.scalar_type());
  check_shape("out", out, x.sizes(), "x.shape");
  const Activation activation = gelu_activation(approximate);
  write_into(out, x, {}, [&](const Tensor& to) { write_gelu(activation, x, to); });
}

Tensor gelu_backward(const Tensor& grad, const Tensor& x, std::string_view approximate) {
  check_float("x", x);
  check_dtype("grad", grad, x.scalar_type());
  check_shape("grad", grad, x.sizes(), "x.shape");
  const Activation activation = gelu_activation(approximate);
  Tensor grad_x = new_like(x);
  const RowMajor input(x, true), grad_out(grad, true);
  activation_backward(active_isa(), activation, input.rows, input.columns, input.matrix, {},
                      grad_out.matrix, RowMajor(grad_x).matrix, {});
  return grad_x;
}

// The bounds keep a cap and its inverse well inside float32.
float checked_cap(const char* name, double cap) {
  TORCH_CHECK_VALUE(cap >= 1e-30 && cap <= 1e30, name, " must be between 1e-30 and 1e+30, got ",
                    cap);
  return cap;
}

Activation situ_activation(double beta, std::optional<double> linear_beta) {
  return {ActivationKind::kSitu, checked_cap("beta", beta),
          linear_beta ? checked_cap("linear_beta", *linear_beta) : 0};
}

}  // namespace

Activation fused_activation(std::string_view name, double beta, std::optional<double> linear_beta) {
  const auto kind =
      ActivationKind(check_choice("activation", name,
                                  {"silu", "situ", "gelu_none", "gelu_tanh", "gelu_quick", "relu",
                                   "relu2", "sigmoid", "tanh"}));
  if (kind == ActivationKind::kSitu) return situ_activation(beta, linear_beta);
  return {kind, kind == ActivationKind::kTanh ? checked_cap("beta", beta) : 0, 0};
}

Activation with_clamps(const Activation& silu, double alpha, std::optional<double> gate_limit,
                       std::optional<double> up_limit, double up_offset) {
  if (alpha == 1 && !gate_limit && !up_limit && up_offset == 0) return silu;
  TORCH_CHECK_VALUE(silu.kind == ActivationKind::kSilu,
                    "activation must be 'silu' to take alpha, gate_limit, up_limit or up_offset");
  TORCH_CHECK_VALUE(up_offset >= -1e30 && up_offset <= 1e30,
                    "up_offset must be between -1e+30 and 1e+30, got ", up_offset);
  const Clamps clamps = {
      checked_cap("alpha", alpha), gate_limit ? checked_cap("gate_limit", *gate_limit) : INFINITY,
      up_limit ? checked_cap("up_limit", *up_limit) : INFINITY, float(up_offset)};
  return {ActivationKind::kClampedSilu, 0, 0, clamps};
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  GatedOps<silu_activation>::define(m, "silu_and_mul");
  GatedOps<situ_activation>::define(m, "situ_glu");
  GatedOps<gelu_activation>::define(m, "gelu_and_mul");
  m.impl("gelu", TORCH_FN(gelu));
  m.impl("gelu_out", TORCH_FN(gelu_out));
  m.impl("gelu_backward", TORCH_FN(gelu_backward));
}

}  // namespace cpuops

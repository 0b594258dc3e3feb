#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/rows.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// The size of `tensor` along the axis that broadcasting lines up with this axis of `x`.
int64_t size_beside(const Tensor& tensor, const Tensor& x, int64_t axis) {
  const int64_t own_axis = axis - (x.dim() - tensor.dim());
  return own_axis < 0 ? 1 : tensor.size(own_axis);
}

// A tensor that has a row for each of x's, by broadcasting. It may be undefined.
class Broadcast {
 public:
  Broadcast(const Tensor& tensor, const Tensor& x) {
    if (!tensor.defined()) return;
    first_ = {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor.scalar_type()), 1,
              tensor.stride(-1)};
    for (int64_t axis = x.dim() - 2; axis >= 0; --axis) {
      if (x.size(axis) == 1) continue;
      const bool repeats = size_beside(tensor, x, axis) == 1;
      axes_.push_back({x.size(axis), repeats ? 0 : tensor.stride(axis - x.dim())});
    }
  }

  // The end of the evenly spaced rows that start at this one.
  int64_t run_end(int64_t row) const {
    return axes_.empty() ? INT64_MAX : round_up(row + 1, axes_[0].size);
  }

  Matrix from(int64_t row) const {
    Matrix run = first_;
    for (const auto& [size, stride] : axes_) {
      run = run.from(row % size * stride);
      row /= size;
    }
    run.row_stride = axes_.empty() ? 0 : axes_[0].stride;
    return run;
  }

 private:
  struct Axis {
    int64_t size, stride;
  };

  Matrix first_ = {};
  c10::SmallVector<Axis, 4> axes_;  // the innermost first
};

// `sum` has the rank of `by_row`. Permuting that would copy it on torch's threads, which hang after
// a fork, so an axis that is kept before one that is summed is taken an index at a time.
void sum_into(const Tensor& sum, const Tensor& by_row) {
  int64_t kept = 0;
  while (kept < sum.dim() - 1 && sum.size(kept) == 1) ++kept;
  if (sum.sizes().slice(kept) != by_row.sizes().slice(kept)) {
    for (int64_t index = 0; index < sum.size(kept); ++index)
      sum_into(sum.select(kept, index), by_row.select(kept, index));
    return;
  }
  const Tensor terms = by_row.reshape({-1, sum.numel()});
  sum_rows(active_isa(), RowMajor(terms).matrix, terms.size(0), sum.numel(), row_of(sum.view(-1)));
}

// The gradient of a `tensor` that was broadcast, from each row's, added in order.
Tensor summed_like(const Tensor& tensor, const Tensor& by_row) {
  Tensor sum = new_gradient(tensor);
  if (sum.numel() == 0) return sum;
  at::DimVector sizes;
  for (int64_t axis = 0; axis < by_row.dim(); ++axis)
    sizes.push_back(size_beside(tensor, by_row, axis));
  sum_into(sum.view(sizes), by_row);
  return sum;
}

// The inputs of one call. Only `x` must be there.
struct Inputs {
  const Tensor& x;
  OptionalTensor weight = {}, bias = {}, gate = {}, residual = {}, scale = {}, shift = {};

  const Inputs& checked() const {
    check_float("x", x);
    check_has_last_axis("x", x);
    check("weight", weight, {x.size(-1)}, "x.shape[-1:]");
    check("bias", bias, {x.size(-1)}, "x.shape[-1:]");
    check("gate", gate, x.sizes(), "x.shape");
    check("residual", residual, x.sizes(), "x.shape");
    check_broadcasts("scale", scale);
    check_broadcasts("shift", shift);
    return *this;
  }

  static void check(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                    const char* layout) {
    if (!tensor) return;
    check_float(name, *tensor);
    check_shape(name, *tensor, shape, layout);
  }

  void check_broadcasts(const char* name, const OptionalTensor& tensor) const {
    if (!tensor) return;
    check_float(name, *tensor);
    bool fits = tensor->dim() >= 1 && tensor->dim() <= x.dim() && tensor->size(-1) == x.size(-1);
    for (int64_t axis = 0; fits && axis < x.dim(); ++axis) {
      const int64_t size = size_beside(*tensor, x, axis);
      fits = size == 1 || size == x.size(axis);
    }
    TORCH_CHECK_VALUE(fits, name, " must have the last axis of x.shape = ", x.sizes(),
                      " and broadcast to its others, got ", tensor->sizes());
  }
};

// As `new_gradient` makes them.
struct Gradients {
  Tensor x, weight, bias, gate, residual, scale, shift;
};

class Norm {
 public:
  static Norm rms(const Inputs& inputs, double eps, bool zero_centered,
                  std::string_view gate_activation) {
    Norm norm(inputs.checked(), eps);
    norm.whole_.zero_centered = zero_centered;
    norm.whole_.sigmoid_gate =
        check_choice("gate_activation", gate_activation, {"silu", "sigmoid", "swish"}) == 1;
    return norm;
  }

  static Norm layer(const Inputs& inputs, double eps) {
    Norm norm(inputs.checked(), eps);
    norm.whole_.subtracts_mean = true;
    return norm;
  }

  Tensor forward() const {
    Tensor result = new_like(inputs_.x);
    if (whole_.width == 0) return result;
    const Matrix out = RowMajor(result).matrix;
    const auto kernel = active_isa().norm.forward;
    parallel(whole_.rows, norm_row_time(whole_), [&](Work& work) {
      float* const scratch = thread_scratch(norm_scratch_floats(whole_.width));
      for (Range rows; work.next(rows);) {
        for_each_run(rows, [&](const NormRows& run, int64_t first) {
          kernel(run, out.from(first), scratch);
        });
      }
    });
    return result;
  }

  // Weights' gradients are summed in batches that depend on the shape alone, not on the threads.
  Gradients backward(const Tensor& grad) const {
    check_float("grad", grad);
    check_shape("grad", grad, inputs_.x.sizes(), "x.shape");
    const auto gradient = [](const OptionalTensor& of) { return new_gradient(or_undefined(of)); };
    Gradients grads = {new_like(inputs_.x), gradient(inputs_.weight), gradient(inputs_.bias),
                       gradient(inputs_.gate), gradient(inputs_.residual)};
    const Tensor scale_by_row = inputs_.scale ? new_tensor(grad.sizes(), at::kFloat) : Tensor();
    if (whole_.width > 0)
      backward_rows(RowMajor(grad).matrix, grads, RowMajor(scale_by_row).matrix);
    grads.scale = summed_like(or_undefined(inputs_.scale), scale_by_row);
    grads.shift = summed_like(or_undefined(inputs_.shift), grad);
    return grads;
  }

 private:
  Norm(const Inputs& inputs, double eps)
      : inputs_(inputs),
        x_(inputs.x),
        gate_(or_undefined(inputs.gate)),
        residual_(or_undefined(inputs.residual)),
        scale_(or_undefined(inputs.scale), inputs.x),
        shift_(or_undefined(inputs.shift), inputs.x) {
    check_eps(eps);
    whole_.rows = x_.rows, whole_.width = x_.columns, whole_.eps = eps;
    whole_.x = x_.matrix, whole_.gate = gate_.matrix, whole_.residual = residual_.matrix;
    whole_.weight = row_of(or_undefined(inputs.weight));
    whole_.bias = row_of(or_undefined(inputs.bias));
  }

  // Calls body(rows, the first of them) for runs in which the scale and shift are evenly spaced.
  template <class Body>
  void for_each_run(Range range, Body body) const {
    for (int64_t first = range.begin; first < range.end;) {
      NormRows run = whole_;
      run.rows = std::min({range.end, scale_.run_end(first), shift_.run_end(first)}) - first;
      run.x = whole_.x.from(first), run.gate = whole_.gate.from(first);
      run.residual = whole_.residual.from(first);
      run.scale = scale_.from(first), run.shift = shift_.from(first);
      body(run, first);
      first += run.rows;
    }
  }

  void backward_rows(Matrix grad_out, const Gradients& grads, Matrix grad_scale) const {
    constexpr int64_t kLeastBatch = 8, kMostBatches = 256;
    const auto kernel = active_isa().norm.backward;
    const int64_t batch = std::max(kLeastBatch, ceil_div(whole_.rows, kMostBatches));
    const int64_t batches = ceil_div(whole_.rows, batch);
    const int64_t padded = round_up(whole_.width, kLineFloats);
    const int64_t stride = inputs_.bias ? 2 * padded : padded;
    const Tensor partial_sums = new_tensor({batches, stride}, at::kFloat);
    float* const sums = partial_sums.mutable_data_ptr<float>();
    const Matrix grad_x = RowMajor(grads.x).matrix, grad_gate = RowMajor(grads.gate).matrix,
                 grad_residual = RowMajor(grads.residual).matrix;
    parallel(batches, 2 * batch * norm_row_time(whole_), [&](Work& work) {
      float* const scratch = thread_scratch(norm_scratch_floats(whole_.width));
      work.for_each([&](int64_t item) {
        float* const sum = sums + item * stride;
        std::fill_n(sum, stride, 0.0f);
        const Range rows = {item * batch, std::min((item + 1) * batch, whole_.rows)};
        for_each_run(rows, [&](const NormRows& run, int64_t first) {
          kernel(run,
                 {grad_out.from(first), grad_x.from(first), grad_gate.from(first), sum,
                  sum + padded, grad_residual.from(first), grad_scale.from(first)},
                 scratch);
        });
      });
    });
    const Matrix parts = float_matrix(sums, stride);
    if (inputs_.weight) sum_rows(active_isa(), parts, batches, whole_.width, row_of(grads.weight));
    if (inputs_.bias)
      sum_rows(active_isa(), parts.from(0, padded), batches, whole_.width, row_of(grads.bias));
  }

  const Inputs& inputs_;
  const RowMajor x_, gate_, residual_;
  const Broadcast scale_, shift_;
  NormRows whole_ = {};
};

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, bool zero_centered,
                const OptionalTensor& gate, std::string_view gate_activation) {
  const Inputs inputs = {.x = x, .weight = weight, .gate = gate};
  return Norm::rms(inputs, eps, zero_centered, gate_activation).forward();
}

std::tuple<Tensor, Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& x,
                                                     const Tensor& weight, double eps,
                                                     bool zero_centered, const OptionalTensor& gate,
                                                     std::string_view gate_activation) {
  const Inputs inputs = {.x = x, .weight = weight, .gate = gate};
  const Gradients grads = Norm::rms(inputs, eps, zero_centered, gate_activation).backward(grad);
  return {grads.x, grads.weight, grads.gate};
}

Tensor layer_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, const OptionalTensor& residual, const OptionalTensor& scale,
                  const OptionalTensor& shift) {
  const Inputs inputs = {x, weight, bias, {}, residual, scale, shift};
  return Norm::layer(inputs, eps).forward();
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> layer_norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    double eps, const OptionalTensor& residual, const OptionalTensor& scale,
    const OptionalTensor& shift) {
  const Inputs inputs = {x, weight, bias, {}, residual, scale, shift};
  const Gradients grads = Norm::layer(inputs, eps).backward(grad);
  return {grads.x, grads.weight, grads.bias, grads.residual, grads.scale, grads.shift};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("rms_norm", TORCH_FN(rms_norm));
  m.impl("rms_norm_backward", TORCH_FN(rms_norm_backward));
  m.impl("layer_norm", TORCH_FN(layer_norm));
  m.impl("layer_norm_backward", TORCH_FN(layer_norm_backward));
}

}  // namespace cpuops

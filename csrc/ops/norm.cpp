#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/rows.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// The checked inputs of one call.
class Norm {
 public:
  Norm(const Tensor& x, const Tensor& weight, double eps, bool zero_centered,
       const OptionalTensor& gate, std::string_view gate_activation)
      : x_(checked(x, weight, gate)), gate_(or_undefined(gate)) {
    check_eps(eps);
    const bool sigmoid =
        check_choice("gate_activation", gate_activation, {"silu", "sigmoid", "swish"}) == 1;
    whole_ = {x_.rows, x_.columns, float(eps),     zero_centered,
              sigmoid, x_.matrix,  row_of(weight), gate_.matrix};
  }

  void forward(Matrix out) const {
    if (whole_.width == 0) return;
    const auto kernel = active_isa().norm.forward;
    parallel(whole_.rows, norm_row_time(whole_), [&](Work& work) {
      float* const scratch = thread_scratch(norm_scratch_floats(whole_.width));
      for (Range rows; work.next(rows);) kernel(rows_of(rows), out.from(rows.begin), scratch);
    });
  }

  // The weight's gradient is summed in batches that depend on the shape alone, not on the threads.
  void backward(Matrix grad_out, Matrix grad_x, Matrix grad_weight, Matrix grad_gate) const {
    if (whole_.width == 0) return;
    constexpr int64_t kLeastBatch = 8, kMostBatches = 256;
    const auto kernel = active_isa().norm.backward;
    const int64_t batch = std::max(kLeastBatch, ceil_div(whole_.rows, kMostBatches));
    const int64_t batches = ceil_div(whole_.rows, batch),
                  stride = round_up(whole_.width, kLineFloats);
    const Tensor partial_sums = new_tensor({batches, stride}, at::kFloat);
    float* const sums = partial_sums.mutable_data_ptr<float>();
    parallel(batches, 2 * batch * norm_row_time(whole_), [&](Work& work) {
      float* const scratch = thread_scratch(norm_scratch_floats(whole_.width));
      work.for_each([&](int64_t item) {
        const int64_t first = item * batch;
        kernel(
            rows_of({first, std::min(first + batch, whole_.rows)}),
            {grad_out.from(first), grad_x.from(first), grad_gate.from(first), sums + item * stride},
            scratch);
      });
    });
    sum_rows(active_isa(), float_matrix(sums, stride), batches, whole_.width, grad_weight);
  }

 private:
  static const Tensor& checked(const Tensor& x, const Tensor& weight, const OptionalTensor& gate) {
    check_float("x", x);
    check_float("weight", weight);
    check_has_last_axis("x", x);
    check_shape("weight", weight, {x.size(-1)}, "x.shape[-1:]");
    if (gate) {
      check_float("gate", *gate);
      check_shape("gate", *gate, x.sizes(), "x.shape");
    }
    return x;
  }

  NormRows rows_of(Range range) const {
    NormRows rows = whole_;
    rows.rows = range.end - range.begin;
    rows.x = whole_.x.from(range.begin);
    rows.gate = whole_.gate.from(range.begin);
    return rows;
  }

  const RowMajor x_, gate_;
  NormRows whole_;
};

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, bool zero_centered,
                const OptionalTensor& gate, std::string_view gate_activation) {
  const Norm norm(x, weight, eps, zero_centered, gate, gate_activation);
  Tensor out = new_like(x);
  norm.forward(RowMajor(out).matrix);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& x,
                                                     const Tensor& weight, double eps,
                                                     bool zero_centered, const OptionalTensor& gate,
                                                     std::string_view gate_activation) {
  const Norm norm(x, weight, eps, zero_centered, gate, gate_activation);
  check_float("grad", grad);
  check_shape("grad", grad, x.sizes(), "x.shape");
  const Tensor grad_x = new_like(x), grad_weight = new_like(weight),
               grad_gate = new_gradient(or_undefined(gate));
  norm.backward(RowMajor(grad).matrix, RowMajor(grad_x).matrix, row_of(grad_weight),
                RowMajor(grad_gate).matrix);
  return {grad_x, grad_weight, grad_gate};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("rms_norm", TORCH_FN(rms_norm));
  m.impl("rms_norm_backward", TORCH_FN(rms_norm_backward));
}

}  // namespace cpuops

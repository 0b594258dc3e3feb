#include "kernels/norm.h"

#include "kernels/curves.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

CPUOPS_INLINE bool is_whole_floats(Matrix row, int64_t width) {
  return row.dtype == DType::kFloat32 && row.column_stride == 1 && width % kLanes == 0;
}

// A row as whole vectors of floats: where it lies if it is that, or else a copy padded with zeros.
struct Floats {
  CPUOPS_INLINE_MEMBER void read(Matrix row, int64_t width) {
    if (!row.data) return;
    values = is_whole_floats(row, width) ? static_cast<const float*>(row.data) : copy;
    if (values == copy) load_tile(row, 1, width, copy, 0);
  }

  CPUOPS_INLINE_MEMBER Vec operator[](int64_t i) const { return load(values + i); }

  float* copy = nullptr;
  const float* values = copy;
};

// A sum along a row, in several vectors to hide the latency of each addition.
struct Sum {
  CPUOPS_INLINE_MEMBER float total() const {
    return reduce_add((parts[0] + parts[1]) + (parts[2] + parts[3]));
  }

  Vec parts[4] = {};
};

// Calls body(column, part) for each vector of a row, and the part of a Sum that it belongs to.
template <class Body>
CPUOPS_INLINE void for_each_part(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    CPUOPS_UNROLL
    for (int part = 0; part < 4; ++part) body(i + part * kLanes, part);
  }
  for (; i < width; i += kLanes) body(i, 0);
}

// The inputs of one row at a time, and its statistics.
struct Row {
  CPUOPS_INLINE_MEMBER Row(const NormRows& rows, float* scratch) : rows(rows), width(rows.width) {
    Arena arena{scratch, 0};
    const auto take = [&] { return Floats{arena.take(width)}; };
    weight = take(), bias = take(), x = take(), residual = take();
    gate = take(), scale = take(), shift = take(), grad = take();
    bias.read(rows.bias, width);
    weight.read(rows.weight, width);
    if (rows.weight.data && !rows.zero_centered) return;
    for (int64_t i = 0; i < width; i += kLanes)
      store(weight.copy + i, rows.weight.data ? weight[i] + 1.0f : splat(1));
    weight.values = weight.copy;
  }

  CPUOPS_INLINE_MEMBER void read(int64_t row) {
    x.read(rows.x.from(row), width);
    gate.read(rows.gate.from(row), width);
    if (row == 0 || rows.scale.row_stride) scale.read(rows.scale.from(row), width);
    if (row == 0 || rows.shift.row_stride) shift.read(rows.shift.from(row), width);
    if (rows.residual.data) {
      residual.read(rows.residual.from(row), width);
      for (int64_t i = 0; i < width; i += kLanes) store(x.copy + i, x[i] + residual[i]);
      x.values = x.copy;
    }
    inverse = 1 / __builtin_sqrtf((rows.subtracts_mean ? variance() : mean_square()) + rows.eps);
  }

  CPUOPS_INLINE_MEMBER float mean_square() const {
    Sum squares;
    for_each_part(width, [&](int64_t i, int part) {
      squares.parts[part] = fma(x[i], x[i], squares.parts[part]);
    });
    return squares.total() / width;
  }

  // Also sets the mean. The second pass finds what the first lost to rounding, which is much of the
  // result if the mean is large.
  CPUOPS_INLINE_MEMBER float variance() {
    Sum sum, deviations, squares;
    for_each_part(width, [&](int64_t i, int part) { sum.parts[part] += x[i]; });
    mean = sum.total() / width;
    for (int64_t i = width; i < whole_vectors(width); ++i) x.copy[i] = mean;
    for_each_part(width, [&](int64_t i, int part) {
      const Vec deviation = x[i] - mean;
      deviations.parts[part] += deviation;
      squares.parts[part] = fma(deviation, deviation, squares.parts[part]);
    });
    rest_of_mean = deviations.total() / width;
    const float variance = squares.total() / width - rest_of_mean * rest_of_mean;
    return variance < 0 ? 0 : variance;
  }

  CPUOPS_INLINE_MEMBER Vec normalized(int64_t i) const {
    return (x[i] - mean - rest_of_mean) * inverse;
  }

  template <class Curve>
  CPUOPS_INLINE_MEMBER Vec before_modulation(int64_t i, Curve f) const {
    const Vec y = normalized(i) * weight[i] * f.value(gate[i]);
    return rows.bias.data ? y + bias[i] : y;
  }

  const NormRows rows;
  const int64_t width;
  Floats weight, bias, x, residual, gate, scale, shift, grad;
  float mean = 0, rest_of_mean = 0, inverse = 0;
};

// The curve of a gate that is absent.
struct One {
  CPUOPS_INLINE_MEMBER Vec value(Vec) const { return splat(1); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec) const { return Vec{}; }
};

template <class Body>
CPUOPS_INLINE void with_gate(const NormRows& rows, Body body) {
  !rows.gate.data ? body(One{}) : rows.sigmoid_gate ? body(Sigmoid{}) : body(Silu{});
}

void forward(const NormRows& rows, Matrix out, float* scratch) {
  const bool is_direct = is_whole_floats(out, rows.width);
  with_gate(rows, [&](auto f) {
    Row row(rows, scratch);
    for (int64_t r = 0; r < rows.rows; ++r) {
      row.read(r);
      float* const to = is_direct ? static_cast<float*>(out.from(r).data) : row.x.copy;
      for (int64_t i = 0; i < row.width; i += kLanes) {
        Vec y = row.before_modulation(i, f);
        if (rows.scale.data) y *= row.scale[i] + 1.0f;
        store(to + i, rows.shift.data ? y + row.shift[i] : y);
      }
      if (!is_direct) store_tile(to, 0, 1, row.width, out.from(r));
    }
  });
}

// With y normalized, the gradient of x is inverse·(grad_y − y·mean(grad_y·y)), and LayerNorm's also
// loses inverse·mean(grad_y). Results wait in the copies of inputs that have been used.
void backward(const NormRows& rows, const NormGradients& grads, float* scratch) {
  const int64_t width = rows.width;
  with_gate(rows, [&](auto f) {
    Row row(rows, scratch);
    float *const grad_x = row.grad.copy, *const grad_gate = row.gate.copy;
    float* const grad_scale = row.residual.copy;
    for (int64_t r = 0; r < rows.rows; ++r) {
      row.read(r);
      row.grad.read(grads.out.from(r), width);
      Vec along = {}, sum = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec grad = row.grad[i];
        if (rows.scale.data) {
          store(grad_scale + i, grad * row.before_modulation(i, f));
          grad *= row.scale[i] + 1.0f;
        }
        if (rows.bias.data) store(grads.bias + i, load(grads.bias + i) + grad);
        const Vec y = row.normalized(i), weight = row.weight[i], gate = row.gate[i];
        const Vec gated = grad * f.value(gate), grad_y = gated * weight;
        store(grads.weight + i, fma(gated, y, load(grads.weight + i)));
        if (rows.gate.data) store(grad_gate + i, grad * y * weight * f.slope(gate));
        store(grad_x + i, grad_y);
        along = fma(grad_y, y, along);
        sum += grad_y;
      }
      const Vec pull = splat(-reduce_add(along) / width);
      const float mean = rows.subtracts_mean ? reduce_add(sum) / width : 0;
      for (int64_t i = 0; i < width; i += kLanes)
        store(grad_x + i, fma(pull, row.normalized(i), load(grad_x + i) - mean) * row.inverse);
      store_tile(grad_x, 0, 1, width, grads.x.from(r));
      if (rows.residual.data) store_tile(grad_x, 0, 1, width, grads.residual.from(r));
      if (rows.gate.data) store_tile(grad_gate, 0, 1, width, grads.gate.from(r));
      if (rows.scale.data) store_tile(grad_scale, 0, 1, width, grads.scale.from(r));
    }
  });
}

}  // namespace

extern const NormKernels norm_kernels = {forward, backward};

}  // namespace cpuops::CPUOPS_ISA

#include "kernels/norm.h"

#include "kernels/curves.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// One row at a time in float, padded with zeros to whole vectors.
struct Row {
  Row(const NormRows& rows, float* scratch) : rows(rows) {
    Arena arena{scratch, 0};
    scale = arena.take(rows.width);
    x = arena.take(rows.width);
    gate = arena.take(rows.width);
    grad = arena.take(rows.width);
    bias = arena.take(rows.width);
    if (rows.bias.data) load_tile(rows.bias, 1, rows.width, bias, 0);
    const bool has_weight = rows.weight.data;
    if (has_weight) load_tile(rows.weight, 1, rows.width, scale, 0);
    if (has_weight && !rows.zero_centered) return;
    for (int64_t i = 0; i < rows.width; i += kLanes)
      store(scale + i, has_weight ? load(scale + i) + 1.0f : splat(1));
  }

  void subtract_mean() const {
    Vec sums = {};
    for (int64_t i = 0; i < rows.width; i += kLanes) sums += load(x + i);
    const float mean = reduce_add(sums) / rows.width;
    for (int64_t i = 0; i < rows.width; i += kLanes) store(x + i, load(x + i) - mean);
    for (int64_t i = rows.width; i < whole_vectors(rows.width); ++i) x[i] = 0;
  }

  // Returns 1 / sqrt(mean(x²) + eps).
  float read(int64_t row) const {
    load_tile(rows.x.from(row), 1, rows.width, x, 0);
    if (rows.gate.data) load_tile(rows.gate.from(row), 1, rows.width, gate, 0);
    if (rows.subtracts_mean) subtract_mean();
    Vec sums[4] = {};  // several, to hide the FMA latency
    int64_t i = 0;
    for (; i + 4 * kLanes <= rows.width; i += 4 * kLanes) {
      CPUOPS_UNROLL
      for (int v = 0; v < 4; ++v)
        sums[v] = fma(load(x + i + v * kLanes), load(x + i + v * kLanes), sums[v]);
    }
    for (; i < rows.width; i += kLanes) sums[0] = fma(load(x + i), load(x + i), sums[0]);
    const float total = reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
    return 1 / __builtin_sqrtf(total / rows.width + rows.eps);
  }

  const NormRows& rows;
  float *scale, *x, *gate, *grad, *bias;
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
  const Row row(rows, scratch);
  with_gate(rows, [&](auto f) {
    for (int64_t r = 0; r < rows.rows; ++r) {
      const float inverse = row.read(r);
      for (int64_t i = 0; i < rows.width; i += kLanes) {
        store(row.x + i,
              load(row.x + i) * inverse * load(row.scale + i) * f.value(load(row.gate + i)));
      }
      for (int64_t i = 0; rows.bias.data && i < rows.width; i += kLanes)
        store(row.x + i, load(row.x + i) + load(row.bias + i));
      store_tile(row.x, 0, 1, rows.width, out.from(r));
    }
  });
}

// With y = x·inverse, the gradient of x is inverse·(grad_y − y·mean(grad_y·y)).
void backward(const NormRows& rows, const NormGradients& grads, float* scratch) {
  const Row row(rows, scratch);
  std::memset(grads.weight, 0, round_up(rows.width, kLineFloats) * sizeof(float));
  with_gate(rows, [&](auto f) {
    for (int64_t r = 0; r < rows.rows; ++r) {
      const float inverse = row.read(r);
      load_tile(grads.out.from(r), 1, rows.width, row.grad, 0);
      Vec along = {};
      for (int64_t i = 0; i < rows.width; i += kLanes) {
        const Vec y = load(row.x + i) * inverse, scale = load(row.scale + i);
        const Vec gate = load(row.gate + i), grad = load(row.grad + i),
                  gated = grad * f.value(gate);
        store(grads.weight + i, fma(gated, y, load(grads.weight + i)));
        store(row.gate + i, grad * y * scale * f.slope(gate));
        store(row.grad + i, gated * scale);
        along = fma(gated * scale, y, along);
      }
      const Vec pull = splat(-reduce_add(along) / rows.width);
      for (int64_t i = 0; i < rows.width; i += kLanes) {
        store(row.grad + i, fma(pull, load(row.x + i) * inverse, load(row.grad + i)) * inverse);
      }
      store_tile(row.grad, 0, 1, rows.width, grads.x.from(r));
      if (rows.gate.data) store_tile(row.gate, 0, 1, rows.width, grads.gate.from(r));
    }
  });
}

}  // namespace

extern const NormKernels norm_kernels = {forward, backward};

}  // namespace cpuops::CPUOPS_ISA

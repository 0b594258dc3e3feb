#include "plans/program/row_steps.h"

#include <algorithm>
#include <functional>

#include "plans/memory.h"

namespace cpuops::program {
namespace {

// A row of `out` with the values of `x`, which may be the same memory.
float* copied(const Run& run, Columns x, Columns out, int64_t row) {
  float *const from = run.at(x, row), *const to = run.at(out, row);
  if (from != to) std::copy_n(from, x.width, to);
  return to;
}

void rotate_halves(float* __restrict x, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = x[i], second = x[half + i];
    x[i] = first * cos[i] + second * sin[i];
    x[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

void rotate_neighbours(float* __restrict x, const float* cos, const float* sin, int64_t pairs) {
  for (int64_t i = 0; i < 2 * pairs; i += 2) {
    const float first = x[i], second = x[i + 1];
    x[i] = first * cos[i] + second * sin[i];
    x[i + 1] = second * cos[i + 1] + first * sin[i + 1];
  }
}

}  // namespace

void Input::run(const Run& run, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Matrix given = run.call.inputs[index][run.given_rows[row]];
    run.isa.tile.load(given, 1, out.width, run.at(out, row), 0);
  }
}

void Output::run(const Run& run, Range rows) const {
  run.isa.tile.store(run.at(x, rows.begin), run[x].row_stride, rows.size(), x.width,
                     run.call.out.from(rows.begin));
}

void Join::run(const Run& run, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* __restrict to = run.at(out, row);
    for (const auto& [part, factor] : parts) {
      const float* const from = run.at(part, row);
      for (int64_t i = 0; i < part.width; ++i) *to++ = from[i] * factor;
    }
  }
}

template <class Operation>
void Arithmetic<Operation>::run(const Run& run, Range rows) const {
  float* widened = nullptr;
  if (const Matrix* const parameter = std::get_if<Matrix>(&other)) {
    widened = thread_scratch(round_up(other_width, kLineFloats));
    run.isa.tile.load(*parameter, 1, other_width, widened, 0);
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* __restrict const to = copied(run, x, out, row);
    const float* const from = widened ? widened : run.at(std::get<Columns>(other), row);
    if (other_width == 1) {
      const float only = *from;
      for (int64_t i = 0; i < out.width; ++i) to[i] = Operation{}(to[i], only);
    } else {
      for (int64_t i = 0; i < out.width; ++i) to[i] = Operation{}(to[i], from[i]);
    }
  }
}

template struct Arithmetic<std::plus<float>>;
template struct Arithmetic<std::multiplies<float>>;

void Activate::run(const Run& run, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    run.isa.activation.forward(activation, DType::kFloat32, out.width, run.at(x, row),
                               up ? run.at(*up, row) : nullptr, run.at(out, row));
  }
}

void Clamp::run(const Run& run, Range rows) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float *const from = run.at(x, row), *const to = run.at(out, row);
    for (int64_t i = 0; i < out.width; ++i) to[i] = std::clamp(from[i], low, high);
  }
}

void Norm::run(const Run& run, Range rows) const {
  float* const scratch = thread_scratch(norm_scratch_floats(size));
  const auto normalize = [&](int64_t count, Matrix from, Matrix to, int64_t which) {
    run.isa.norm.forward({count,
                          size,
                          eps,
                          zero_centered,
                          false,
                          from,
                          weight.from(which),
                          {},
                          subtracts_mean,
                          bias.from(which)},
                         to, scratch);
  };
  // A call widens its weight once, so the calls go the longer way.
  const int64_t runs = out.width / size;
  if (runs > rows.size() && weight.row_stride == 0 && bias.row_stride == 0) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      normalize(runs, float_matrix(run.at(x, row), size), float_matrix(run.at(out, row), size), 0);
  } else {
    for (int64_t i = 0; i < runs; ++i)
      normalize(rows.size(), run[x].from(rows.begin, i * size), run[out].from(rows.begin, i * size),
                i);
  }
}

void Rotate::run(const Run& run, Range rows) const {
  const auto rotate = is_interleaved ? rotate_neighbours : rotate_halves;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const heads = copied(run, x, out, row);
    for (int64_t column = first; column < out.width; column += size)
      rotate(heads + column, run.at(cos, row), run.at(sin, row), cos.width / 2);
  }
}

}  // namespace cpuops::program

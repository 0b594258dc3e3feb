// The steps that take each token by itself, and read no matrix.
#pragma once

#include <optional>
#include <variant>

#include "plans/program/run.h"

namespace cpuops::program {

struct Input {
  int64_t index;
  Columns out;

  double row_time() const { return 0.3 * out.width; }
  void run(const Run& run, Range rows) const;
};

// The rows of `Call::out` as they are in the buffers, so with no padding.
struct Output {
  Columns x;

  double row_time() const { return 0.3 * x.width; }
  void run(const Run& run, Range rows) const;
};

struct Join {
  std::vector<std::pair<Columns, float>> parts;  // and their factors
  Columns out;

  double row_time() const { return 0.2 * out.width; }
  void run(const Run& run, Range rows) const;
};

// `Operation` is std::plus or std::multiplies.
template <class Operation>
struct Arithmetic {
  Columns x;
  std::variant<Columns, Matrix> other;  // a Matrix is one row, for all the tokens
  int64_t other_width;                  // that of `x`, or 1
  Columns out;

  double row_time() const { return 0.2 * out.width; }
  void run(const Run& run, Range rows) const;
};

struct Activate {
  Columns x;
  std::optional<Columns> up;
  Activation activation;
  Columns out;

  double row_time() const { return 0.8 * out.width; }
  void run(const Run& run, Range rows) const;
};

struct Clamp {
  Columns x;
  float low, high;
  Columns out;

  double row_time() const { return 0.2 * out.width; }
  void run(const Run& run, Range rows) const;
};

// Of each run of `size` columns.
struct Norm {
  Columns x;
  int64_t size;
  float eps;
  bool subtracts_mean, zero_centered;
  Matrix weight, bias;  // a row for each run, perhaps with a stride of 0; may be absent
  Columns out;

  double row_time() const { return out.width / size * (30 + 0.3 * size); }
  void run(const Run& run, Range rows) const;
};

// x·cos + partner·sin on cos.width columns of each head of `size`, from its column `first`.
struct Rotate {
  Columns x;
  int64_t size, first;
  Columns cos, sin;
  bool is_interleaved;
  Columns out;

  double row_time() const { return 0.3 * out.width; }
  void run(const Run& run, Range rows) const;
};

}  // namespace cpuops::program

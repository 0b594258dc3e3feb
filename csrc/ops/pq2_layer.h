// A packed matrix with its bias and rotation, checked.
#pragma once

#include "isa/isa.h"
#include "ops/checks.h"

namespace cpuops::pq2 {

// x → H·(signs·x), with H applied to each run of `size` features.
class Rotation {
 public:
  Rotation() = default;
  Rotation(const OptionalTensor& signs, int64_t size, int64_t features);

  explicit operator bool() const { return signs_.defined(); }

  void apply(const Isa& isa, float* row) const;
  void apply_transposed(const Isa& isa, float* row) const;

 private:
  Tensor signs_;
  int64_t size_ = 0;
};

struct Layer {
  // Checks the header of `data` against its size and `outputs`.
  Layer(const Tensor& data, int64_t outputs, const OptionalTensor& bias = {});

  void check_input(const Tensor& x) const;

  Tensor storage;
  Weights weights;
  int64_t inputs, outputs;
  bool is_ternary;  // no code is 3
  Matrix bias = {};
};

}  // namespace cpuops::pq2

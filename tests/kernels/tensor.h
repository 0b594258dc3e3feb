// Memory and matrices that make a kernel's stray access show.
#pragma once

#include <cstddef>
#include <functional>

#include "kernels/matrix.h"

namespace cpuops::test {

// Bytes that end at an inaccessible page. They start as 0xff, which is NaN in every dtype.
class Guarded {
 public:
  explicit Guarded(int64_t bytes);
  ~Guarded();  // fails the case if the bytes just before the start have changed
  Guarded(const Guarded&) = delete;

  void make_read_only();

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(start_);
  }

 private:
  int64_t accessible_bytes_;
  uint8_t *pages_, *start_;
};

struct Scratch : Guarded {
  explicit Scratch(int64_t floats) : Guarded(floats * sizeof(float)) {}
  operator float*() const { return as<float>(); }
};

constexpr DType kDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// The nearest value of `dtype`, ties to even.
double round_to(DType dtype, double value);

enum class Layout { kRows, kPaddedRows, kColumns, kPaddedColumns, kSpread };

constexpr Layout kLayouts[] = {Layout::kRows, Layout::kPaddedRows, Layout::kColumns,
                               Layout::kPaddedColumns, Layout::kSpread};

struct Format {
  DType dtype = DType::kFloat32;
  Layout layout = Layout::kRows;
};

using Elements = std::function<double(int64_t row, int64_t column)>;

// A matrix whose last element touches a guard page.
class Tensor {
 public:
  // An output, full of NaN.
  Tensor(Format format, int64_t rows, int64_t columns);
  // An input, which is read-only.
  Tensor(Format format, int64_t rows, int64_t columns, const Elements& elements);
  ~Tensor();  // fails the case if anything was written between the elements

  double operator()(int64_t row, int64_t column) const;
  void fill(const Elements& elements);

  operator Matrix() const { return matrix_; }
  Matrix only_if(bool present) const { return present ? matrix_ : Matrix{}; }
  void* data() const { return matrix_.data; }
  float* floats() const { return static_cast<float*>(matrix_.data); }
  DType dtype() const { return matrix_.dtype; }

  const int64_t rows, columns;

 private:
  int64_t spanned_bytes() const;

  Matrix matrix_;
  Guarded memory_;
};

}  // namespace cpuops::test

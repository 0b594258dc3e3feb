// Doubles with reverse-mode differentiation. An oracle states only its op's definition, and so its
// gradients owe nothing to the derivation behind the backward kernel.
#pragma once

#include <cmath>
#include <numbers>
#include <vector>

#include "tensor.h"

namespace cpuops::test {

struct Number {
  Number(double value = 0, int step = 0) : value(value), step(step) {}

  double value;
  int step;  // on the tape; constants share step 0
};

class Tape {
 public:
  Number record(double value, Number a = {}, double by_a = 0, Number b = {}, double by_b = 0) {
    steps_.push_back({a.step, b.step, by_a, by_b, 0});
    return {value, int(steps_.size() - 1)};
  }

  double& gradient(Number number) { return steps_[number.step].gradient; }

  void backpropagate() {
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
      steps_[step->a].gradient += step->gradient * step->by_a;
      steps_[step->b].gradient += step->gradient * step->by_b;
    }
  }

  void clear() { steps_.resize(1); }

 private:
  struct Step {
    int a, b;
    double by_a, by_b, gradient;
  };

  std::vector<Step> steps_{1};
};

inline Tape tape;

inline Number operator+(Number a, Number b) { return tape.record(a.value + b.value, a, 1, b, 1); }
inline Number operator-(Number a, Number b) { return tape.record(a.value - b.value, a, 1, b, -1); }

inline Number operator*(Number a, Number b) {
  return tape.record(a.value * b.value, a, b.value, b, a.value);
}

inline Number exp(Number x) { return tape.record(std::exp(x.value), x, std::exp(x.value)); }

inline Number inverse_sqrt(Number x) {
  const double y = 1 / std::sqrt(x.value);
  return tape.record(y, x, -y * y * y / 2);
}

inline Number tanh(Number x) {
  const double y = std::tanh(x.value);
  return tape.record(y, x, 1 - y * y);
}

inline Number sigmoid(Number x) {
  const double y = 1 / (1 + std::exp(-x.value));
  return tape.record(y, x, y * (1 - y));
}

inline Number normal_cdf(Number x) {
  const double density = std::exp(-x.value * x.value / 2) / std::sqrt(2 * std::numbers::pi);
  return tape.record(std::erfc(-x.value / std::numbers::sqrt2) / 2, x, density);
}

// A matrix of Numbers.
class Grid {
 public:
  Grid(int64_t rows, int64_t columns) : columns_(columns), numbers_(rows * columns) {}

  explicit Grid(const Tensor& input) : Grid(input.rows, input.columns) {
    for (size_t i = 0; i < numbers_.size(); ++i)
      numbers_[i] = tape.record(input(i / columns_, i % columns_));
  }

  Number& operator()(int64_t row, int64_t column) { return numbers_[row * columns_ + column]; }

  void add_gradients(const Tensor& given) const {
    for (size_t i = 0; i < numbers_.size(); ++i)
      tape.gradient(numbers_[i]) += given(i / columns_, i % columns_);
  }

  Elements values() {
    return [this](int64_t row, int64_t column) { return (*this)(row, column).value; };
  }

  Elements gradients(double factor = 1) {
    return [=, this](int64_t row, int64_t column) {
      return factor * tape.gradient((*this)(row, column));
    };
  }

 private:
  int64_t columns_;
  std::vector<Number> numbers_;
};

}  // namespace cpuops::test

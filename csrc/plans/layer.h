// A packed matrix and what goes with it. Whoever makes these has checked them, and owns the memory.
#pragma once

#include <cstring>

#include "isa/isa.h"

namespace cpuops::linear {

enum class Precision { kInt8, kFloat };  // of the activations

struct Layer {
  Weights weights;
  int64_t outputs;
  bool is_ternary;  // PQ2_0 with no code 3
  Matrix bias = {};

  int64_t inputs() const { return weights.inputs; }

  // `count` outputs from `first`, which begins a strip.
  Layer part(int64_t first, int64_t count) const {
    Layer part = {weights, count, is_ternary, bias.from(0, first)};
    part.weights.codes += first / kTile * weights.tile_code_bytes;
    part.weights.scales += first / kTile * weights.tile_scale_bytes;
    return part;
  }

  // Whether one prepared copy of an input serves both.
  bool takes_input_as(const Layer& other) const {
    const uint8_t *const ours = weights.factors, *const theirs = other.weights.factors;
    return ours == theirs ||
           (ours && theirs && std::memcmp(ours, theirs, inputs() * sizeof(float)) == 0);
  }
  // From the stored matrix's inputs to the dense one's.
  void rotate_transposed(const Isa& isa, float* row) const {
    if (weights.factors) isa.rotation.rotate_transposed(row, inputs(), weights.factors);
  }
};

// x → H·(signs·x), with H applied to each run of `size` features. Without signs it does nothing.
struct Rotation {
  const int8_t* signs = nullptr;
  int64_t size = 0, features = 0;

  explicit operator bool() const { return signs; }

  void apply(const Isa& isa, float* row) const {
    if (!signs) return;
    isa.rotation.apply_signs(row, features, signs);
    isa.rotation.hadamard(row, features, size);
  }
  void apply_transposed(const Isa& isa, float* row) const {
    if (!signs) return;
    isa.rotation.hadamard(row, features, size);
    isa.rotation.apply_signs(row, features, signs);
  }
};

}  // namespace cpuops::linear

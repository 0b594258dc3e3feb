// What the parts of a decoder share of one call.
#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "plans/memory.h"
#include "plans/projection.h"
#include "plans/strided.h"

namespace cpuops::decoder {

// Where the leading thread's time goes, in seconds.
struct Times {
  double products = 0, attention = 0, delta_nets = 0;
};

class Stopwatch {
 public:
  explicit Stopwatch(double& total) : total_(total) {}
  ~Stopwatch() { total_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  double& total_;
  const Clock::time_point start_ = Clock::now();
};

// Activations have a row for each token of each sequence, and are float32.
struct Step {
  const Isa& isa;
  int64_t batch, tokens;
  int64_t past;           // positions before these tokens, padding included
  const int64_t* starts;  // each sequence's first position that is not padding; may be null
  Strided cos, sin;       // [batch, tokens, rotated], float32 and adjacent
  int64_t rotated;        // leading features of a head
  Times& times;
  // Set once a float16 cache gets what it cannot hold. The step goes on, and its results are void.
  mutable std::atomic<bool> overflows = false;

  int64_t rows() const { return batch * tokens; }

  void project(Matrix x, int64_t rows,
               std::initializer_list<std::pair<const Projection*, Matrix>> given) const {
    const Stopwatch watch(times.products);
    std::vector<Projected> all;
    for (const auto& [by, out] : given) {
      if (by) all.push_back({*by, out});
    }
    cpuops::project(isa, x, rows, all);
  }
};

// Uninitialized rows of floats, each padded to whole cache lines.
struct Activations {
  Activations(int64_t rows, int64_t columns)
      : stride(round_up(columns, kLineFloats)), buffer(rows * stride) {}

  operator Matrix() const { return float_matrix(buffer.data(), stride); }
  float* operator[](int64_t row) const { return buffer.data() + row * stride; }

  const int64_t stride;
  const Buffer buffer;
};

struct Norm {
  Matrix weight = {};  // absent if there is no norm
  int64_t width = 0;
  float eps = 0;
  bool zero_centered = false;

  // `out` may be `x`. It takes this thread's scratch.
  void apply(const Isa& isa, Matrix x, int64_t rows, Matrix out) const {
    if (!weight.data) return;
    isa.norm.forward({rows, width, eps, zero_centered, false, x, weight, {}}, out,
                     thread_scratch(norm_scratch_floats(width)));
  }
};

}  // namespace cpuops::decoder

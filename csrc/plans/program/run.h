// What the steps of a program share of one call.
//
// Note [Steps]
// A step is a struct of what it reads and writes, which whoever makes it has checked. It is one of:
//   a row step, with `run(const Run&, Range rows)` and `row_time()` in rough nanoseconds. Adjacent
//     ones share a pass over the rows, so it starts no job and touches no other row;
//   a job, with `run(const Run&)`, which shares its own work out;
//   a product, which is a job on any of the rows, with `run(const Run&, Range rows)`. Its
//     `band_weights()` is how many it reads, or 0 to stay out of bands. See Note [Bands].
// A step that must see every token has `kTakesAllRows`. After the last of those, only the rows
// whose result is wanted go on.
#pragma once

#include <atomic>
#include <span>

#include "isa/isa.h"
#include "plans/program/batch.h"
#include "plans/scheduler.h"

namespace cpuops::program {

// Some adjacent columns of a buffer.
struct Columns {
  int64_t buffer, first, width;
};

// Where the leading thread's time goes, in seconds.
struct Times {
  double products = 0, attention = 0, delta_nets = 0;
};

class Stopwatch {
 public:
  explicit Stopwatch(double& total) : total_(total) {}
  ~Stopwatch() { total_ += clock_seconds() - start_; }

 private:
  double& total_;
  const double start_ = clock_seconds();
};

// The rows of an input, in runs that lie `run_stride` elements apart. Any stride may be 0.
struct Given {
  Matrix first_run;
  int64_t run_rows, run_stride = 0;

  Matrix operator[](int64_t row) const {
    Matrix runs = first_run.from(row % run_rows);
    runs.row_stride = run_stride;
    return runs.from(row / run_rows);
  }
};

// `tokens` and `inputs` have a row for each token of each sequence of each part, and `out` one for
// each that is kept.
struct Call {
  const Isa& isa;
  std::span<const Part> parts;
  std::span<const int64_t> tokens;
  std::span<const Given> inputs;
  Matrix out;  // contiguous
  Times& times;
  // Set once a float16 cache gets what it cannot hold. The run goes on, and its results are void.
  mutable std::atomic<bool> overflows = false;
};

struct Run {
  const Call& call;
  const Isa& isa = call.isa;
  std::vector<Sequence> sequences = {};
  std::vector<int64_t> given_rows = {};  // where each of all the rows lies among the caller's
  // Float32, with rows of whole cache lines and a spare line at the end. So `tile.load` may fill a
  // whole buffer, and `tile.store` read any of its columns.
  std::vector<Matrix> buffers = {};

  int64_t rows() const { return sequences.empty() ? 0 : sequences.back().rows.end; }

  Matrix operator[](Columns columns) const {
    return buffers[columns.buffer].from(0, columns.first);
  }
  float* at(Columns columns, int64_t row) const {
    const Matrix& buffer = buffers[columns.buffer];
    return static_cast<float*>(buffer.data) + row * buffer.row_stride + columns.first;
  }

  const Sequence& sequence_of(int64_t row) const {
    return *std::ranges::partition_point(sequences,
                                         [&](const Sequence& s) { return s.rows.end <= row; });
  }
};

}  // namespace cpuops::program

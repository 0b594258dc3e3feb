// Steps on numbered buffers, which one team runs over a ragged batch. See Note [Steps].
//
// A token's bits depend only on the tokens that it attends to: not on the threads, the batch, its
// padding or how the sequence was cut into calls. Whoever fills this in has checked it, and owns
// the memory.
//
// Note [Bands]
// Adjacent passes and products, such as all that lies between two attentions, form a band. Given
// enough rows, a thread takes a batch of them through the whole band by itself. Then nobody waits
// inside it, and the values between its steps stay in that core's caches.
#pragma once

#include <functional>
#include <optional>

#include "plans/program/run.h"

namespace cpuops::program {

class Program {
 public:
  // Of a buffer, or 0 if no step writes it.
  int64_t width(int64_t buffer) const;

  // What the next step reads and writes. Its result takes the place of the columns that it may
  // write `over`, if they are a whole buffer that nothing else needs any more.
  Columns read(Columns columns);
  Columns write(int64_t buffer, int64_t width, std::optional<Columns> over = {});

  template <class Step>
  void add(Step step) {
    Entry& entry = steps_.emplace_back();
    if constexpr (requires { step.row_time(); }) entry.row_time = step.row_time();
    if constexpr (requires { step.band_weights(); }) entry.band_weights = step.band_weights();
    if constexpr (requires(Run run) { step.run(run, Range{}); }) {
      entry.run = [step = std::move(step)](const Run& run, Range rows) { step.run(run, rows); };
    } else {
      entry.run = [step = std::move(step)](const Run& run, Range) { step.run(run); };
    }
    entry.writes_any_matrix = requires { Step::kWritesAnyMatrix; };
    if (requires { Step::kTakesAllRows; }) cut_ = steps_.size();
  }

  // Ends the steps.
  void finish(Columns result);

  // Padding's results are zeros. Returns the number of waits.
  int64_t run(const Call& call) const;

 private:
  struct Entry {
    std::function<void(const Run&, Range)> run;
    double row_time = 0;                  // of a row step
    std::optional<int64_t> band_weights;  // of a product
    bool writes_any_matrix = false;
  };
  // In steps, counted from 0.
  struct Life {
    int64_t width = 0, writer = 0, last_reader = 0;
    int64_t last_reads = 0;  // by that step
  };
  // The first of the buffers that share some memory, or one of its heirs.
  struct Birth {
    int64_t buffer, step;
    int64_t over;           // the buffer whose place it takes, or -1
    int64_t stride = 0;     // 0 for the caller's `out`
    int64_t last_step = 0;  // that reads its memory
  };
  // A job, or a pass of row steps.
  struct Stage {
    Range steps;
    double row_time;
  };
  struct Band {
    bool takes_batches;  // If not, these are the jobs between two bands.
    int64_t weights = 0;
    std::vector<Stage> stages = {};

    bool suits(int64_t rows) const;
  };
  class Memory;

  void plan_memory(int64_t direct);
  void plan_bands();
  void run_steps(const Stage& stage, const Run& run, Range rows) const;
  void run_stage(const Stage& stage, const Run& run) const;
  void run_in_batches(const Band& band, const Run& run) const;

  std::vector<Entry> steps_;
  std::vector<Life> lives_;  // by buffer
  std::vector<Birth> births_;
  std::vector<Band> bands_;
  int64_t cut_ = 0;  // the first step on the kept rows alone
};

}  // namespace cpuops::program

// The steps that read matrices.
#pragma once

#include "plans/gated.h"
#include "plans/program/run.h"
#include "plans/projection.h"

namespace cpuops::program {

struct Embed {
  static constexpr bool kTakesAllRows = true;
  Projection table;
  Columns out;

  void run(const Run& run) const;
};

struct Projects {
  static constexpr bool kWritesAnyMatrix = true;
  Columns x;
  std::vector<std::pair<Projection, Columns>> results;

  int64_t band_weights() const;
  void run(const Run& run, Range rows) const;
};

// out = base + factor·x·weightᵀ for each term, with a dense weight, as in a low-rank adapter.
struct AddProducts {
  struct Term {
    Columns base, x;
    Matrix weight;
    float factor;
    Columns out;
  };
  std::vector<Term> terms;

  void run(const Run& run) const;
};

struct GatedMlp {
  Columns x;
  linear::GatedLayers layers;
  Activation activation;
  linear::Precision precision;
  linear::Rotation rotation, down_rotation;
  Columns out;

  int64_t band_weights() const;
  void run(const Run& run, Range rows) const;
};

}  // namespace cpuops::program

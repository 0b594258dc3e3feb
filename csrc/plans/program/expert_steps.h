// The steps of a mixture of experts.
#pragma once

#include "plans/gated.h"
#include "plans/program/run.h"

namespace cpuops::program {

// A row of `out` is the numbers of the token's experts, as floats, and then their weights. The
// first of equals is chosen, and a NaN among the scores makes every weight NaN.
struct Route {
  enum class Curve { kSoftmax, kSigmoid };

  Columns scores;
  Curve curve;
  bool renormalizes;
  float scale;
  Matrix expert_scales, bias;  // may be absent
  int64_t groups, kept_groups;
  Columns out;

  double row_time() const { return 8.0 * scores.width; }
  void run(const Run& run, Range rows) const;
};

struct Experts {
  Columns x, route;
  std::vector<linear::GatedLayers> layers;
  Activation activation;
  linear::Precision precision;
  Columns out;

  void run(const Run& run) const;
};

}  // namespace cpuops::program

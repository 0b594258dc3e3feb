// From the arguments of `packed_experts` to what the plans take, with every check.
#pragma once

#include "ops/packed_matrix.h"
#include "plans/gated.h"

namespace cpuops::linear {

// The op's arguments in its order, apart from the input, the indices and the weights.
struct ExpertArguments {
  Optional gate_data;
  Required up_data, down_data;
  Name gate_format, up_format, down_format;
  int64_t hidden_features, out_features;
  Name activation;
  double beta;
  std::optional<double> linear_beta;
  Name activations;
  Optional gate_bias, up_bias, down_bias;
  double alpha;
  std::optional<double> gate_limit, up_limit;
  double up_offset;
};

// Each expert is checked when it is asked for, so a call reads only those that it uses.
class CheckedExperts {
 public:
  explicit CheckedExperts(const ExpertArguments& given);

  int64_t count() const { return up_.count(); }
  int64_t inputs() const { return up_.first.inputs(); }
  int64_t outputs() const { return down_.first.outputs; }
  GatedLayers operator[](int64_t expert) const;

  const Activation activation;
  const Precision precision;

 private:
  std::optional<CheckedStack> gate_;
  const CheckedStack up_, down_;
};

}  // namespace cpuops::linear

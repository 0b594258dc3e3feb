// The kernel tables of each instruction set, and which of them this CPU can run.
#pragma once

#include <span>

#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/conv.h"
#include "kernels/delta_rule.h"
#include "kernels/dense.h"
#include "kernels/linear/linear.h"
#include "kernels/linear/quantize.h"
#include "kernels/norm.h"
#include "kernels/recurrent.h"
#include "kernels/tile.h"

namespace cpuops {

struct Isa {
  const char* name;
  bool (*supported)();
  const TileKernels& tile;
  const RecurrentKernels& recurrent;
  const ActivationKernels& activation;
  const DeltaRuleKernels& delta_rule;
  const DeltaRuleBackwardKernels& delta_rule_backward;
  const ConvKernels& conv;
  const NormKernels& norm;
  const AttentionKernels& attention;
  const DenseKernels& widened;
  const DenseKernels& dots;
  const linear::FormatTable& formats;
  const linear::QuantizerTable& quantizers;
  const linear::R8Quantizer& r8_quantizer;
  const linear::RotationKernels& rotation;
  const linear::FloatKernels& linear_float;
  const linear::Int8Kernels& linear_int8;
  const linear::R8Kernels& linear_r8;
  // For PQ2_0 without code 3, where there is no byte dot product.
  const linear::PackedProduct<linear::QuantizedBlock>* lookup = nullptr;
  const RoundedProduct* bfloat16_product = nullptr;

  // A set that rounds more coarsely than the others is used only when it is named.
  bool is_opt_in() const { return bfloat16_product; }
};

// All that were built, fastest first.
std::span<const Isa> built_isas();

// The fastest that this CPU can run, of those that are not opt-in.
const Isa& best_isa();

}  // namespace cpuops

// Sums, means or maxima of a packed table's rows, as in `nn.EmbeddingBag`.
#pragma once

#include <span>

#include "plans/layer.h"

namespace cpuops::linear {

struct Bags {
  enum class Mode { kSum, kMean, kMax };

  Mode mode;
  const int64_t* indices;
  const float* weights;             // for each index; may be null
  std::span<const int64_t> bounds;  // of each bag's indices: one more than there are bags
  int64_t padding;                  // an index that does not count

  // An empty bag gives zeros.
  void reduce(const Isa& isa, const Layer& table, Matrix out) const;
};

}  // namespace cpuops::linear

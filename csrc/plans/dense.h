// Threaded products of rows with dense matrices.
#pragma once

#include <span>

#include "plans/items.h"

namespace cpuops {

struct DenseProduct {
  const DenseKernels* kernels;
  DenseTile whole;

  // For float32 rows with a column stride of 1. Only the weight chooses the kernel, so that a row's
  // bits do not depend on how many there are.
  static DenseProduct of_floats(const Isa& isa, const DenseTile& whole);

  void add_to(linear::Items& items, const Isa& isa, int64_t all_outputs) const;
  void run(const linear::Items::Item& item, float* scratch) const;
};

// All of them in one parallel region.
void multiply_dense(const Isa& isa, std::span<const DenseProduct> products);

}  // namespace cpuops

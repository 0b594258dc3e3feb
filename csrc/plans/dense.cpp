#include "plans/dense.h"

namespace cpuops {

using linear::Items;

DenseProduct DenseProduct::of_floats(const Isa& isa, const DenseTile& whole) {
  // Below this, as in a low-rank adapter, a dot product takes longer to sum its lanes than to fill.
  constexpr int64_t kLeastDotInputs = 128;
  const bool suits_dots = whole.inputs >= kLeastDotInputs && whole.weight.column_stride == 1;
  return {suits_dots ? &isa.dots : &isa.widened, whole};
}

void DenseProduct::add_to(Items& items, const Isa& isa, int64_t all_outputs) const {
  items.add(isa, Tiling::of(kernels->tiles, whole.rows, all_outputs, available_threads()),
            whole.outputs, whole.inputs);
}

void DenseProduct::run(const Items::Item& item, float* scratch) const {
  const int64_t row = item.rows.begin, n = item.outputs.begin;
  kernels->multiply(
      {item.rows.size(), item.outputs.size(), whole.inputs, whole.x.from(row), whole.weight.from(n),
       whole.base.from(row, n), whole.out.from(row, n), whole.factor},
      scratch);
}

void multiply_dense(const Isa& isa, std::span<const DenseProduct> products) {
  int64_t all_outputs = 0;
  for (const DenseProduct& product : products) all_outputs += product.whole.outputs;
  Items items;
  for (const DenseProduct& product : products) product.add_to(items, isa, all_outputs);
  parallel(items.weighing, [&](Work& work) {
    float* const scratch = thread_scratch(items.room.scratch);
    items.for_each(work, [&](const Items::Item& item) { products[item.part].run(item, scratch); });
  });
}

}  // namespace cpuops

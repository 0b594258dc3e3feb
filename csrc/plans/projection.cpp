#include "plans/projection.h"

#include <cstring>

#include "plans/product.h"

namespace cpuops {
namespace {

using namespace linear;

void project_packed(const Isa& isa, Matrix x, int64_t all_rows, std::span<const Projected> alike) {
  const Projection& first = *alike[0].by;
  std::vector<Result> results(alike.size());
  for (size_t i = 0; i < alike.size(); ++i) results[i] = {&alike[i].by->layer, alike[i].out};
  multiply(isa, x, all_rows, first.precision, first.rotation, results);
}

void project_dense(const Isa& isa, Matrix x, int64_t all_rows, std::span<const Projected> dense) {
  constexpr int64_t kRows = 16;
  const auto columns_of = [](const Projected& one) {
    return ceil_div(one.by->outputs(), kDotOutputs);
  };
  int64_t columns = 0;
  for (const Projected& one : dense) columns += columns_of(one);
  const int64_t inputs = dense[0].by->inputs();
  const double item_time = kDotOutputs * isa.dots.time(std::min(all_rows, kRows), inputs);
  parallel(ceil_div(all_rows, kRows) * columns, item_time, [&](Work& work) {
    float sums[kRows * kDotOutputs] = {}, bias[kDotOutputs] = {};
    work.for_each([&](int64_t item) {
      const Projected* one = dense.data();
      int64_t column = item % columns;
      while (column >= columns_of(*one)) column -= columns_of(*one++);
      const int64_t row = item / columns * kRows, rows = std::min(kRows, all_rows - row);
      const int64_t first = column * kDotOutputs,
                    outputs = std::min(kDotOutputs, one->by->outputs() - first);
      isa.dots.multiply(x.from(row), rows, one->by->dense.from(first), outputs, inputs, sums);
      if (one->by->layer.bias.data) {
        isa.tile.load(one->by->layer.bias.from(0, first), 1, outputs, bias, 0);
        for (int64_t i = 0; i < rows * kDotOutputs; ++i) sums[i] += bias[i % kDotOutputs];
      }
      isa.tile.store(sums, kDotOutputs, rows, outputs, one->out.from(row, first));
    });
  });
}

}  // namespace

bool Projection::is_alike(const Projection& other) const {
  const Rotation &ours = rotation, &theirs = other.rotation;
  return !dense.data && !other.dense.data && precision == other.precision &&
         ours.size == theirs.size &&
         (ours.signs == theirs.signs || std::memcmp(ours.signs, theirs.signs, ours.features) == 0);
}

void project(const Isa& isa, Matrix x, int64_t rows, std::initializer_list<Projected> all) {
  std::vector<Projected> left(all);
  std::erase_if(left, [](const Projected& one) { return !one.by; });
  for (auto first = left.begin(), last = first; first != left.end(); first = last) {
    const Projection& leader = *first->by;
    last = std::partition(first + 1, left.end(), [&](const Projected& one) {
      return leader.dense.data ? one.by->dense.data != nullptr : leader.is_alike(*one.by);
    });
    (leader.dense.data ? project_dense : project_packed)(isa, x, rows, {first, last});
  }
}

}  // namespace cpuops

#include "plans/projection.h"

#include <cstring>
#include <utility>

#include "plans/product.h"

namespace cpuops {

using namespace linear;

bool Projection::takes_input_as(const Projection& other) const {
  const Rotation &ours = rotation, &theirs = other.rotation;
  return precision == other.precision && ours.size == theirs.size &&
         (ours.signs == theirs.signs ||
          std::memcmp(ours.signs, theirs.signs, ours.features) == 0) &&
         layer.takes_input_as(other.layer);
}

void project(const Isa& isa, Matrix all_x, int64_t all_rows, std::span<const Projected> all) {
  std::vector<const Projected*> left;
  std::vector<Destination> alike;
  std::vector<DenseProduct> dense;
  left.reserve(all.size());
  alike.reserve(all.size());
  for_each_slab(all_rows, [&](int64_t row, int64_t rows) {
    const Matrix x = all_x.from(row);
    for (const Projected& one : all) {
      const Projection& by = one.by;
      if (!by.dense.data) {
        left.push_back(&one);
        continue;
      }
      Matrix bias = by.layer.bias;
      bias.row_stride = 0;
      dense.push_back(DenseProduct::of_floats(
          isa, {rows, by.outputs(), by.inputs(), x, by.dense, bias, one.out.from(row)}));
    }
    if (left.empty()) multiply_dense(isa, std::exchange(dense, {}));
    while (!left.empty()) {
      const Projection& leader = left[0]->by;
      const auto end = std::partition(left.begin() + 1, left.end(), [&](const Projected* one) {
        return one->by.takes_input_as(leader);
      });
      alike.clear();
      for (const Projected* one : std::span(left.begin(), end))
        alike.push_back({&one->by.layer, {0, rows}, one->out.from(row)});
      left.erase(left.begin(), end);
      linear::Product(isa, leader.precision, alike, std::exchange(dense, {}))
          .run(Operand(isa, x, rows, leader.layer, leader.precision, leader.rotation));
    }
  });
}

void linear::multiply(const Isa& isa, Matrix x, int64_t rows, Precision precision,
                      Rotation rotation, std::span<const Result> results) {
  std::vector<Projected> all;
  all.reserve(results.size());
  for (const auto& [layer, out] : results) all.push_back({{*layer, precision, rotation}, out});
  project(isa, x, rows, all);
}

}  // namespace cpuops

#include "plans/gated.h"

#include "plans/product.h"

namespace cpuops::linear {
namespace {

// Calls emit(row, features, their values) as each strip of the hidden layer is finished.
template <class Emit>
void activate(const Operand& x, const int64_t* sources, std::span<const Branch> branches,
              const Activation& activation, Emit emit) {
  const int64_t all_outputs = branches.size() * branches[0].layers->gate.outputs;
  const bool has_up = branches[0].layers->has_up;
  const int products = has_up ? 2 : 1;
  Items items;
  for (const auto& [layers, rows] : branches) {
    // Both halves take the same items, so lookup's are used only if both can look up.
    const Layer& layer = !has_up || layers->up.is_ternary ? layers->gate : layers->up;
    Tiling tiling = tiling_for(x.isa, x.precision, layer, rows.size(), all_outputs);
    tiling.outputs = std::max(tiling.outputs, kGroup);  // which are quantized together
    items.add(x.isa, tiling, layer, products);
  }
  parallel(items.weighing, [&](Work& work) {
    Multiplier multiplier(x, items.room, products, sources);
    items.for_each(work, [&](const Items::Item& item) {
      const auto& [layers, own] = branches[item.part];
      const Range rows = item.rows.after(own.begin), features = item.outputs;
      float* values = multiplier.multiply(layers->gate, item.tiling, rows, features, 0);
      const float* const up =
          has_up ? multiplier.multiply(layers->up, item.tiling, rows, features, 1) : nullptr;
      const int64_t count = rows.size() * round_up(features.size(), kStrip);
      x.isa.activation.forward(activation, DType::kFloat32, count, values, up, values);
      for (int64_t first = features.begin; first < features.end; first += kStrip) {
        const Range strip = {first, std::min(first + kStrip, features.end)};
        for (int64_t r = rows.begin; r < rows.end; ++r, values += kStrip) emit(r, strip, values);
      }
    });
  });
}

}  // namespace

void run_gated(const Operand& x, const int64_t* sources, std::span<const Branch> branches,
               const Activation& activation, Rotation down_rotation, Matrix out) {
  const int64_t rows = branches.back().rows.end, width = branches[0].layers->gate.outputs;
  std::vector<Destination> results;
  results.reserve(branches.size());
  for (const auto& [layers, own] : branches)
    results.push_back({&layers->down, own, out.from(own.begin)});
  const Product down(x.isa, x.precision, results);

  const Layer& last = branches[0].layers->down;
  if (x.precision == Precision::kInt8 && !down_rotation && last.weights.format != kR8) {
    const Operand hidden(x.isa, rows, width);
    activate(x, sources, branches, activation, [&](int64_t row, Range strip, const float* values) {
      hidden.quantize(row, strip, values);
    });
    down.run(hidden);
  } else {
    const Buffer hidden(rows * width);
    activate(x, sources, branches, activation, [&](int64_t row, Range strip, const float* values) {
      std::copy_n(values, strip.size(), hidden.data() + row * width + strip.begin);
    });
    const Matrix values = float_matrix(hidden.data(), width);
    down.run(Operand(x.isa, values, rows, last, x.precision, down_rotation));
  }
}

}  // namespace cpuops::linear

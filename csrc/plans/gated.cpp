#include "plans/gated.h"

#include "plans/product.h"

namespace cpuops::linear {
namespace {

// Calls emit(rows, features, gate, up) for each strip of the hidden layer. Those products are
// [rows, kStrip], and `up` may be null.
template <class Emit>
void multiply_halves(const Operand& x, const int64_t* sources, std::span<const Branch> branches,
                     Emit emit) {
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
      float* const gate = multiplier.multiply(layers->gate, item.tiling, rows, features, 0);
      const float* const up =
          has_up ? multiplier.multiply(layers->up, item.tiling, rows, features, 1) : nullptr;
      for (int64_t n = 0; n < features.size(); n += kStrip) {
        const Range strip = Range{n, std::min(n + kStrip, features.size())}.after(features.begin);
        emit(rows, strip, gate + n * rows.size(), up ? up + n * rows.size() : nullptr);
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

  const auto activate = [&](int64_t count, const float* gate, const float* up, float* to) {
    x.isa.activation.forward(activation, DType::kFloat32, count, gate, up, to);
  };
  const Layer& last = branches[0].layers->down;
  if (x.precision == Precision::kInt8 && !down_rotation && last.weights.format != kR8) {
    const Operand hidden(x.isa, rows, width);
    multiply_halves(x, sources, branches,
                    [&](Range own, Range strip, float* gate, const float* up) {
                      activate(own.size() * kStrip, gate, up, gate);
                      for (int64_t r = 0; r < own.size(); ++r)
                        hidden.quantize(own.begin + r, strip, gate + r * kStrip);
                    });
    down.run(hidden);
  } else {
    const Buffer hidden(rows * width);
    multiply_halves(x, sources, branches,
                    [&](Range own, Range strip, float* gate, const float* up) {
                      for (int64_t r = 0; r < own.size(); ++r) {
                        activate(strip.size(), gate + r * kStrip, up ? up + r * kStrip : nullptr,
                                 hidden.data() + (own.begin + r) * width + strip.begin);
                      }
                    });
    const Matrix values = float_matrix(hidden.data(), width);
    down.run(Operand(x.isa, values, rows, last, x.precision, down_rotation));
  }
}

}  // namespace cpuops::linear

#include "plans/product.h"

#include "plans/scheduler.h"

namespace cpuops::linear {

Product::Product(const Isa& isa, Precision precision, std::span<const Destination> destinations)
    : destinations_(destinations.begin(), destinations.end()) {
  int64_t all_outputs = 0;
  for (const Destination& to : destinations) all_outputs += to.layer->outputs;
  for (const Destination& to : destinations)
    items_.add(isa, tiling_for(isa, precision, *to.layer, to.rows.size(), all_outputs), *to.layer);
}

void Product::run(const Operand& x) const {
  parallel(items_.weighing, [&](Work& work) {
    Multiplier multiplier(x, items_.room, 1);
    items_.for_each(work, [&](const Items::Item& item) {
      const Destination& to = destinations_[item.part];
      const auto [first, last] = item.outputs;
      const float* const sums =
          multiplier.multiply(*to.layer, item.tiling, item.rows.after(to.rows.begin), item.outputs);
      for (int64_t n = first; n < last; n += kStrip) {
        x.isa.tile.store(sums + (n - first) * item.rows.size(), kStrip, item.rows.size(),
                         std::min(kStrip, last - n), to.out.from(item.rows.begin, n));
      }
    });
  });
}

void multiply_transposed(const Isa& isa, std::span<const Destination> sources, Rotation rotation,
                         Matrix grad_x) {
  const Layer& first_layer = *sources[0].layer;
  const int64_t rows = sources[0].rows.size(), features = first_layer.inputs(),
                blocks = first_layer.weights.blocks();
  // The transform needs whole rows, so they wait for it in float.
  const Buffer unrotated(rotation ? rows * features : 0);
  const Matrix target = rotation ? float_matrix(unrotated.data(), features) : grad_x;

  const Tiles& tiles = isa.linear_float.product.tiles;
  const Tiling tiling = Tiling::of(tiles, rows, features, available_threads());
  const double item_time =
      sources.size() * (1 + first_layer.outputs) * tiles.time(tiling.rows, kBlock);
  parallel(tiling.row_batches() * blocks, item_time, [&](Work& work) {
    float* const sums = thread_scratch(tiling.rows * (kBlock + kStrip) + 2 * tiles.scratch_floats);
    work.for_each([&](int64_t item) {
      const Range batch = tiling.row_batch(item / blocks);
      const int64_t block = item % blocks, first = block * kBlock;
      std::fill_n(sums, batch.size() * kBlock, 0.0f);
      for (const Destination& source : sources) {
        isa.linear_float.add_transposed(source.out.from(batch.begin), batch.size(),
                                        source.layer->outputs, source.layer->weights, block, sums,
                                        sums + tiling.rows * kBlock);
      }
      isa.tile.store(sums, kBlock, batch.size(), std::min(kBlock, features - first),
                     target.from(batch.begin, first));
    });
  });
  if (!rotation) return;

  parallel(rows, features, [&](Work& work) {
    work.for_each([&](int64_t r) {
      float* const row = unrotated.data() + r * features;
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, features, grad_x.from(r));
    });
  });
}

void look_up_rows(const Isa& isa, const Layer& table, std::span<const int64_t> indices,
                  Rotation rotation, Matrix out) {
  parallel(indices.size(), table.inputs(), [&](Work& work) {
    float* const row = thread_scratch(table.inputs());
    work.for_each([&](int64_t i) {
      isa.linear_float.dequantize_row(table.weights, indices[i], row);
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, table.inputs(), out.from(i));
    });
  });
}

}  // namespace cpuops::linear

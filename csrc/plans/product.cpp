#include "plans/product.h"

#include "plans/scheduler.h"

namespace cpuops::linear {

Product::Product(const Isa& isa, Precision precision, std::span<const Destination> destinations)
    : isa_(isa) {
  int64_t all_outputs = 0;
  for (const Destination& to : destinations) all_outputs += to.layer->outputs;
  parts_.reserve(destinations.size());
  for (const Destination& to : destinations) {
    if (to.rows.size() == 0) continue;
    const Tiling tiling = tiling_for(isa, precision, *to.layer, to.rows.size(), all_outputs);
    const int64_t columns = ceil_div(to.layer->outputs, tiling.outputs);
    const int64_t items = tiling.row_batches() * columns;
    parts_.push_back({to, tiling, columns, {items_, items_ + items}});
    items_ += items;
    time_ += items * tiling.item_time(to.layer->inputs());
    room_.fit(isa, tiling);
  }
}

void Product::run(const Operand& x) const {
  if (items_ == 0) return;
  parallel(items_, time_ / items_, [&](Work& work) {
    const Multiplier multiplier(x, room_, 1);
    for (Range items; work.next(items);) {
      while (items.size() > 0) items.begin += run_some(multiplier, items);
    }
  });
}

int64_t Product::run_some(const Multiplier& multiplier, Range items) const {
  const Part& part = *std::partition_point(
      parts_.begin(), parts_.end(), [&](const Part& p) { return p.items.end <= items.begin; });
  // Outputs vary fastest, so that a batch of rows stays in the cache while the weights pass it.
  const int64_t item = items.begin - part.items.begin, width = part.tiling.outputs;
  const Range batch = part.tiling.row_batch(item / part.columns);
  const int64_t first = item % part.columns * width;
  const int64_t last = std::min(
      {first + items.size() * width, round_up(first + width, kStrip), part.layer->outputs});
  const Range rows = {part.rows.begin + batch.begin, part.rows.begin + batch.end};
  const float* const sums = multiplier.multiply(*part.layer, part.tiling, rows, {first, last});
  for (int64_t n = first; n < last; n += kStrip) {
    isa_.tile.store(sums + (n - first) * rows.size(), kStrip, rows.size(),
                    std::min(kStrip, last - n), part.out.from(batch.begin, n));
  }
  return ceil_div(last - first, width);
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
  const Tiling tiling = Tiling::of(tiles, rows, features, host::threads());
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

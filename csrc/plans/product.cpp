#include "plans/product.h"

#include "plans/scheduler.h"

namespace cpuops::linear {

Product::Product(const Isa& isa, Precision precision, std::span<const Destination> destinations,
                 std::vector<DenseProduct> dense)
    : destinations_(destinations.begin(), destinations.end()), dense_(std::move(dense)) {
  int64_t all_outputs = 0;
  for (const Destination& to : destinations) all_outputs += to.layer->outputs;
  for (const Destination& to : destinations)
    items_.add(isa, tiling_for(isa, precision, *to.layer, to.rows.size(), all_outputs), *to.layer);
  for (const DenseProduct& product : dense_) product.add_to(items_, isa, all_outputs);
}

void Product::run(const Operand& x) const {
  parallel(items_.weighing, [&](Work& work) {
    Multiplier multiplier(x, items_.room, 1);
    items_.for_each(work, [&](const Items::Item& item) {
      if (const int64_t index = item.part - std::ssize(destinations_); index >= 0)
        return dense_[index].run(item, multiplier.scratch());
      const Destination& to = destinations_[item.part];
      multiplier.multiply_into(to.out.from(item.rows.begin, item.outputs.begin), *to.layer,
                               item.tiling, item.rows.after(to.rows.begin), item.outputs);
    });
  });
}

namespace {

// target = Σ grad·weight, with the weights as they are stored.
void sum_transposed(const Isa& isa, std::span<const Destination> sources, Matrix target) {
  const Layer& first_layer = *sources[0].layer;
  const int64_t rows = sources[0].rows.size(), features = first_layer.inputs(),
                blocks = first_layer.weights.blocks();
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
}

}  // namespace

void multiply_transposed(const Isa& isa, std::span<const Destination> sources, Rotation rotation,
                         Matrix grad_x) {
  const auto is_r8 = [](const Destination& source) { return source.layer->weights.format == kR8; };
  if (!rotation && std::none_of(sources.begin(), sources.end(), is_r8))
    return sum_transposed(isa, sources, grad_x);

  // A transform needs whole rows, so each source's wait for it in float.
  const int64_t rows = sources[0].rows.size(), features = sources[0].layer->inputs();
  const int64_t width = round_up(features, kLineFloats), stride = sources.size() * width;
  const Buffer rotated(rows * stride);
  for (size_t i = 0; i < sources.size(); ++i)
    sum_transposed(isa, sources.subspan(i, 1), float_matrix(rotated.data() + i * width, stride));

  parallel(rows, stride, [&](Work& work) {
    work.for_each([&](int64_t r) {
      float* const row = rotated.data() + r * stride;
      for (size_t i = 0; i < sources.size(); ++i) {
        sources[i].layer->rotate_transposed(isa, row + i * width);
        for (int64_t k = 0; i > 0 && k < features; ++k) row[k] += row[i * width + k];
      }
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, features, grad_x.from(r));
    });
  });
}

void look_up_rows(const Isa& isa, const Layer& table, std::span<const int64_t> indices,
                  Rotation rotation, Matrix out) {
  parallel(indices.size(), table.inputs(), [&](Work& work) {
    float* const row = thread_scratch(round_up(table.inputs(), kGroup));
    work.for_each([&](int64_t i) {
      const int64_t upcoming = indices[std::min(i + kRowsAhead, std::ssize(indices) - 1)];
      isa.linear_float.dequantize_row(table.weights, indices[i], upcoming, row);
      table.rotate_transposed(isa, row);
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, table.inputs(), out.from(i));
    });
  });
}

}  // namespace cpuops::linear

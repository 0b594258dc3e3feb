#include "ops/pq2_product.h"

#include <cstring>

#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

// Up to this many rows, each thread prepares its own copy of the activations.
constexpr int64_t kUnsharedRows = 4;

// Whether lookup beats the dot products on so many rows and outputs.
bool repays_tables(const Isa& isa, int64_t rows, int64_t outputs) {
  return isa.pq2_lookup->tiles.time(rows, round_up(outputs, kStrip)) <
         isa.pq2_int8.product.tiles.time(rows, outputs);
}

template <class Block>
Inputs<Block> inputs_of(const void* blocks, Range rows, int64_t all_rows) {
  return {static_cast<const Block*>(blocks) + rows.begin, rows.end - rows.begin, all_rows};
}

}  // namespace

Precision checked_precision(std::string_view activations) {
  return Precision(check_choice("activations", activations, {"int8", "float"}));
}

Operand::Operand(const Isa& isa, Matrix x, int64_t rows, int64_t features, Precision precision,
                 const Rotation& rotation)
    : isa(isa), rows(rows), features(features), precision(precision), x_(x), rotation_(&rotation) {
  if (rows <= kUnsharedRows) return;
  shared_ = new_tensor({prepared_floats()}, at::kFloat);
  float* const blocks = shared_.mutable_data_ptr<float>();
  parallel(rows, features * (rotation ? 1.0 : 0.5), [&](Work& work) {
    float* const widened = thread_scratch(features);
    work.for_each([&](int64_t row) { prepare_row(row, blocks, widened); });
  });
}

Operand::Operand(const Isa& isa, int64_t rows, int64_t features)
    : isa(isa),
      rows(rows),
      features(features),
      precision(Precision::kInt8),
      shared_(new_tensor({prepared_floats()}, at::kFloat)) {}

int64_t Operand::prepared_floats() const {
  const int64_t block_bytes =
      precision == Precision::kInt8 ? sizeof(QuantizedBlock) : sizeof(FloatBlock);
  return round_up(rows * (features / kBlock) * block_bytes / sizeof(float), kLineFloats);
}

void Operand::prepare_row(int64_t row, float* blocks, float* widened) const {
  isa.tile.load(x_.from(row), 1, features, widened, 0);
  rotation_->apply(isa, widened);
  for (int64_t block = 0; block < features / kBlock; ++block, widened += kBlock) {
    const int64_t index = block * rows + row;
    if (precision == Precision::kInt8) {
      isa.pq2_int8.quantize(widened, 0, kGroups, reinterpret_cast<QuantizedBlock*>(blocks) + index);
    } else {
      std::memcpy(blocks + index * kBlock, widened, sizeof(FloatBlock));
    }
  }
}

void Operand::quantize(int64_t row, int64_t first_feature, const float* strip) const {
  auto* const blocks = static_cast<QuantizedBlock*>(shared_.mutable_data_ptr());
  isa.pq2_int8.quantize(strip, first_feature % kBlock / kGroup, kStrip / kGroup,
                        blocks + first_feature / kBlock * rows + row);
}

Tiling Operand::tiling(int64_t outputs) const {
  const int64_t threads = available_threads();
  const auto cut_for = [&](const Tiles& tiles) {
    return Tiling::of(tiles, rows, outputs, threads);
  };
  if (precision == Precision::kFloat) return cut_for(isa.pq2_float.product.tiles);
  if (isa.pq2_lookup) {
    const Tiling spans = cut_for(isa.pq2_lookup->tiles);
    if (spans.keeps_busy(threads, outputs) && repays_tables(isa, spans.rows, spans.outputs))
      return spans;
  }
  return cut_for(isa.pq2_int8.product.tiles);
}

Operand::Multiplier::Multiplier(const Operand& operand, const Tiling& tiling, int results)
    : operand_(operand),
      may_look_up_(operand.isa.pq2_lookup && tiling.tiles == &operand.isa.pq2_lookup->tiles),
      result_floats_(tiling.rows * round_up(tiling.outputs, kStrip)) {
  const bool is_shared = operand.shared_.defined();
  const int64_t own_floats = is_shared ? 0 : operand.prepared_floats() + operand.features;
  const int64_t scratch_floats =
      std::max(tiling.tiles->scratch_floats, operand.isa.pq2_int8.product.tiles.scratch_floats);
  float* const own = thread_scratch(own_floats + results * result_floats_ + scratch_floats);
  results_ = own + own_floats;
  scratch_ = results_ + results * result_floats_;
  blocks_ = is_shared ? operand.shared_.const_data_ptr() : own;
  if (is_shared) return;
  for (int64_t row = 0; row < operand.rows; ++row)
    operand.prepare_row(row, own, own + operand.prepared_floats());
}

float* Operand::Multiplier::multiply(const Layer& layer, Range rows, Range outputs,
                                     int result) const {
  const Isa& isa = operand_.isa;
  float* const sums = results_ + result * result_floats_;
  const int64_t height = rows.end - rows.begin, width = outputs.end - outputs.begin;
  const auto run = [&]<class Block>(const PackedProduct<Block>& product) {
    const int64_t step = product.tiles.most_outputs;
    for (int64_t n = 0; n < width; n += step) {
      product.multiply(inputs_of<Block>(blocks_, rows, operand_.rows), layer.weights,
                       outputs.begin + n, std::min(step, width - n), sums + n * height, scratch_);
    }
  };
  if (operand_.precision == Precision::kFloat) {
    run(isa.pq2_float.product);
  } else {
    const bool by_lookup = may_look_up_ && layer.is_ternary && repays_tables(isa, height, width);
    run(by_lookup ? *isa.pq2_lookup : isa.pq2_int8.product);
  }
  for (int64_t n = 0; layer.bias.data && n < width; n += kStrip) {
    isa.pq2_float.add_bias(layer.bias.from(0, outputs.begin + n), height,
                           std::min(kStrip, width - n), sums + n * height);
  }
  return sums;
}

void multiply(const Operand& x, std::span<const Destination> destinations) {
  int64_t outputs = 0;
  for (const Destination& to : destinations) outputs += to.layer->outputs;
  const Tiling tiling = x.tiling(outputs);
  const int64_t width = tiling.outputs;
  const auto columns_of = [&](const Destination& to) { return ceil_div(to.layer->outputs, width); };
  int64_t columns = 0;
  for (const Destination& to : destinations) columns += columns_of(to);

  // Outputs vary fastest, so that a batch of rows stays in the cache while the weights pass it.
  parallel(tiling.row_batches() * columns, tiling.item_time(x.features), [&](Work& work) {
    const Operand::Multiplier multiplier(x, tiling, 1);
    for (Range range; work.next(range);) {
      for (int64_t item = range.begin; item < range.end;) {
        const Range rows = tiling.row_batch(item / columns);
        const Destination* to = destinations.data();
        int64_t column = item % columns;
        for (; column >= columns_of(*to); ++to) column -= columns_of(*to);
        // Neighbouring items of one strip go together.
        const int64_t first = column * width;
        const int64_t last = std::min({first + (range.end - item) * width,
                                       round_up(first + width, kStrip), to->layer->outputs});
        const float* const sums = multiplier.multiply(*to->layer, rows, {first, last});
        const int64_t height = rows.end - rows.begin;
        for (int64_t n = first; n < last; n += kStrip) {
          x.isa.tile.store(sums + (n - first) * height, kStrip, height, std::min(kStrip, last - n),
                           to->out.from(rows.begin, n));
        }
        item += ceil_div(last - first, width);
      }
    }
  });
}

void multiply_transposed(const Isa& isa, int64_t rows, std::span<const Destination> sources,
                         const Rotation& rotation, Matrix grad_x) {
  const int64_t features = sources[0].layer->inputs, blocks = features / kBlock;
  // The transform needs whole rows, so they wait for it in float.
  const Tensor unrotated = rotation ? new_tensor({rows, features}, at::kFloat) : Tensor();
  const Matrix target = rotation ? RowMajor(unrotated).matrix : grad_x;

  const Tiles& tiles = isa.pq2_float.product.tiles;
  const Tiling tiling = Tiling::of(tiles, rows, features, available_threads());
  const double item_time =
      sources.size() * (1 + sources[0].layer->outputs) * tiles.time(tiling.rows, kBlock);
  parallel(tiling.row_batches() * blocks, item_time, [&](Work& work) {
    float* const sums = thread_scratch(tiling.rows * (kBlock + kStrip) + tiles.scratch_floats);
    work.for_each([&](int64_t item) {
      const Range batch = tiling.row_batch(item / blocks);
      const int64_t block = item % blocks, count = batch.end - batch.begin;
      std::fill_n(sums, count * kBlock, 0.0f);
      for (const auto& [layer, grad] : sources) {
        isa.pq2_float.add_transposed(grad.from(batch.begin), count, layer->outputs, layer->weights,
                                     block, sums, sums + tiling.rows * kBlock);
      }
      isa.tile.store(sums, kBlock, count, kBlock, target.from(batch.begin, block * kBlock));
    });
  });
  if (!rotation) return;

  parallel(rows, features, [&](Work& work) {
    work.for_each([&](int64_t r) {
      float* const row = static_cast<float*>(target.from(r).data);
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, features, grad_x.from(r));
    });
  });
}

}  // namespace cpuops::pq2

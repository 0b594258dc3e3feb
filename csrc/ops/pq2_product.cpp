#include "ops/pq2_product.h"

#include <cstring>

#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

// Up to this many rows, each thread prepares its own copy of the activations.
constexpr int64_t kUnsharedRows = 4;

// For matrices with too few outputs to give each thread several spans.
constexpr int64_t kNarrowSpan = kSpan / 2;

// An item's sums and an unpacked panel share L1. Six rows are a whole number of every register
// tile.
Tiling panel_tiling(int64_t rows, int64_t outputs) {
  return {rows, even_share(rows, 96, 6), outputs};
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
  if (precision == Precision::kFloat) return panel_tiling(rows, kStrip);
  if (rows <= kStreamedRows) return {rows, rows, kTile};
  // Lookup is faster unless it pads too many rows, or its large items leave threads idle.
  constexpr int64_t kLookupRows = 16;
  const bool fills_rows = rows > kLookupRows && round_up(rows, kLookupRows) <= rows + rows / 8;
  if (isa.pq2_lookup && fills_rows) {
    for (const int64_t span : {kSpan, kNarrowSpan}) {
      const Tiling spans = {rows, even_share(rows, kSpanRows, kLookupRows), span,
                            /*by_lookup=*/true};
      if (spans.row_batches() * (outputs / span) >= 4 * available_threads()) return spans;
    }
  }
  return panel_tiling(rows, kStrip);
}

double Operand::item_time(const Tiling& tiling) const {
  const double product_time = precision == Precision::kInt8 ? 0.005 : 0.02;
  return tiling.outputs * (1 + features * product_time * (2 + std::min(rows, tiling.rows)));
}

Operand::Multiplier::Multiplier(const Operand& operand, const Tiling& tiling, int results)
    : operand_(operand),
      by_lookup_(tiling.by_lookup),
      result_floats_(tiling.rows * round_up(tiling.outputs, kStrip)) {
  const bool is_shared = operand.shared_.defined();
  const int64_t own_floats = is_shared ? 0 : operand.prepared_floats() + operand.features;
  const int64_t scratch_floats =
      tiling.by_lookup ? operand.isa.pq2_lookup->scratch_floats : kPanelFloats;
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
  const auto quantized = [&] { return inputs_of<QuantizedBlock>(blocks_, rows, operand_.rows); };
  // A matrix's last few outputs do not repay the tables.
  const bool by_lookup = by_lookup_ && layer.is_ternary && width > kNarrowSpan / 2;
  if (by_lookup)
    isa.pq2_lookup->multiply(quantized(), layer.weights, outputs.begin, width, sums, scratch_);

  for (int64_t n = 0; n < width; n += kStrip) {
    const int64_t first = outputs.begin + n, count = std::min(kStrip, width - n);
    float* const strip = sums + n * height;
    if (operand_.precision == Precision::kFloat) {
      isa.pq2_float.multiply(inputs_of<FloatBlock>(blocks_, rows, operand_.rows), layer.weights,
                             first, count, strip, scratch_);
    } else if (!by_lookup) {
      isa.pq2_int8.multiply(quantized(), layer.weights, first, count, strip, scratch_);
    }
    if (layer.bias.data) isa.pq2_float.add_bias(layer.bias.from(0, first), height, count, strip);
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
  parallel(tiling.row_batches() * columns, x.item_time(tiling), [&](Work& work) {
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

  const Tiling tiling = panel_tiling(rows, kBlock);
  const double item_time =
      0.02 * kBlock * sources.size() * (1 + sources[0].layer->outputs) * (2 + tiling.rows);
  parallel(tiling.row_batches() * blocks, item_time, [&](Work& work) {
    float* const sums = thread_scratch(tiling.rows * (kBlock + kStrip) + kPanelFloats);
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

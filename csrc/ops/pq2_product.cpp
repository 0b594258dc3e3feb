#include "ops/pq2_product.h"

#include <cstring>

#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

// Up to this many rows, each thread prepares its own copy of the activations.
constexpr int64_t kUnsharedRows = 2;

// Splits rows into batches of nearly equal size. Six is a whole number of every register tile.
Range batch_of(int64_t rows, int64_t index) {
  const int64_t size = round_up(ceil_div(rows, ceil_div(rows, kItemRows)), 6);
  return {std::min(index * size, rows), std::min((index + 1) * size, rows)};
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

Range Operand::row_batch(int64_t index) const { return batch_of(rows, index); }

double Operand::output_time() const {
  const double row_time = precision == Precision::kInt8 ? 0.005 : 0.02;
  return 1 + features * row_time * (2 + std::min(rows, kItemRows));
}

Operand::Multiplier::Multiplier(const Operand& operand, int strips) : operand_(operand) {
  const int64_t sum_floats = strips * kItemRows * kStrip;
  const int64_t own_floats =
      operand.shared_.defined() ? 0 : operand.prepared_floats() + operand.features;
  sums_ = thread_scratch(sum_floats + kPanelFloats + own_floats);
  panel_ = sums_ + sum_floats;
  if (operand.shared_.defined()) {
    blocks_ = operand.shared_.const_data_ptr();
    return;
  }
  float* const own = panel_ + kPanelFloats;
  for (int64_t row = 0; row < operand.rows; ++row)
    operand.prepare_row(row, own, own + operand.prepared_floats());
  blocks_ = own;
}

float* Operand::Multiplier::multiply(const Layer& layer, Range rows, Range outputs,
                                     int strip) const {
  const Isa& isa = operand_.isa;
  float* const sums = sums_ + strip * kItemRows * kStrip;
  const int64_t count = outputs.end - outputs.begin;
  if (operand_.precision == Precision::kInt8) {
    isa.pq2_int8.multiply(inputs_of<QuantizedBlock>(blocks_, rows, operand_.rows), layer.weights,
                          outputs.begin, count, sums, panel_);
  } else {
    isa.pq2_float.multiply(inputs_of<FloatBlock>(blocks_, rows, operand_.rows), layer.weights,
                           outputs.begin, count, sums, panel_);
  }
  if (layer.bias.data)
    isa.pq2_float.add_bias(layer.bias.from(0, outputs.begin), rows.end - rows.begin, count, sums);
  return sums;
}

void multiply(const Operand& x, std::span<const Destination> destinations) {
  const int64_t width = x.least_outputs();
  const auto columns_of = [&](const Destination& to) { return ceil_div(to.layer->outputs, width); };
  int64_t columns = 0;
  for (const Destination& to : destinations) columns += columns_of(to);

  // Outputs vary fastest, so that a batch of rows stays in the cache while the weights pass it.
  parallel(x.row_batches() * columns, width * x.output_time(), [&](Work& work) {
    const Operand::Multiplier multiplier(x, 1);
    for (Range range; work.next(range);) {
      for (int64_t item = range.begin; item < range.end;) {
        const Range rows = x.row_batch(item / columns);
        const Destination* to = destinations.data();
        int64_t column = item % columns;
        for (; column >= columns_of(*to); ++to) column -= columns_of(*to);
        // Neighbouring items of one strip go together.
        const int64_t first = column * width;
        const int64_t last = std::min(
            {first + (range.end - item) * width, round_up(first + 1, kStrip), to->layer->outputs});
        const float* const sums = multiplier.multiply(*to->layer, rows, {first, last});
        x.isa.tile.store(sums, kStrip, rows.end - rows.begin, last - first,
                         to->out.from(rows.begin, first));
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

  const double item_time = 0.02 * kBlock * sources.size() * (1 + sources[0].layer->outputs) *
                           (2 + std::min(rows, kItemRows));
  parallel(ceil_div(rows, kItemRows) * blocks, item_time, [&](Work& work) {
    float* const sums = thread_scratch(kItemRows * (kBlock + kStrip) + kPanelFloats);
    work.for_each([&](int64_t item) {
      const Range batch = batch_of(rows, item / blocks);
      const int64_t block = item % blocks, count = batch.end - batch.begin;
      std::fill_n(sums, count * kBlock, 0.0f);
      for (const auto& [layer, grad] : sources) {
        isa.pq2_float.add_transposed(grad.from(batch.begin), count, layer->outputs, layer->weights,
                                     block, sums, sums + kItemRows * kBlock);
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

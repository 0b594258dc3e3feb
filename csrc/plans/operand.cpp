#include "plans/operand.h"

#include <cstring>

#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

// Up to this many rows, each thread prepares its own copy of the activations.
constexpr int64_t kUnsharedRows = 4;

// Whether lookup beats the dot products on so many rows and outputs.
bool repays_tables(const Isa& isa, int64_t rows, int64_t outputs) {
  return isa.lookup->tiles.time(rows, round_up(outputs, kStrip)) <
         isa.linear_int8.products[kTernary].tiles.time(rows, outputs);
}

}  // namespace

Operand::Operand(const Isa& isa, Matrix x, int64_t rows, const Layer& layer, Precision precision,
                 Rotation rotation)
    : isa(isa),
      rows(rows),
      features(layer.inputs()),
      precision(precision),
      x_(x),
      rotation_(rotation),
      factors_(layer.weights.factors) {
  if (rows <= kUnsharedRows) return;
  shared_ = Buffer(prepared_floats(rows));
  parallel(rows, features * (rotation ? 1.0 : 0.5), [&](Work& work) {
    float* const widened = thread_scratch(padded_features());
    work.for_each([&](int64_t row) { prepare_row(row, shared_.data(), widened); });
  });
}

Operand::Operand(const Isa& isa, int64_t rows, int64_t features)
    : isa(isa),
      rows(rows),
      features(features),
      precision(Precision::kInt8),
      shared_(prepared_floats(rows)) {}

int64_t Operand::prepared_floats(int64_t count) const {
  if (is_r8()) return count * R8Rows::stride_for(features) / sizeof(float);
  const int64_t block_bytes =
      precision == Precision::kInt8 ? sizeof(QuantizedBlock) : sizeof(FloatBlock);
  return round_up(count * ceil_div(features, kBlock) * block_bytes / sizeof(float), kLineFloats);
}

void Operand::prepare_row(int64_t row, float* blocks, float* widened) const {
  const Matrix x = x_.from(row);
  const bool is_read_in_place =
      factors_ && !rotation_ && x.dtype == DType::kFloat32 && x.column_stride == 1;
  if (!is_read_in_place) isa.tile.load(x, 1, features, widened, 0);
  rotation_.apply(isa, widened);
  const int64_t padded = padded_features();
  if (factors_) {
    isa.rotation.rotate(is_read_in_place ? static_cast<float*>(x.data) : widened, widened, features,
                        factors_);
    std::fill(widened + features, widened + padded, 0.0f);
    if (is_r8())
      return isa.linear_r8.quantize(widened, padded, R8Rows::at(blocks, features).from(row));
  }
  for (int64_t first = 0; first < padded; first += kBlock) {
    const int64_t index = first / kBlock * rows + row, count = std::min(kBlock, padded - first);
    if (precision == Precision::kInt8) {
      isa.linear_int8.quantize(widened + first, 0, count / kGroup,
                               reinterpret_cast<QuantizedBlock*>(blocks) + index);
    } else {
      std::memcpy(blocks + index * kBlock, widened + first, count * sizeof(float));
    }
  }
}

void Operand::quantize(int64_t row, Range strip, const float* values) const {
  auto* const blocks = reinterpret_cast<QuantizedBlock*>(shared_.data());
  isa.linear_int8.quantize(values, strip.begin % kBlock / kGroup, strip.size() / kGroup,
                           blocks + strip.begin / kBlock * rows + row);
}

Tiling tiling_for(const Isa& isa, Precision precision, const Layer& layer, int64_t rows,
                  int64_t all_outputs) {
  const int64_t threads = available_threads();
  const auto cut_for = [&](const Tiles& tiles) {
    return Tiling::of(tiles, rows, all_outputs, threads);
  };
  if (precision == Precision::kFloat) return cut_for(isa.linear_float.product.tiles);
  if (layer.weights.format == kR8) return cut_for(isa.linear_r8.tiles);
  if (isa.lookup && layer.is_ternary) {
    const Tiling spans = cut_for(isa.lookup->tiles);
    if (spans.keeps_busy(threads, all_outputs) && repays_tables(isa, spans.rows, spans.outputs))
      return spans;
  }
  return cut_for(isa.linear_int8.products[layer.weights.format].tiles);
}

void Room::fit(const Isa& isa, const Tiling& tiling) {
  rows = std::max(rows, tiling.rows);
  result = std::max(result, tiling.rows * round_up(tiling.outputs, kStrip));
  // The dot products take over the items that are too small for lookup.
  scratch = std::max({scratch, tiling.tiles->scratch_floats,
                      isa.linear_int8.products[kTernary].tiles.scratch_floats});
}

Multiplier::Multiplier(const Operand& operand, Room room, int results, const int64_t* sources)
    : operand_(operand), sources_(sources), result_floats_(room.result) {
  float* const shared = operand.shared_.data();
  const int64_t prepared = operand.prepared_floats(operand.rows);
  const int64_t own_floats = shared ? 0 : prepared + operand.padded_features();
  const int64_t gathered_floats = sources ? operand.prepared_floats(room.rows) : 0;
  float* const own =
      thread_scratch(own_floats + gathered_floats + results * room.result + room.scratch);
  blocks_ = shared ? shared : own;
  gathered_ = own + own_floats;
  results_ = gathered_ + gathered_floats;
  scratch_ = results_ + results * room.result;
  if (shared) return;
  for (int64_t row = 0; row < operand.rows; ++row) operand.prepare_row(row, own, own + prepared);
}

// Scattered rows are copied side by side, once for all the items in a row that use them.
template <class Block>
Inputs<Block> Multiplier::inputs_of(Range rows) {
  const Block* const all = reinterpret_cast<const Block*>(blocks_);
  if (!sources_) return {all + rows.begin, rows.size(), operand_.rows};
  Block* const gathered = reinterpret_cast<Block*>(gathered_);
  if (rows != gathered_rows_) {
    Block* to = gathered;
    for (int64_t block = 0; block < ceil_div(operand_.features, kBlock); ++block) {
      for (int64_t r = rows.begin; r < rows.end; ++r)
        *to++ = all[block * operand_.rows + sources_[r]];
    }
    gathered_rows_ = rows;
  }
  return {gathered, rows.size(), rows.size()};
}

void Multiplier::multiply_r8(const Layer& layer, Range rows, Range outputs, float* sums, float* to,
                             int64_t to_stride) const {
  const Isa& isa = operand_.isa;
  alignas(kLineBytes) float bias[kStrip] = {};
  if (layer.bias.data) isa.tile.load(layer.bias.from(0, outputs.begin), 1, outputs.size(), bias, 0);
  isa.linear_r8.multiply(R8Rows::at(blocks_, operand_.features).from(rows.begin), rows.size(),
                         layer.weights, outputs.begin, outputs.size(), sums, {bias, to, to_stride});
}

void Multiplier::multiply_into(Matrix out, const Layer& layer, const Tiling& tiling, Range rows,
                               Range outputs) {
  // R8's tiles can store their floats themselves, behind the next tile's arithmetic.
  if (operand_.is_r8() && out.dtype == DType::kFloat32 && out.column_stride == 1 &&
      outputs.size() % kTile == 0)
    return multiply_r8(layer, rows, outputs, results_, static_cast<float*>(out.data),
                       out.row_stride);
  const float* const sums = multiply(layer, tiling, rows, outputs);
  for (int64_t n = 0; n < outputs.size(); n += kStrip) {
    operand_.isa.tile.store(sums + n * rows.size(), kStrip, rows.size(),
                            std::min(kStrip, outputs.size() - n), out.from(0, n));
  }
}

float* Multiplier::multiply(const Layer& layer, const Tiling& tiling, Range rows, Range outputs,
                            int result) {
  const Isa& isa = operand_.isa;
  float* const sums = results_ + result * result_floats_;
  if (operand_.is_r8()) {
    multiply_r8(layer, rows, outputs, sums, sums, kStrip);
    return sums;
  }
  const int64_t height = rows.size(), width = outputs.size();
  const auto run = [&]<class Block>(const PackedProduct<Block>& product) {
    const Inputs<Block> inputs = inputs_of<Block>(rows);
    const int64_t step = product.tiles.most_outputs;
    for (int64_t n = 0; n < width; n += step) {
      product.multiply(inputs, layer.weights, outputs.begin + n, std::min(step, width - n),
                       sums + n * height, scratch_);
    }
  };
  if (operand_.precision == Precision::kFloat) {
    run(isa.linear_float.product);
  } else {
    const bool by_lookup = isa.lookup && tiling.tiles == &isa.lookup->tiles && layer.is_ternary &&
                           repays_tables(isa, height, width);
    run(by_lookup ? *isa.lookup : isa.linear_int8.products[layer.weights.format]);
  }
  for (int64_t n = 0; layer.bias.data && n < width; n += kStrip) {
    isa.linear_float.add_bias(layer.bias.from(0, outputs.begin + n), height,
                              std::min(kStrip, width - n), sums + n * height);
  }
  return sums;
}

}  // namespace cpuops::linear

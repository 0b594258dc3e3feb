#include "plans/recurrence.h"

#include <functional>

#include "plans/product.h"
#include "plans/rows.h"
#include "plans/team.h"

namespace cpuops {
namespace {

// A thread takes whole sequences if it gets enough of them to repay reading all the weights.
constexpr int64_t kLeastGroup = 4, kMostGroup = 48;
constexpr double kWeightTime = 0.02;  // rough nanoseconds, for one row

// Zeroed floats, with the room after each row that the cells' kernels ask for.
class PaddedRows {
 public:
  PaddedRows(const Isa& isa, int64_t rows, int64_t width)
      : isa_(isa), width_(width), stride_(padded(width)), data_(rows * stride_) {
    std::fill_n(data_.data(), rows * stride_, 0.0f);
  }

  static int64_t padded(int64_t width) { return round_up(width, kLineFloats) + kLineFloats; }

  float* operator[](int64_t row) const { return data_.data() + row * stride_; }
  Matrix matrix() const { return float_matrix(data_.data(), stride_); }

  // Neither does anything with an absent matrix.
  void load(Matrix from, int64_t rows) const {
    if (from.data) isa_.tile.load(from, rows, width_, data_.data(), stride_);
  }
  void store(int64_t rows, Matrix to) const {
    if (to.data) isa_.tile.store(data_.data(), stride_, rows, width_, to);
  }

 private:
  const Isa& isa_;
  const int64_t width_, stride_;
  const Buffer data_;
};

// The states of some of the sequences in float32, or their gradients.
struct Group {
  Group(const Recurrence& layer, Range sequences, const RecurrentValues& first)
      : layer(layer),
        sequences(sequences),
        hidden(layer.isa, sequences.size(), layer.gates.inputs()),
        cell(layer.isa, sequences.size(), layer.cells()),
        wide(layer.isa, layer.narrowing ? sequences.size() : 0, layer.cells()) {
    hidden.load(first.hidden.from(sequences.begin), sequences.size());
    cell.load(first.cell.from(sequences.begin), sequences.size());
  }

  Range tokens_in(Range step) const {
    const int64_t rows = step.size();
    return Range{std::min(sequences.begin, rows), std::min(sequences.end, rows)}.after(step.begin);
  }
  const PaddedRows& state() const { return layer.is_lstm ? cell : hidden; }
  const PaddedRows& emitted() const { return layer.narrowing ? wide : hidden; }

  void store(const RecurrentValues& last) const {
    hidden.store(sequences.size(), last.hidden.from(sequences.begin));
    cell.store(sequences.size(), last.cell.from(sequences.begin));
  }

  const Recurrence& layer;
  const Range sequences;
  const PaddedRows hidden, cell, wide;  // `wide` is the hidden state before it is narrowed
};

// Calls body(row, its gates, scratch), with `spare` floats of scratch.
template <class Body>
void for_each_row(const Recurrence& layer, Matrix x, Matrix sums, int64_t rows, int64_t spare,
                  Body body) {
  const int64_t outputs = layer.gates.outputs();
  parallel(rows, outputs * kGateTime, [&](Work& work) {
    float* const inputs = thread_scratch(PaddedRows::padded(outputs) + spare);
    work.for_each([&](int64_t r) {
      layer.isa.tile.load(x.from(r), 1, outputs, inputs, 0);
      body(r, Gates{inputs, static_cast<const float*>(sums.from(r).data), layer.cells()},
           inputs + PaddedRows::padded(outputs));
    });
  });
}

// Leaves the products with the hidden states in `sums`.
void advance(const Group& group, Matrix x, int64_t rows, Matrix sums) {
  const Recurrence& layer = group.layer;
  project(layer.isa, group.hidden.matrix(), rows, {{Projected{layer.gates, sums}}});
  for_each_row(layer, x, sums, rows, 0, [&](int64_t r, Gates gates, float*) {
    layer.kernels().forward(gates, group.state()[r], group.emitted()[r]);
  });
  if (layer.narrowing)
    project(layer.isa, group.wide.matrix(), rows,
            {{Projected{*layer.narrowing, group.hidden.matrix()}}});
}

void multiply_back(const Isa& isa, const Projection& by, Matrix grad, int64_t rows, Matrix to) {
  const linear::Destination source = {&by.layer, {0, rows}, grad};
  linear::multiply_transposed(isa, {&source, 1}, {}, to);
}

// Takes `grads` back through a step, and replaces `sums` with their gradients.
void retreat(const Group& grads, Matrix x, int64_t rows, Matrix sums, Matrix states,
             Matrix grad_x) {
  const Recurrence& layer = grads.layer;
  const Isa& isa = layer.isa;
  if (layer.narrowing)
    multiply_back(isa, *layer.narrowing, grads.hidden.matrix(), rows, grads.wide.matrix());
  const int64_t count = layer.gate_count(), cells = layer.cells(),
                stride = PaddedRows::padded(cells);
  const auto store = [&](const float* each_gate, Matrix row) {
    isa.tile.store(each_gate, stride, count, cells, {row.data, row.dtype, cells, 1});
  };
  for_each_row(layer, x, sums, rows, 2 * count * stride, [&](int64_t r, Gates gates, float* room) {
    const GateGradients to = {grads.emitted()[r], grads.cell[r], room, room + count * stride,
                              stride};
    layer.kernels().backward(gates, static_cast<const float*>(states.from(r).data), to);
    store(to.of_input, grad_x.from(r));
    store(to.of_hidden, sums.from(r));
  });
  multiply_back(isa, layer.gates, sums, rows, grads.hidden.matrix());
}

void add_rows(const PaddedRows& from, int64_t rows, int64_t width, const PaddedRows& to) {
  for (int64_t r = 0; r < rows; ++r)
    std::transform(to[r], to[r] + width, from[r], to[r], std::plus());
}

void for_each_group(const Recurrence& layer, FunctionRef<void(Range)> run) {
  const int64_t batch = layer.batch, threads = available_threads();
  if (batch == 0) return;
  const double row_time = layer.gates.outputs() * (layer.gates.inputs() * kWeightTime + kGateTime);
  if (layer.steps.size() <= 1) {
    run({0, batch});
  } else if (batch >= kLeastGroup * threads) {  // No thread then waits for another between steps.
    const int64_t size = even_share(ceil_div(batch, threads), kMostGroup, 1);
    parallel(ceil_div(batch, size), layer.steps.size() * size * row_time, [&](Work& work) {
      work.for_each([&](int64_t i) { run({i * size, std::min((i + 1) * size, batch)}); });
    });
  } else if (batch * row_time > 2 * Partition::kWorthTeam) {
    Team::run([&] { run({0, batch}); });
  } else {
    run({0, batch});
  }
}

}  // namespace

void Recurrence::forward(const RecurrentValues& in, const RecurrentValues& out) const {
  for_each_group(*this, [&](Range sequences) {
    const Group group(*this, sequences, in);
    const PaddedRows sums(isa, sequences.size(), gates.outputs());
    for (const Range step : steps) {
      const Range own = group.tokens_in(step);
      if (own.size() == 0) continue;
      advance(group, in.tokens.from(own.begin), own.size(), sums.matrix());
      group.hidden.store(own.size(), out.tokens.from(own.begin));
    }
    group.store(out);
  });
}

void Recurrence::backward(const RecurrentValues& in, const RecurrentValues& grad_out,
                          const RecurrentValues& grad_in, Matrix grad_bias) const {
  int64_t tokens = 0;
  for (const Range step : steps) tokens += step.size();
  const PaddedRows sums(isa, tokens, gates.outputs()), states(isa, tokens, cells());

  for_each_group(*this, [&](Range sequences) {
    const Group group(*this, sequences, in), grads(*this, sequences, grad_out);
    for (const Range step : steps) {
      const Range own = group.tokens_in(step);
      if (own.size() == 0) continue;
      group.state().store(own.size(), states.matrix().from(own.begin));
      advance(group, in.tokens.from(own.begin), own.size(), sums.matrix().from(own.begin));
    }
    const PaddedRows given(isa, sequences.size(), gates.inputs());
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const auto [first, last] = group.tokens_in(*step);
      if (first == last) continue;
      given.load(grad_out.tokens.from(first), last - first);
      add_rows(given, last - first, gates.inputs(), grads.hidden);
      retreat(grads, in.tokens.from(first), last - first, sums.matrix().from(first),
              states.matrix().from(first), grad_in.tokens.from(first));
    }
    if (!is_lstm) add_rows(grads.cell, sequences.size(), cells(), grads.hidden);
    grads.store(grad_in);
  });
  if (grad_bias.data) sum_rows(isa, sums.matrix(), tokens, gates.outputs(), grad_bias);
}

}  // namespace cpuops

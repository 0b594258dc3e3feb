#include "plans/recurrence.h"

#include "plans/scheduler.h"
#include "plans/team.h"
#include "plans/tiling.h"

namespace cpuops {
namespace {

// A thread takes whole sequences if it gets enough of them to repay reading all the weights.
constexpr int64_t kLeastGroup = 4, kMostGroup = 48;
constexpr double kWeightTime = 0.02;  // rough nanoseconds, for one row

// Zeroed floats, with the room after each row that the cells' kernels ask for.
class Rows {
 public:
  Rows(int64_t rows, int64_t width)
      : width_(width), stride_(round_up(width, kLineFloats) + kLineFloats), data_(rows * stride_) {
    std::fill_n(data_.data(), rows * stride_, 0.0f);
  }

  float* operator[](int64_t row) const { return data_.data() + row * stride_; }
  Matrix matrix() const { return float_matrix(data_.data(), stride_); }

  void load(const Isa& isa, Matrix from, int64_t rows) const {
    isa.tile.load(from, rows, width_, data_.data(), stride_);
  }
  void store(const Isa& isa, int64_t rows, Matrix to) const {
    isa.tile.store(data_.data(), stride_, rows, width_, to);
  }

 private:
  const int64_t width_, stride_;
  const Buffer data_;
};

// Some of the sequences, with their states in float32.
class Group {
 public:
  Group(const Recurrence& layer, Range sequences, RecurrentStates initial)
      : layer_(layer),
        sequences_(sequences),
        hidden_(sequences.size(), layer.gates.inputs()),
        cell_(layer.is_lstm ? sequences.size() : 0, layer.cells()),
        wide_(layer.narrowing ? sequences.size() : 0, layer.cells()),
        sums_(sequences.size(), layer.gates.outputs()) {
    hidden_.load(layer.isa, initial.hidden.from(sequences.begin), sequences.size());
    if (layer.is_lstm) cell_.load(layer.isa, initial.cell.from(sequences.begin), sequences.size());
  }

  void advance(const RecurrentStep& step) const {
    const Isa& isa = layer_.isa;
    const int64_t rows = std::min(step.rows, sequences_.end) - sequences_.begin;
    if (rows <= 0) return;
    project(isa, hidden_.matrix(), rows, {{&layer_.gates, sums_.matrix()}});
    update_cells(step.x.from(sequences_.begin), rows);
    if (layer_.narrowing)
      project(isa, wide_.matrix(), rows, {{layer_.narrowing, hidden_.matrix()}});
    hidden_.store(isa, rows, step.out.from(sequences_.begin));
  }

  void store(RecurrentStates to) const {
    hidden_.store(layer_.isa, sequences_.size(), to.hidden.from(sequences_.begin));
    if (layer_.is_lstm) cell_.store(layer_.isa, sequences_.size(), to.cell.from(sequences_.begin));
  }

 private:
  void update_cells(Matrix x, int64_t rows) const {
    const Isa& isa = layer_.isa;
    const int64_t outputs = layer_.gates.outputs();
    parallel(rows, outputs * kGateTime, [&](Work& work) {
      float* const inputs = thread_scratch(outputs + kLineFloats);
      work.for_each([&](int64_t r) {
        isa.tile.load(x.from(r), 1, outputs, inputs, 0);
        const Gates gates = {inputs, sums_[r], layer_.cells()};
        if (layer_.is_lstm) {
          isa.recurrent.lstm(gates, cell_[r], layer_.narrowing ? wide_[r] : hidden_[r]);
        } else {
          isa.recurrent.gru(gates, hidden_[r]);
        }
      });
    });
  }

  const Recurrence& layer_;
  const Range sequences_;
  const Rows hidden_, cell_, wide_, sums_;  // `wide_` is the hidden state before it is narrowed
};

}  // namespace

void Recurrence::run(std::span<const RecurrentStep> steps, int64_t batch, RecurrentStates initial,
                     RecurrentStates final) const {
  if (batch == 0) return;
  const auto run_group = [&](Range sequences) {
    const Group group(*this, sequences, initial);
    for (const RecurrentStep& step : steps) group.advance(step);
    group.store(final);
  };
  const int64_t threads = available_threads();
  const double row_time = gates.outputs() * (gates.inputs() * kWeightTime + kGateTime);

  if (batch >= kLeastGroup * threads) {  // No thread then waits for another between the steps.
    const int64_t size = even_share(ceil_div(batch, threads), kMostGroup, 1);
    parallel(ceil_div(batch, size), 1 + steps.size() * size * row_time, [&](Work& work) {
      work.for_each([&](int64_t i) { run_group({i * size, std::min((i + 1) * size, batch)}); });
    });
  } else if (steps.size() > 1 && batch * row_time > 2 * Partition::kWorthTeam) {
    Team::run([&] { run_group({0, batch}); });
  } else {
    run_group({0, batch});
  }
}

}  // namespace cpuops

#include "plans/decoder/decoder.h"

#include <cstring>

#include "plans/scheduler.h"
#include "plans/team.h"

namespace cpuops::decoder {
namespace {

// The residual stream. Each half of a layer reads `normed` and writes `update`.
class Stream {
 public:
  Stream(const Step& step, int64_t width, Matrix x)
      : rows(step.rows()),
        sums(rows, width),
        normed(rows, width),
        update(rows, width),
        step_(step),
        width_(width) {
    for_each_row([&](int64_t row) {
      step.isa.tile.load(x.from(row), 1, width, update[row], 0);
      std::fill_n(sums[row], sums.stride, 0.0f);
    });
  }

  void add_update(const Norm& next) const {
    for_each_row([&](int64_t row) {
      float* __restrict const sum = sums[row];
      const float* const added = update[row];
      for (int64_t i = 0; i < width_; ++i) sum[i] += added[i];
      next.apply(step_.isa, float_matrix(sum, 0), 1, float_matrix(normed[row], 0));
    });
  }

  void keep_last(int64_t tokens) {
    if (rows == step_.batch * tokens) return;
    rows = step_.batch * tokens;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t from = (row / tokens + 1) * step_.tokens - tokens + row % tokens;
      for (const Activations* all : {&sums, &update})
        std::memcpy((*all)[row], (*all)[from], width_ * sizeof(float));
    }
  }

  int64_t rows;
  const Activations sums, normed, update;

 private:
  template <class Body>
  void for_each_row(Body body) const {
    parallel(rows, 30 + 0.5 * width_, [&](Work& work) { work.for_each(body); });
  }

  const Step& step_;
  const int64_t width_;
};

}  // namespace

int64_t Decoder::run(const Step& step, std::span<const Cache> caches, Matrix x, int64_t kept,
                     Matrix out) const {
  return Team::run([&] {
    Stream stream(step, width, x);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Layer& layer = layers[i];
      stream.add_update(layer.mixer_norm);
      std::visit([&](const auto& half) { half.run(step, caches[i], stream.normed, stream.update); },
                 layer.mixer);
      // After the last mixer, no token needs another.
      if (i + 1 == layers.size()) stream.keep_last(kept);
      stream.add_update(layer.feed_forward_norm);
      std::visit(
          [&](const auto& half) { half.run(step, stream.normed, stream.rows, stream.update); },
          layer.feed_forward);
    }
    stream.keep_last(kept);
    stream.add_update(head ? head->norm : Norm{});
    head ? step.project(stream.normed, stream.rows, {{&head->logits, out}})
         : step.isa.tile.store(stream.sums[0], stream.sums.stride, stream.rows, width, out);
  });
}

}  // namespace cpuops::decoder

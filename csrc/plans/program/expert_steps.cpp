#include "plans/program/expert_steps.h"

#include <cmath>

#include "plans/experts.h"

namespace cpuops::program {
namespace {

// Keeps the places of the highest ranks that it is offered, best first.
class Best {
 public:
  Best(const float* ranks, std::span<int64_t> places) : ranks_(ranks), places_(places) {}

  void offer(Range candidates) {
    for (int64_t candidate = candidates.begin; candidate < candidates.end; ++candidate) {
      size_t at = count_;
      count_ = std::min(count_ + 1, places_.size());
      for (; at > 0 && ranks_[candidate] > ranks_[places_[at - 1]]; --at) {
        if (at < count_) places_[at] = places_[at - 1];
      }
      if (at < count_) places_[at] = candidate;
    }
  }

 private:
  const float* const ranks_;
  const std::span<int64_t> places_;
  size_t count_ = 0;
};

void apply_curve(Route::Curve curve, std::span<const float> scores, float* shares) {
  if (curve == Route::Curve::kSigmoid) {
    for (const float score : scores) *shares++ = 1 / (1 + std::exp(-score));
    return;
  }
  const float largest = std::ranges::max(scores);
  float total = 0;
  for (size_t i = 0; i < scores.size(); ++i) total += shares[i] = std::exp(scores[i] - largest);
  for (size_t i = 0; i < scores.size(); ++i) shares[i] /= total;
}

// The groups whose best two ranks have the highest sums, in their own order.
void choose_groups(const float* ranks, int64_t size, std::span<float> sums,
                   std::span<int64_t> kept) {
  for (int64_t group = 0; group < std::ssize(sums); ++group) {
    int64_t two[2];
    Best(ranks, two).offer({group * size, (group + 1) * size});
    sums[group] = ranks[two[0]] + (size > 1 ? ranks[two[1]] : 0);
  }
  Best(sums.data(), kept).offer({0, std::ssize(sums)});
  std::ranges::sort(kept);
}

}  // namespace

void Route::run(const Run& run, Range rows) const {
  const int64_t count = scores.width, top_k = out.width / 2, size = count / groups;
  Arena arena = {thread_scratch(5 * round_up(count, kLineFloats)), 0};
  float *const shares = arena.take(count), *const ranks = arena.take(count),
               *const biases = arena.take(count), *const scales = arena.take(count),
               *const group_sums = arena.take(count);
  if (bias.data) run.isa.tile.load(bias, 1, count, biases, 0);
  if (expert_scales.data) run.isa.tile.load(expert_scales, 1, count, scales, 0);
  std::vector<int64_t> chosen(top_k), kept(kept_groups);

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    apply_curve(curve, {run.at(scores, row), size_t(count)}, shares);
    bool has_nan = false;
    for (int64_t i = 0; i < count; ++i)
      has_nan |= std::isnan(ranks[i] = bias.data ? shares[i] + biases[i] : shares[i]);
    if (groups > 1) choose_groups(ranks, size, {group_sums, size_t(groups)}, kept);
    Best best(ranks, chosen);
    for (const int64_t group : kept) best.offer({group * size, (group + 1) * size});

    float total = 1e-20f;  // since every sigmoid may be 0
    for (const int64_t expert : chosen) total += shares[expert];
    const float factor = has_nan ? NAN : renormalizes ? scale / total : scale;
    float* const to = run.at(out, row);
    for (int64_t i = 0; i < top_k; ++i) {
      to[i] = chosen[i];
      to[top_k + i] = shares[chosen[i]] * factor * (expert_scales.data ? scales[chosen[i]] : 1);
    }
  }
}

void Experts::run(const Run& run) const {
  const Stopwatch watch(run.call.times.products);
  const int64_t rows = run.rows(), top_k = route.width / 2;
  std::vector<int64_t> chosen(rows * top_k);
  std::vector<float> weights(rows * top_k);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(run.at(route, row), top_k, &chosen[row * top_k]);
    std::copy_n(run.at(route, row) + top_k, top_k, &weights[row * top_k]);
  }
  std::vector<const linear::GatedLayers*> by_number(layers.size());
  for (const int64_t expert : chosen) by_number[expert] = &layers[expert];
  linear::Experts{run.isa, by_number, x.width, out.width, activation, precision}.forward(
      run[x], {rows, top_k, chosen.data(), weights.data()}, run[out]);
}

}  // namespace cpuops::program

#include "plans/decoder/feed_forward.h"

#include <cmath>

#include "plans/experts.h"
#include "plans/mlp.h"
#include "plans/rows.h"
#include "plans/scheduler.h"

namespace cpuops::decoder {
namespace {

// Chooses the highest scores, the first of equals. A NaN among them makes every weight NaN.
void route(std::span<const float> scores, bool renormalizes, std::span<int64_t> chosen,
           float* weights) {
  size_t count = 0;
  bool has_nan = false;
  for (size_t expert = 0; expert < scores.size(); ++expert) {
    has_nan |= std::isnan(scores[expert]);
    size_t place = count;
    count = std::min(count + 1, chosen.size());
    for (; place > 0 && scores[expert] > scores[chosen[place - 1]]; --place) {
      if (place < count) chosen[place] = chosen[place - 1];
    }
    if (place < count) chosen[place] = expert;
  }
  const float largest = has_nan ? NAN : scores[chosen[0]];
  float total = 0;
  for (size_t i = 0; i < count; ++i) total += weights[i] = std::exp(scores[chosen[i]] - largest);
  if (!renormalizes) {
    total = 0;
    for (const float score : scores) total += std::exp(score - largest);
  }
  for (size_t i = 0; i < count; ++i) weights[i] /= total;
}

}  // namespace

void GatedMlp::run(const Step& step, Matrix x, int64_t rows, Matrix out) const {
  if (!gate.dense.data && !up.dense.data && gate.takes_input_as(up) && !down.dense.data &&
      down.precision == gate.precision) {
    const Stopwatch watch(step.times.products);
    const linear::Mlp fused = {{gate.layer, up.layer, down.layer},
                               step.isa,
                               activation,
                               gate.precision,
                               gate.rotation,
                               down.rotation};
    return fused.forward(x, rows, out);
  }
  const Activations gates(rows, gate.outputs()), ups(rows, up.outputs());
  step.project(x, rows, {{&gate, gates}, {&up, ups}});
  activation_forward(step.isa, activation, rows, gate.outputs(), gates, ups, gates);
  step.project(gates, rows, {{&down, out}});
}

void Mixture::run(const Step& step, Matrix x, int64_t rows, const Activations& out) const {
  const int64_t width = router.inputs();
  const Activations scores(rows, experts.size()), shares(rows, 1);
  step.project(x, rows, {{&router, scores}, {shared ? &shared->gate : nullptr, shares}});
  std::vector<int64_t> chosen(rows * top_k);
  std::vector<float> weights(rows * top_k);
  parallel(rows, 4.0 * experts.size(), [&](Work& work) {
    work.for_each([&](int64_t row) {
      route({scores[row], experts.size()}, renormalizes, {&chosen[row * top_k], size_t(top_k)},
            &weights[row * top_k]);
    });
  });

  std::vector<const linear::GatedLayers*> by_number(experts.size());
  for (const int64_t expert : chosen) by_number[expert] = &experts[expert];
  {
    const Stopwatch watch(step.times.products);
    linear::Experts{step.isa, by_number, width, width, activation, precision}.forward(
        x, {rows, top_k, chosen.data(), weights.data()}, out);
  }
  if (!shared) return;

  const Activations common(rows, width);
  shared->mlp.run(step, x, rows, common);
  parallel(rows, 0.2 * width, [&](Work& work) {
    work.for_each([&](int64_t row) {
      const float share = 1 / (1 + std::exp(-*shares[row])), *const from = common[row];
      float* const to = out[row];
      for (int64_t i = 0; i < width; ++i) to[i] += share * from[i];
    });
  });
}

}  // namespace cpuops::decoder

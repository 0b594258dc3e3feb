// One token through all of Qwen3.5's delta-net layer that lies between its large projections.
//
// As separate ops, the gates, convolution, rule and norm spend longer in dispatch than in work.
// Here an item is a key head with its value heads, which takes no value from any other item.
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/flush_subnormals.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// The checked arguments of one call.
class DeltaNetStep {
 public:
  DeltaNetStep(const Tensor& x, const Tensor& qkv, const Tensor& z, const Tensor& conv_state,
               const Tensor& state, const Tensor& conv_weight, const Tensor& a_weight,
               const Tensor& b_weight, const Tensor& A_log, const Tensor& dt_bias,
               const Tensor& norm_weight, double eps) {
    const std::initializer_list<std::pair<const char*, const Tensor*>> read_only = {
        {"x", &x},
        {"qkv", &qkv},
        {"z", &z},
        {"conv_weight", &conv_weight},
        {"a_weight", &a_weight},
        {"b_weight", &b_weight},
        {"A_log", &A_log},
        {"dt_bias", &dt_bias},
        {"norm_weight", &norm_weight}};
    for (const auto& [name, tensor] : read_only) check_float(name, *tensor);
    check_float("conv_state", conv_state);
    check_dtype("state", state, at::kFloat);
    check_rank("x", x, 3, "[B, 1, D]");
    check_rank("state", state, 4, "[B, HV, K, V]");
    check_rank("conv_weight", conv_weight, 3, "[C, 1, W]");

    batch_ = x.size(0);
    features_ = x.size(2);
    const int64_t heads = state.size(1), keys = state.size(2), values = state.size(3);
    const int64_t channels = conv_weight.size(0), taps = std::max<int64_t>(conv_weight.size(2), 1);
    TORCH_CHECK_VALUE(heads > 0 && keys > 0 && values > 0,
                      "state must have HV, K and V of at least 1, got ", state.sizes());
    key_heads_ = (channels - heads * values) / 2 / keys;
    TORCH_CHECK_VALUE(key_heads_ > 0 && heads % key_heads_ == 0 &&
                          2 * key_heads_ * keys + heads * values == channels,
                      "conv_weight must have 2 * H * K + HV * V channels, where H divides HV, got ",
                      channels, " for a state of shape ", state.sizes());
    group_ = heads / key_heads_;
    check_shape("x", x, {batch_, 1, features_}, "[B, 1, D]");
    check_shape("qkv", qkv, {batch_, 1, channels}, "[B, 1, C]");
    check_shape("z", z, {batch_, 1, heads * values}, "[B, 1, HV * V]");
    check_shape("conv_weight", conv_weight, {channels, 1, taps}, "[C, 1, W]");
    check_shape("conv_state", conv_state, {batch_, channels, taps}, "[B, C, W]");
    check_shape("state", state, {batch_, heads, keys, values}, "[B, HV, K, V]");
    check_shape("a_weight", a_weight, {heads, features_}, "[HV, D]");
    check_shape("b_weight", b_weight, {heads, features_}, "[HV, D]");
    check_shape("A_log", A_log, {heads}, "[HV]");
    check_shape("dt_bias", dt_bias, {heads}, "[HV]");
    check_shape("norm_weight", norm_weight, {values}, "[V]");
    check_eps(eps);

    check_elements_distinct("conv_state", conv_state);
    check_elements_distinct("state", state);
    conv_state_ = View::writable(conv_state);
    state_ = View::writable(state);
    check_apart("conv_state", conv_state, read_only);
    check_apart("state", state, read_only);
    check_apart("state", state, {{"conv_state", &conv_state}});

    x_ = View(x).matrix(0, 2);
    qkv_ = View(qkv).matrix(0, 2);
    z_ = View(z).matrix(0, 2);
    a_weight_ = View(a_weight).matrix(0, 1);
    b_weight_ = View(b_weight).matrix(0, 1);
    A_log_ = row_of(A_log);
    dt_bias_ = row_of(dt_bias);
    conv_.tokens = rule_.tokens = rule_.head_count = norm_.rows = 1;
    conv_.channels = std::max(keys, values);
    conv_.taps = conv_.history = taps;
    conv_.silu = true;
    conv_.weight = View(conv_weight).matrix(2, 0);
    rule_.key_size = keys;
    rule_.value_size = norm_.width = values;
    rule_.scale = 1 / std::sqrt(double(keys));
    rule_.normalize = true;
    norm_.eps = eps;
    norm_.weight = row_of(norm_weight);
  }

  void run(Matrix out) const {
    const double item_time = group_ * (1000 + 0.2 * rule_.key_size * rule_.value_size + features_);
    parallel(batch_ * key_heads_, item_time, [&](Work& work) {
      Arena sizes{};
      take_scratch(sizes);
      Arena arena{thread_scratch(sizes.used), 0};
      const Scratch scratch = take_scratch(arena);
      work.for_each(
          [&](int64_t item) { step(item / key_heads_, item % key_heads_, out, scratch); });
    });
  }

 private:
  struct Scratch {
    float *x, *weights, *q, *k, *v, *recalled, *kernel;
  };

  Scratch take_scratch(Arena& arena) const {
    return {
        arena.take(features_),
        arena.take(features_),
        arena.take(rule_.key_size),
        arena.take(rule_.key_size),
        arena.take(rule_.value_size),
        arena.take(rule_.value_size),
        arena.take(std::max({isa_.conv.scratch_floats(conv_), isa_.delta_rule.scratch_floats(rule_),
                             norm_scratch_floats(norm_.width)}))};
  }

  void step(int64_t row, int64_t key_head, Matrix out, const Scratch& scratch) const {
    const int64_t keys = rule_.key_size, values = rule_.value_size;
    isa_.tile.load(x_.from(row), 1, features_, scratch.x, 0);
    DeltaGroup rule = rule_;
    rule.q = convolve(row, key_head * keys, keys, scratch.q, scratch);
    rule.k = convolve(row, (key_heads_ + key_head) * keys, keys, scratch.k, scratch);

    for (int64_t head = key_head * group_; head < (key_head + 1) * group_; ++head) {
      const float a = project(a_weight_.from(head), scratch) + element(dt_bias_, head);
      const float g = -std::exp(element(A_log_, head)) * softplus(a);
      const float beta = 1 / (1 + std::exp(-project(b_weight_.from(head), scratch)));
      const Matrix v =
          convolve(row, 2 * key_heads_ * keys + head * values, values, scratch.v, scratch);
      const Matrix recalled = float_matrix(scratch.recalled, 0),
                   state = state_.matrix(2, 3, {row, head});
      const DeltaHead member = {v,     recalled, float_matrix(&g, 0), float_matrix(&beta, 0),
                                state, state};
      rule.heads = &member;
      {
        const FlushSubnormals flush;
        isa_.delta_rule.forward(rule, scratch.kernel);
      }
      NormRows norm = norm_;
      norm.x = recalled;
      norm.gate = z_.from(row, head * values);
      isa_.norm.forward(norm, out.from(row, head * values), scratch.kernel);
    }
  }

  Matrix convolve(int64_t row, int64_t first, int64_t channels, float* to,
                  const Scratch& scratch) const {
    ConvStrip strip = conv_;
    strip.channels = channels;
    strip.x = qkv_.from(row, first);
    strip.weight = conv_.weight.from(0, first);
    strip.initial_state = conv_state_.matrix(2, 1, {row, first});
    isa_.conv.forward(strip, float_matrix(to, 0), strip.initial_state, scratch.kernel);
    return float_matrix(to, 0);
  }

  // Bound by the read of the weights, so the baseline's vectors will do.
  float project(Matrix weights, const Scratch& scratch) const {
    isa_.tile.load(weights, 1, features_, scratch.weights, 0);
    float sums[kLineFloats] = {}, total = 0;
    int64_t i = 0;
    for (; i + kLineFloats <= features_; i += kLineFloats) {
      for (int lane = 0; lane < kLineFloats; ++lane)
        sums[lane] += scratch.weights[i + lane] * scratch.x[i + lane];
    }
    for (; i < features_; ++i) total += scratch.weights[i] * scratch.x[i];
    return std::accumulate(sums, sums + kLineFloats, total);
  }

  float element(Matrix vector, int64_t index) const {
    float line[kLineFloats];
    isa_.tile.load(vector.from(0, index), 1, 1, line, 0);
    return line[0];
  }

  const Isa& isa_ = active_isa();
  int64_t batch_, features_, key_heads_, group_;
  Matrix x_, qkv_, z_, a_weight_, b_weight_, A_log_, dt_bias_;
  View conv_state_, state_;
  // The three kernels' arguments, apart from those that differ between heads.
  ConvStrip conv_ = {};
  DeltaGroup rule_ = {};
  NormRows norm_ = {};
};

Tensor delta_net_step(const Tensor& x, const Tensor& qkv, const Tensor& z, const Tensor& conv_state,
                      const Tensor& state, const Tensor& conv_weight, const Tensor& a_weight,
                      const Tensor& b_weight, const Tensor& A_log, const Tensor& dt_bias,
                      const Tensor& norm_weight, double eps) {
  const DeltaNetStep step(x, qkv, z, conv_state, state, conv_weight, a_weight, b_weight, A_log,
                          dt_bias, norm_weight, eps);
  Tensor out = new_like(z);
  step.run(View(out).matrix(0, 2));
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("delta_net_step", TORCH_FN(delta_net_step)); }

}  // namespace cpuops

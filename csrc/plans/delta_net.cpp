#include "plans/delta_net.h"

#include <cmath>

#include "plans/flush_subnormals.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// A head's state stays in the cache for this many tokens, beside their q, k and v.
constexpr int64_t kRunTokens = 32;

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

float& float_at(Matrix floats, int64_t row, int64_t column) {
  return *static_cast<float*>(floats.from(row, column).data);
}

// One thread's way through a sequence.
class Stepper {
 public:
  Stepper(const Isa& isa, const DeltaNet& net, const DeltaSequence& sequence)
      : isa_(isa), net_(net), sequence_(sequence), group_(net.heads / net.key_heads) {
    conv_.channels = std::max(net.key_size, net.value_size);
    conv_.taps = conv_.history = net.taps;
    conv_.silu = true;
    rule_.tokens = rule_.head_count = 1;
    rule_.key_size = net.key_size;
    rule_.value_size = norm_.width = net.value_size;
    rule_.scale = 1 / std::sqrt(double(net.key_size));
    rule_.normalize = true;
    norm_.eps = net.eps;
    norm_.weight = net.norm_weight;

    const int64_t stride = round_up(conv_.channels, kLineFloats),
                  run_floats = std::min(sequence.tokens, kRunTokens) * stride;
    scratch_ = thread_scratch(4 * run_floats + std::max({isa.conv.scratch_floats(conv_),
                                                         isa.delta_rule.scratch_floats(rule_),
                                                         norm_scratch_floats(norm_.width)}));
    for (Matrix* run : {&q_, &k_, &v_, &recalled_}) {
      *run = float_matrix(scratch_, stride);
      scratch_ += run_floats;
    }
  }

  void run(int64_t key_head) const {
    const int64_t keys = net_.key_size, values = net_.value_size;
    for (int64_t token = first_recorded(); token < 0; ++token) {
      for (int64_t member = 0; member < group_; ++member) record(key_head * group_ + member, token);
    }
    for (int64_t first = 0; first < sequence_.tokens; first += kRunTokens) {
      const Range tokens = {first, std::min(first + kRunTokens, sequence_.tokens)};
      convolve(tokens, key_head * keys, keys, q_);
      convolve(tokens, (net_.key_heads + key_head) * keys, keys, k_);
      for (int64_t member = 0; member < group_; ++member) {
        const int64_t head = key_head * group_ + member;
        convolve(tokens, 2 * net_.key_heads * keys + head * values, values, v_);
        recall(tokens, head);
        NormRows norm = norm_;
        norm.rows = tokens.size();
        norm.x = recalled_;
        norm.gate = sequence_.z.from(first, head * values);
        isa_.norm.forward(norm, sequence_.out.from(first, head * values), scratch_);
      }
    }
  }

 private:
  void convolve(Range tokens, int64_t first, int64_t channels, Matrix to) const {
    ConvStrip strip = conv_;
    strip.tokens = tokens.size();
    strip.channels = channels;
    strip.x = sequence_.qkv.from(tokens.begin, first);
    strip.weight = net_.conv_weight.from(0, first);
    strip.initial_state = sequence_.conv_state.from(0, first);
    isa_.conv.forward(strip, to, strip.initial_state, scratch_);
  }

  void recall(Range tokens, int64_t head) const {
    const float rate = -std::exp(element(net_.A_log, head)), shift = element(net_.dt_bias, head);
    const Matrix state = sequence_.state.matrix(1, 2, {head});
    const FlushSubnormals flush;
    for (int64_t i = 0; i < tokens.size(); ++i) {
      const int64_t token = tokens.begin + i;
      if (token >= first_recorded()) record(head, token);
      const float g = rate * softplus(float_at(sequence_.a, token, head) + shift);
      const float beta = 1 / (1 + std::exp(-float_at(sequence_.b, token, head)));
      const DeltaHead member = {
          v_.from(i), recalled_.from(i), float_matrix(&g, 0), float_matrix(&beta, 0), state, state};
      DeltaGroup rule = rule_;
      rule.q = q_.from(i);
      rule.k = k_.from(i);
      rule.heads = &member;
      isa_.delta_rule.forward(rule, scratch_);
    }
  }

  int64_t first_recorded() const { return sequence_.tokens - sequence_.recorded_tokens; }

  void record(int64_t head, int64_t token) const {
    const Matrix state = sequence_.state.matrix(1, 2, {head}),
                 to = sequence_.earlier_states.matrix(2, 3, {token - first_recorded(), head});
    for (int64_t r = 0; r < net_.key_size; ++r) {
      for (int64_t c = 0; c < net_.value_size; ++c) float_at(to, r, c) = float_at(state, r, c);
    }
  }

  float element(Matrix vector, int64_t index) const {
    float line[kLineFloats];
    isa_.tile.load(vector.from(0, index), 1, 1, line, 0);
    return line[0];
  }

  const Isa& isa_;
  const DeltaNet& net_;
  const DeltaSequence& sequence_;
  const int64_t group_;
  // The three kernels' arguments, apart from those that differ between heads.
  ConvStrip conv_ = {};
  DeltaGroup rule_ = {};
  NormRows norm_ = {};
  Matrix q_, k_, v_, recalled_;
  float* scratch_;
};

}  // namespace

void DeltaNet::run(const Isa& isa, std::span<const DeltaSequence> sequences) const {
  const double token_time = heads / key_heads * (1000 + 0.2 * key_size * value_size);
  Weighing weighing;
  for (const DeltaSequence& sequence : sequences)
    weighing.add(key_heads, 1 + sequence.tokens * token_time);
  parallel(weighing, [&](Work& work) {
    work.for_each([&](int64_t item) {
      Stepper(isa, *this, sequences[item / key_heads]).run(item % key_heads);
    });
  });
}

}  // namespace cpuops

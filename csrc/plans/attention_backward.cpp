#include "plans/attention_backward.h"

#include <cmath>

#include "plans/flush_subnormals.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

constexpr int64_t kBlockTokens = 96;

// One thread's work on a key head: its queries' weights are found again, a block at a time.
class Backward {
 public:
  Backward(const Isa& isa, const Attention& call, const AttentionGradients& grads, float* scratch)
      : isa_(isa), call_(call), grads_(grads), arena_{scratch, 0} {
    const int64_t tokens = std::min(kBlockTokens, call.tokens);
    product_scratch_ = arena_.take(isa.widened.tiles.scratch_floats);
    grad_keys_ = take(call.positions, call.key_size);
    grad_values_ = take(call.positions, call.value_size);
    weights_ = take(tokens, call.positions), grad_scores_ = take(tokens, call.positions);
    grad_ = take(tokens, call.value_size), gate_ = take(tokens, call.value_size);
    ungated_ = take(tokens, call.value_size);
  }

  int64_t scratch_floats() const { return arena_.used; }

  void run(int64_t row, int64_t key_head) {
    row_ = row, key_head_ = key_head;
    for (const Rows sums : {grad_keys_, grad_values_})
      std::fill_n(sums.data, call_.positions * sums.stride, 0.0f);
    // Causal queries in the padding make blocks of their own, which see no key and are not read.
    const int64_t start = call_.starts ? call_.starts[row] : 0;
    const int64_t padding = call_.is_causal ? std::max<int64_t>(start - past(), 0) : 0;
    const int64_t group = call_.heads / call_.key_heads;
    for (head_ = key_head * group; head_ < (key_head + 1) * group; ++head_) {
      for (const Range run : {Range{0, padding}, Range{padding, call_.tokens}}) {
        for (int64_t first = run.begin; first < run.end; first += kBlockTokens)
          add_block({first, std::min(first + kBlockTokens, run.end)}, start);
      }
    }
    store(grad_keys_, call_.positions, call_.key_size, of_keys(grads_.keys, 0));
    store(grad_values_, call_.positions, call_.value_size, of_keys(grads_.values, 0));
  }

 private:
  void add_block(Range tokens, int64_t start) const {
    const Range keys = seen_by(tokens, start);
    const int64_t count = tokens.size(), seen = keys.size();
    const int64_t key_size = call_.key_size, value_size = call_.value_size;
    const Matrix q = of_tokens(call_.q, tokens), k = of_keys(call_.keys, keys.begin),
                 v = of_keys(call_.values, keys.begin);
    const Matrix weights = matrix(weights_), grad_scores = matrix(grad_scores_);
    const Matrix grad = matrix(grad_), grad_k = matrix(grad_keys_.from(keys.begin)),
                 grad_v = matrix(grad_values_.from(keys.begin));

    multiply({count, seen, key_size, q, k, {}, weights, call_.scale});
    for (int64_t t = 0; t < count; ++t) softmax(weights_[t], tokens.begin + t, keys);
    load(of_tokens(grads_.out, tokens), count, value_size, grad_);
    if (call_.gate.data) {
      multiply({count, value_size, seen, weights, v.transposed(), {}, matrix(ungated_)});
      pass_gate(tokens);
    }
    multiply({count, seen, value_size, grad, v, {}, grad_scores});
    for (int64_t t = 0; t < count; ++t) {
      float *const p = weights_[t], *const g = grad_scores_[t];
      double mean = 0;
      for (int64_t i = 0; i < seen; ++i) mean += p[i] * g[i];
      for (int64_t i = 0; i < seen; ++i) g[i] = p[i] * (g[i] - float(mean)) * call_.scale;
    }
    multiply({count, key_size, seen, grad_scores, k.transposed(), {}, of_tokens(grads_.q, tokens)});
    multiply({seen, key_size, count, grad_scores.transposed(), q.transposed(), grad_k, grad_k});
    multiply({seen, value_size, count, weights.transposed(), grad.transposed(), grad_v, grad_v});
  }

  // Writes the gate's gradient, and leaves in `grad_` that of the result before the gate.
  void pass_gate(Range tokens) const {
    load(of_tokens(call_.gate, tokens), tokens.size(), call_.value_size, gate_);
    for (int64_t t = 0; t < tokens.size(); ++t) {
      for (int64_t i = 0; i < call_.value_size; ++i) {
        grad_[t][i] /= 1 + std::exp(-gate_[t][i]);
        gate_[t][i] = grad_[t][i] * ungated_[t][i] / (1 + std::exp(gate_[t][i]));
      }
    }
    store(gate_, tokens.size(), call_.value_size, of_tokens(grads_.gate, tokens));
  }

  void softmax(float* scores, int64_t token, Range keys) const {
    const uint8_t* const mask = mask_of(token);
    const int64_t end = call_.is_causal ? past() + token + 1 : keys.end;
    float largest = -INFINITY;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      float& score = scores[key - keys.begin];
      if (key >= end || (mask && !mask[key])) score = -INFINITY;
      largest = std::max(largest, score);
    }
    double total = 0;
    for (int64_t i = 0; i < keys.size(); ++i)
      total += scores[i] = scores[i] == -INFINITY ? 0 : std::exp(scores[i] - largest);
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int64_t i = 0; i < keys.size(); ++i) scores[i] *= inverse;
  }

  // From the first key that any of the tokens sees to the last.
  Range seen_by(Range tokens, int64_t start) const {
    if (call_.is_causal) return {start, std::max(start, past() + tokens.end)};
    if (!call_.mask) return {0, call_.positions};
    int64_t begin = call_.positions, end = 0;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const uint8_t* const mask = mask_of(token);
      int64_t first = 0, last = call_.positions;
      while (first < begin && !mask[first]) ++first;
      while (last > end && !mask[last - 1]) --last;
      begin = first, end = last;
    }
    return {begin, std::max(begin, end)};
  }

  void multiply(const DenseTile& whole) const {
    const Tiles& tiles = isa_.widened.tiles;
    for (int64_t r = 0; r < whole.rows; r += tiles.most_rows) {
      for (int64_t n = 0; n < whole.outputs; n += tiles.most_outputs) {
        isa_.widened.multiply(
            {std::min(tiles.most_rows, whole.rows - r),
             std::min(tiles.most_outputs, whole.outputs - n), whole.inputs, whole.x.from(r),
             whole.weight.from(n), whole.base.from(r, n), whole.out.from(r, n), whole.factor},
            product_scratch_);
      }
    }
  }

  void load(Matrix from, int64_t rows, int64_t columns, Rows to) const {
    if (from.data) isa_.tile.load(from, rows, columns, to.data, to.stride);
  }
  void store(Rows from, int64_t rows, int64_t columns, Matrix to) const {
    if (to.data) isa_.tile.store(from.data, from.stride, rows, columns, to);
  }

  Rows take(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kLineFloats);
    return {arena_.take(rows * stride), stride};
  }
  static Matrix matrix(Rows rows) { return float_matrix(rows.data, rows.stride); }
  Matrix of_tokens(const Strided& all, Range tokens) const {
    return all.matrix(2, 3, {row_, head_, tokens.begin});
  }
  Matrix of_keys(const Strided& all, int64_t first) const {
    return all.matrix(2, 3, {row_, key_head_, first});
  }
  const uint8_t* mask_of(int64_t token) const {
    const auto [row_stride, head_stride, token_stride] = call_.mask_strides;
    if (!call_.mask) return nullptr;
    return call_.mask + row_ * row_stride + head_ * head_stride + token * token_stride;
  }
  int64_t past() const { return call_.positions - call_.tokens; }

  const Isa& isa_;
  const Attention& call_;
  const AttentionGradients& grads_;
  Arena arena_;
  float* product_scratch_;
  Rows grad_keys_, grad_values_, weights_, grad_scores_, grad_, gate_, ungated_;
  int64_t row_ = 0, key_head_ = 0, head_ = 0;
};

}  // namespace

void attend_backward(const Isa& isa, const Attention& call, const AttentionGradients& grads) {
  constexpr double kScoreTime = 5;
  const int64_t queries = call.heads / call.key_heads * call.tokens;
  const double products = isa.widened.tiles.time(queries, 3 * call.key_size + 2 * call.value_size);
  const double time = 200 + call.positions * (products + queries * kScoreTime);
  const int64_t floats = Backward(isa, call, grads, nullptr).scratch_floats();
  parallel(call.batch * call.key_heads, time, [&](Work& work) {
    const FlushSubnormals flush;
    Backward backward(isa, call, grads, thread_scratch(floats));
    work.for_each(
        [&](int64_t item) { backward.run(item / call.key_heads, item % call.key_heads); });
  });
}

}  // namespace cpuops

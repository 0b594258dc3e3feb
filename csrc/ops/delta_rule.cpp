#include <torch/library.h>

#include <cmath>

#include "ops/active_isa.h"
#include "ops/sequences.h"
#include "ops/tensors.h"
#include "plans/flush_subnormals.h"
#include "plans/scheduler.h"

namespace cpuops {
namespace {

// Axes are [B, T, head, channel], and a state's [slot, head, K, V].
Matrix tokens_of(const View& view, const Sequence& sequence, int64_t head) {
  return view.matrix(1, 3, {sequence.batch, sequence.start, head, 0});
}

using Heads = c10::SmallVector<DeltaHead, kMostHeadsTogether>;

// The tensors that have an axis of value heads, or their gradients.
struct HeadViews {
  View v, out, g, beta, initial_state, final_state;

  Heads heads(const Sequence& sequence, int64_t first, int64_t count, int64_t column = 0) const {
    Heads result;
    for (int64_t j = first; j < first + count; ++j) {
      const std::array<int64_t, 4> corner = {sequence.slot, j, 0, column};
      result.push_back({tokens_of(v, sequence, j).from(0, column),
                        tokens_of(out, sequence, j).from(0, column), tokens_of(g, sequence, j),
                        tokens_of(beta, sequence, j), initial_state.matrix(2, 3, corner),
                        final_state.matrix(2, 3, corner)});
    }
    return result;
  }
};

// The checked inputs of one call.
class DeltaRule {
 public:
  DeltaRule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
            std::optional<double> scale, bool normalize, const OptionalTensor& cu_seqlens)
      : sequences(checked_sequences(q, k, v, g, beta, cu_seqlens)),
        key_heads_(q.size(2)),
        value_heads_(v.size(2)),
        is_bfloat16_(q.dtype() == at::kBFloat16 && k.dtype() == q.dtype() &&
                     v.dtype() == q.dtype()),
        q_(q),
        k_(k),
        v_(v),
        g_(g),
        beta_(beta) {
    check_scale(scale);
    shape_.key_size = q.size(3);
    shape_.value_size = v.size(3);
    shape_.scale = scale.value_or(1 / std::sqrt(double(shape_.key_size)));
    shape_.normalize = normalize;
    shape_.per_channel = g.dim() == 4;
  }

  at::DimVector state_sizes(int64_t slots) const {
    return {slots, value_heads_, shape_.key_size, shape_.value_size};
  }

  void check_state(const char* name, const Tensor& state, int64_t slots) const {
    check_dtype(name, state, at::kFloat);
    check_shape(name, state, state_sizes(slots), "[N, HV, K, V]");
  }

  void forward(const View& initial_state, const View& out, const View& final_state) const {
    const DeltaRuleKernels& kernels = active_isa().delta_rule;
    const int64_t heads = sequences.count() * value_heads_;
    if (heads == 0 || shape_.value_size == 0) return;
    const HeadViews views = {v_, out, g_, beta_, initial_state, final_state};
    DeltaGroup largest = shape_;
    largest.rounded = is_bfloat16_ ? active_isa().bfloat16_product : nullptr;
    const int64_t together = largest.head_count = heads_together(heads);
    const int64_t width = largest.value_size = panel_width(heads);
    const int64_t panels = ceil_div(shape_.value_size, width);

    parallel(heads / together * panels, together * head_time() / panels, [&](Work& work) {
      float* const scratch = thread_scratch(kernels.scratch_floats(largest));
      const FlushSubnormals flush;
      // Sequences vary fastest, so that each thread's range has a mix of their lengths.
      work.for_each([&](int64_t item) {
        const Sequence sequence = sequences[item % sequences.count()];
        if (sequence.slot < 0) return;
        const int64_t panel = item / sequences.count(), j = panel / panels * together,
                      column = panel % panels * width;
        const Heads members = views.heads(sequence, j, together, column);
        DeltaGroup group = group_of(sequence, j, members);
        group.value_size = std::min(width, shape_.value_size - column);
        if (sequence.length > 1) group.rounded = largest.rounded;  // one token has its own path
        kernels.forward(group, scratch);
      });
    });
  }

  // An item is a key head with all of its value heads, as they add to the same q and k.
  void backward(const View& initial_state, const View& grad_q, const View& grad_k,
                const HeadViews& grads) const {
    const DeltaRuleBackwardKernels& kernels = active_isa().delta_rule_backward;
    const HeadViews views = {v_, {}, g_, beta_, initial_state, {}};
    const int64_t together = value_heads_ / key_heads_;
    parallel(sequences.count() * key_heads_, 4 * together * head_time(), [&](Work& work) {
      const FlushSubnormals flush;
      work.for_each([&](int64_t item) {
        const Sequence sequence = sequences[item % sequences.count()];
        const int64_t h = item / sequences.count(), j = h * together;
        const Heads members = views.heads(sequence, j, together),
                    grad_members = grads.heads(sequence, j, together);
        const DeltaGroup group = group_of(sequence, j, members);
        kernels.backward(
            group,
            {tokens_of(grad_q, sequence, h), tokens_of(grad_k, sequence, h), grad_members.data()},
            thread_scratch(kernels.scratch_floats(group)));
      });
    });
  }

  Sequences sequences;

 private:
  static Sequences checked_sequences(const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& g, const Tensor& beta,
                                     const OptionalTensor& cu_seqlens) {
    check_float("q", q);
    check_float("k", k);
    check_float("v", v);
    check_float("g", g);
    check_float("beta", beta);
    check_rank("q", q, 4, "[B, T, H, K]");
    check_rank("v", v, 4, "[B, T, HV, V]");
    const int64_t batch = q.size(0), tokens = q.size(1), heads = v.size(2);
    TORCH_CHECK_VALUE(q.size(2) > 0 && q.size(3) > 0, "q must have H and K of at least 1, got ",
                      q.sizes());
    check_shape("k", k, q.sizes(), "[B, T, H, K]");
    check_shape("v", v, {batch, tokens, heads, v.size(3)}, "[B, T, HV, V]");
    TORCH_CHECK_VALUE(heads > 0 && heads % q.size(2) == 0, "v must have a multiple of q's ",
                      q.size(2), " heads, got ", heads);
    if (g.dim() == 4) {
      check_shape("g", g, {batch, tokens, heads, q.size(3)}, "[B, T, HV, K]");
    } else {
      check_shape("g", g, {batch, tokens, heads}, "[B, T, HV]");
    }
    check_shape("beta", beta, {batch, tokens, heads}, "[B, T, HV]");
    return {batch, tokens, cu_seqlens};
  }

  // `members` are the value heads from `j` on.
  DeltaGroup group_of(const Sequence& sequence, int64_t j, const Heads& members) const {
    const int64_t h = j / (value_heads_ / key_heads_);
    DeltaGroup group = shape_;
    group.tokens = sequence.length;
    group.q = tokens_of(q_, sequence, h);
    group.k = tokens_of(k_, sequence, h);
    group.heads = members.data();
    group.head_count = members.size();
    return group;
  }

  double head_time() const {
    return active_isa().delta_rule.head_time(shape_.key_size, shape_.value_size,
                                             sequences.mean_length());
  }

  // Only where that leaves each thread several items.
  int64_t heads_together(int64_t heads) const {
    int64_t count = std::clamp<int64_t>(heads / (4 * host::threads()), 1, kMostHeadsTogether);
    while (value_heads_ / key_heads_ % count != 0) --count;
    return count;
  }

  // Heads are cut into panels of columns only for want of work: each panel prepares q and k anew.
  int64_t panel_width(int64_t heads) const {
    const int64_t panels = ceil_div(host::threads(), heads);
    if (panels == 1) return shape_.value_size;
    return std::max(kLineFloats, shape_.value_size / panels / kLineFloats * kLineFloats);
  }

  const int64_t key_heads_, value_heads_;
  const bool is_bfloat16_;
  const View q_, k_, v_, g_, beta_;
  DeltaGroup shape_ = {};
};

std::tuple<Tensor, Tensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const Tensor& g, const Tensor& beta,
                                            std::optional<double> scale,
                                            const OptionalTensor& initial_state,
                                            bool output_final_state, bool normalize,
                                            const OptionalTensor& cu_seqlens) {
  const DeltaRule rule(q, k, v, g, beta, scale, normalize, cu_seqlens);
  const int64_t count = rule.sequences.count();
  if (initial_state) rule.check_state("initial_state", *initial_state, count);
  const Tensor out = new_like(v);
  const Tensor final_state =
      new_tensor(rule.state_sizes(output_final_state ? count : 0), at::kFloat);
  rule.forward(View(or_undefined(initial_state)), View(out), View(final_state));
  return {out, final_state};
}

Tensor gated_delta_rule_update(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                               const Tensor& beta, const Tensor& state,
                               const OptionalTensor& state_indices, std::optional<double> scale,
                               bool normalize, const OptionalTensor& cu_seqlens) {
  DeltaRule rule(q, k, v, g, beta, scale, normalize, cu_seqlens);
  check_rank("state", state, 4, "[N, HV, K, V]");
  rule.check_state("state", state, state_indices ? state.size(0) : rule.sequences.count());
  if (state_indices) rule.sequences.assign_slots(*state_indices, state.size(0));
  check_elements_distinct("state", state);
  const View pool = View::writable(state);
  check_apart("state", state, {{"q", &q}, {"k", &k}, {"v", &v}, {"g", &g}, {"beta", &beta}});
  Tensor out = new_like(v);
  if (rule.sequences.has_padding()) out.zero_();
  rule.forward(pool, View(out), pool);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> gated_delta_rule_backward(
    const Tensor& grad, const Tensor& grad_final_state, const Tensor& q, const Tensor& k,
    const Tensor& v, const Tensor& g, const Tensor& beta, std::optional<double> scale,
    const OptionalTensor& initial_state, bool output_final_state, bool normalize,
    const OptionalTensor& cu_seqlens) {
  const DeltaRule rule(q, k, v, g, beta, scale, normalize, cu_seqlens);
  const int64_t count = rule.sequences.count();
  if (initial_state) rule.check_state("initial_state", *initial_state, count);
  check_float("grad", grad);
  check_shape("grad", grad, v.sizes(), "[B, T, HV, V]");
  rule.check_state("grad_final_state", grad_final_state, output_final_state ? count : 0);

  const Tensor grad_q = new_like(q), grad_k = new_like(k), grad_v = new_like(v),
               grad_g = new_like(g), grad_beta = new_like(beta),
               grad_initial_state = new_gradient(or_undefined(initial_state));
  rule.backward(View(or_undefined(initial_state)), View(grad_q), View(grad_k),
                {View(grad_v), View(grad), View(grad_g), View(grad_beta), View(grad_initial_state),
                 View(grad_final_state)});
  return {grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("gated_delta_rule", TORCH_FN(gated_delta_rule));
  m.impl("gated_delta_rule_update", TORCH_FN(gated_delta_rule_update));
  m.impl("gated_delta_rule_backward", TORCH_FN(gated_delta_rule_backward));
}

}  // namespace cpuops

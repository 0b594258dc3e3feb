#include "plans/attention.h"

#include <torch/library.h>

#include <cmath>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/attention_backward.h"

namespace cpuops {
namespace {

Attention checked_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                            std::optional<double> scale) {
  check_float("q", q);
  check_float("k", k);
  check_float("v", v);
  check_rank("q", q, 4, "[B, H, T, K]");
  check_rank("k", k, 4, "[B, HK, S, K]");
  check_rank("v", v, 4, "[B, HK, S, V]");
  const int64_t batch = q.size(0), heads = q.size(1), tokens = q.size(2), key_size = q.size(3);
  const int64_t key_heads = k.size(1), positions = k.size(2), value_size = v.size(3);
  check_shape("k", k, {batch, key_heads, positions, key_size}, "[B, HK, S, K]");
  check_shape("v", v, {batch, key_heads, positions, value_size}, "[B, HK, S, V]");
  TORCH_CHECK_VALUE(key_heads > 0 && heads % key_heads == 0, "q must have a multiple of k's ",
                    key_heads, " heads, got ", heads);
  TORCH_CHECK_VALUE(key_size > 0, "q must have K of at least 1, got ", q.sizes());
  check_scale(scale);
  return {batch,     heads,    key_heads,  tokens,
          positions, key_size, value_size, float(scale.value_or(1 / std::sqrt(double(key_size)))),
          View(q),   {},       View(k),    View(v),
          nullptr};
}

// The mask, with its keys side by side.
Tensor checked_mask(const Tensor& mask, const Attention& attention) {
  check_dtype("mask", mask, at::kBool);
  check_rank("mask", mask, 4, "[B or 1, H or 1, T or 1, S]");
  at::DimVector sizes = {attention.batch, attention.heads, attention.tokens, attention.positions};
  for (int axis = 0; axis < 3; ++axis) sizes[axis] = mask.size(axis) == 1 ? 1 : sizes[axis];
  check_shape("mask", mask, sizes, "[B or 1, H or 1, T or 1, S]");
  return mask.stride(3) == 1 ? mask : mask.contiguous();
}

// One call of either op, with the copies that it reads.
class AttentionCall {
 public:
  static AttentionCall decode(const Tensor& q, const Tensor& k, const Tensor& v,
                              std::optional<double> scale, const OptionalTensor& starts,
                              const OptionalTensor& gate) {
    AttentionCall call(q, k, v, scale);
    Attention& attention = call.attention_;
    TORCH_CHECK_VALUE(attention.positions >= attention.tokens, "k must hold at least q's ",
                      attention.tokens, " tokens, got ", attention.positions);
    if (gate) {
      check_float("gate", *gate);
      check_shape("gate", *gate, call.sizes(), call.layout());
      attention.gate = View(*gate);
    }
    call.held_ = checked_starts(starts, attention.batch, attention.positions);
    if (starts) attention.starts = call.held_.const_data_ptr<int64_t>();
    return call;
  }

  static AttentionCall encoder(const Tensor& q, const Tensor& k, const Tensor& v,
                               const OptionalTensor& mask, std::optional<double> scale) {
    AttentionCall call(q, k, v, scale);
    Attention& attention = call.attention_;
    attention.is_causal = false;
    if (!mask) return call;
    const Tensor& rows = call.held_ = checked_mask(*mask, attention);
    attention.mask = static_cast<const uint8_t*>(rows.const_data_ptr());
    for (int axis = 0; axis < 3; ++axis)
      attention.mask_strides[axis] = rows.size(axis) == 1 ? 0 : rows.stride(axis);
    return call;
  }

  Tensor forward() {
    Tensor out = new_tensor(sizes(), q_.scalar_type());
    attention_.out = by_head(out);
    attend(active_isa(), {&attention_, 1});
    return out;
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& grad_gate) const {
    check_float("grad", grad);
    check_shape("grad", grad, sizes(), layout());
    const Tensor q = new_like(q_), k = new_like(k_), v = new_like(v_);
    attend_backward(active_isa(), attention_,
                    {by_head(grad), View(q), View(k), View(v), View(grad_gate)});
    return {q, k, v};
  }

 private:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<double> scale)
      : q_(q), k_(k), v_(v), attention_(checked_attention(q, k, v, scale)) {}

  // Of the result. An encoder's has the tokens before the heads.
  const char* layout() const { return attention_.is_causal ? "[B, H, T, V]" : "[B, T, H, V]"; }
  at::DimVector sizes() const {
    at::DimVector sizes = with_last_axis(q_, attention_.value_size);
    if (!attention_.is_causal) std::swap(sizes[1], sizes[2]);
    return sizes;
  }
  View by_head(const Tensor& result) const {
    View view(result);
    if (!attention_.is_causal) std::swap(view.strides[1], view.strides[2]);
    return view;
  }

  const Tensor &q_, &k_, &v_;
  Attention attention_;
  Tensor held_;
};

Tensor decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale, const OptionalTensor& starts,
                        const OptionalTensor& gate) {
  return AttentionCall::decode(q, k, v, scale, starts, gate).forward();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> decode_attention_backward(
    const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
    std::optional<double> scale, const OptionalTensor& starts, const OptionalTensor& gate) {
  const AttentionCall call = AttentionCall::decode(q, k, v, scale, starts, gate);
  const Tensor grad_gate = new_gradient(or_undefined(gate));
  return std::tuple_cat(call.backward(grad, grad_gate), std::tuple(grad_gate));
}

Tensor encoder_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                         const OptionalTensor& mask, std::optional<double> scale) {
  return AttentionCall::encoder(q, k, v, mask, scale).forward();
}

std::tuple<Tensor, Tensor, Tensor> encoder_attention_backward(const Tensor& grad, const Tensor& q,
                                                              const Tensor& k, const Tensor& v,
                                                              const OptionalTensor& mask,
                                                              std::optional<double> scale) {
  return AttentionCall::encoder(q, k, v, mask, scale).backward(grad, {});
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("decode_attention", TORCH_FN(decode_attention));
  m.impl("decode_attention_backward", TORCH_FN(decode_attention_backward));
  m.impl("encoder_attention", TORCH_FN(encoder_attention));
  m.impl("encoder_attention_backward", TORCH_FN(encoder_attention_backward));
}

}  // namespace cpuops

#include "plans/attention.h"

#include <torch/library.h>

#include <cmath>

#include "ops/active_isa.h"
#include "ops/tensors.h"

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

Tensor decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale, const OptionalTensor& starts,
                        const OptionalTensor& gate) {
  Attention attention = checked_attention(q, k, v, scale);
  TORCH_CHECK_VALUE(attention.positions >= attention.tokens, "k must hold at least q's ",
                    attention.tokens, " tokens, got ", attention.positions);
  const at::DimVector sizes = with_last_axis(q, attention.value_size);
  if (gate) {
    check_float("gate", *gate);
    check_shape("gate", *gate, sizes, "[B, H, T, V]");
    attention.gate = View(*gate);
  }
  const Tensor firsts = checked_starts(starts, attention.batch, attention.positions);
  if (starts) attention.starts = firsts.const_data_ptr<int64_t>();

  Tensor out = new_tensor(sizes, q.scalar_type());
  attention.out = View(out);
  attend(active_isa(), {&attention, 1});
  return out;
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

Tensor encoder_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                         const OptionalTensor& mask, std::optional<double> scale) {
  Attention attention = checked_attention(q, k, v, scale);
  attention.is_causal = false;
  const Tensor rows = mask ? checked_mask(*mask, attention) : Tensor();
  if (mask) {
    attention.mask = static_cast<const uint8_t*>(rows.const_data_ptr());
    for (int axis = 0; axis < 3; ++axis)
      attention.mask_strides[axis] = rows.size(axis) == 1 ? 0 : rows.stride(axis);
  }

  Tensor out = new_tensor(
      {attention.batch, attention.tokens, attention.heads, attention.value_size}, q.scalar_type());
  attention.out = View(out);
  std::swap(attention.out.strides[1], attention.out.strides[2]);
  attend(active_isa(), {&attention, 1});
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("decode_attention", TORCH_FN(decode_attention));
  m.impl("encoder_attention", TORCH_FN(encoder_attention));
}

}  // namespace cpuops

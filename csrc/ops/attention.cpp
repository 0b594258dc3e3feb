#include "plans/attention.h"

#include <torch/library.h>

#include <cmath>

#include "ops/active_isa.h"
#include "ops/tensors.h"

namespace cpuops {
namespace {

Tensor decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale, const OptionalTensor& starts,
                        const OptionalTensor& gate) {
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
  TORCH_CHECK_VALUE(positions >= tokens, "k must hold at least q's ", tokens, " tokens, got ",
                    positions);
  check_scale(scale);
  const at::DimVector sizes = {batch, heads, tokens, value_size};
  if (gate) {
    check_float("gate", *gate);
    check_shape("gate", *gate, sizes, "[B, H, T, V]");
  }
  const Tensor firsts = checked_starts(starts, batch, positions);

  Tensor out = new_tensor(sizes, q.scalar_type());
  const Attention attention = {batch,
                               heads,
                               key_heads,
                               tokens,
                               positions,
                               key_size,
                               value_size,
                               float(scale.value_or(1 / std::sqrt(double(key_size)))),
                               View(q),
                               View(or_undefined(gate)),
                               View(k),
                               View(v),
                               starts ? firsts.const_data_ptr<int64_t>() : nullptr};
  attention.run(active_isa(), View(out));
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("decode_attention", TORCH_FN(decode_attention)); }

}  // namespace cpuops

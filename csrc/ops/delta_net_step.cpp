// One token through a delta net. As separate ops, its parts spend longer in dispatch than in work.
#include "ops/delta_net_step.h"

#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/memory.h"
#include "plans/projection.h"

namespace cpuops {

DeltaNet checked_delta_net(at::IntArrayRef state_shape, const Tensor& conv_weight,
                           const Tensor& A_log, const Tensor& dt_bias, const Tensor& norm_weight,
                           double eps) {
  check_rank("conv_weight", conv_weight, 3, "[C, 1, W]");
  const int64_t heads = state_shape.rbegin()[2], keys = state_shape.rbegin()[1],
                values = state_shape.back();
  const int64_t channels = conv_weight.size(0), taps = std::max<int64_t>(conv_weight.size(2), 1);
  TORCH_CHECK_VALUE(heads > 0 && keys > 0 && values > 0,
                    "state must have HV, K and V of at least 1, got ", state_shape);
  const int64_t key_heads = (channels - heads * values) / 2 / keys;
  TORCH_CHECK_VALUE(
      key_heads > 0 && heads % key_heads == 0 && 2 * key_heads * keys + heads * values == channels,
      "conv_weight must have 2 * H * K + HV * V channels, where H divides HV, got ", channels,
      " for a state of shape ", state_shape);
  check_shape("conv_weight", conv_weight, {channels, 1, taps}, "[C, 1, W]");
  check_shape("A_log", A_log, {heads}, "[HV]");
  check_shape("dt_bias", dt_bias, {heads}, "[HV]");
  check_shape("norm_weight", norm_weight, {values}, "[V]");
  check_eps(eps);
  return {key_heads,
          heads,
          keys,
          values,
          taps,
          View(conv_weight).matrix(2, 0),
          row_of(A_log),
          row_of(dt_bias),
          row_of(norm_weight),
          float(eps)};
}

void check_delta_states(const DeltaNet& net, int64_t batch, const Tensor& conv_state,
                        const Tensor& state) {
  check_float("conv_state", conv_state);
  check_dtype("state", state, at::kFloat);
  check_shape("conv_state", conv_state, {batch, net.channels(), net.taps}, "[B, C, W]");
  check_shape("state", state, {batch, net.heads, net.key_size, net.value_size}, "[B, HV, K, V]");
  check_elements_distinct("conv_state", conv_state);
  check_elements_distinct("state", state);
}

namespace {

// The two gates' inputs, side by side in each row.
Buffer project_gates(const Isa& isa, const Tensor& x, const Tensor& a_weight,
                     const Tensor& b_weight) {
  const int64_t batch = x.size(0), heads = a_weight.size(0);
  Buffer gates(batch * 2 * heads);
  if (x.size(2) == 0) {
    std::fill_n(gates.data(), batch * 2 * heads, 0.0f);
    return gates;
  }
  const Tensor wide = x.to(at::kFloat);
  const RowMajor rows(wide, true), a_rows(a_weight, true), b_rows(b_weight, true);
  const Projection a = Projection::of_dense(a_rows.matrix, heads, x.size(2)),
                   b = Projection::of_dense(b_rows.matrix, heads, x.size(2));
  const Matrix both = float_matrix(gates.data(), 2 * heads);
  project(isa, rows.matrix, batch, {{{a, both}, {b, both.from(0, heads)}}});
  return gates;
}

Tensor delta_net_step(const Tensor& x, const Tensor& qkv, const Tensor& z, const Tensor& conv_state,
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
  const DeltaNet net =
      checked_delta_net(state.sizes(), conv_weight, A_log, dt_bias, norm_weight, eps);
  const int64_t batch = x.size(0), features = x.size(2);
  check_shape("x", x, {batch, 1, features}, "[B, 1, D]");
  check_shape("qkv", qkv, {batch, 1, net.channels()}, "[B, 1, C]");
  check_shape("z", z, {batch, 1, net.heads * net.value_size}, "[B, 1, HV * V]");
  check_shape("a_weight", a_weight, {net.heads, features}, "[HV, D]");
  check_shape("b_weight", b_weight, {net.heads, features}, "[HV, D]");
  check_delta_states(net, batch, conv_state, state);
  const View conv_view = View::writable(conv_state), state_view = View::writable(state);
  check_apart("conv_state", conv_state, read_only);
  check_apart("state", state, read_only);
  check_apart("state", state, {{"conv_state", &conv_state}});

  const Isa& isa = active_isa();
  const Buffer gates = project_gates(isa, x, a_weight, b_weight);
  const Matrix both = float_matrix(gates.data(), 2 * net.heads);
  Tensor out = new_like(z);
  const View inputs(qkv), gate(z), result(out);
  std::vector<DeltaSequence> sequences;
  for (int64_t i = 0; i < batch; ++i) {
    sequences.push_back({1, inputs[i].matrix(0, 1), gate[i].matrix(0, 1), result[i].matrix(0, 1),
                         both.from(i), both.from(i, net.heads), conv_view[i].matrix(1, 0),
                         state_view[i]});
  }
  net.run(isa, sequences);
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("delta_net_step", TORCH_FN(delta_net_step)); }

}  // namespace cpuops

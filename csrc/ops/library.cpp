// Every op's schema, but for those in pq2.cpp. Python's functions, fakes and docs follow these.
#include <torch/library.h>

TORCH_LIBRARY(cpuops, m) {
  const auto def = [&](const char* schema) { m.def(schema, {at::Tag::pt2_compliant_tag}); };

  def("silu_and_mul(Tensor x, Tensor? up=None, bool swapped=False) -> Tensor");
  def("situ_glu(Tensor x, Tensor? up=None, bool swapped=False, float beta=4.0, "
      "float? linear_beta=25.0) -> Tensor");
  def("gelu_and_mul(Tensor x, Tensor? up=None, bool swapped=False, str approximate='none') -> "
      "Tensor");
  def("gelu(Tensor x, str approximate='none') -> Tensor");

  def("silu_and_mul_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False) -> ()");
  def("situ_glu_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False, float beta=4.0, "
      "float? linear_beta=25.0) -> ()");
  def("gelu_and_mul_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False, "
      "str approximate='none') -> ()");
  def("gelu_out(Tensor(a!) out, Tensor x, str approximate='none') -> ()");

  def("gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale=None, "
      "Tensor? initial_state=None, bool output_final_state=False, "
      "bool use_qk_l2norm_in_kernel=False, Tensor? cu_seqlens=None) -> (Tensor, Tensor)");
  def("gated_delta_rule_update(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
      "Tensor(a!) state, Tensor? state_indices=None, float? scale=None, "
      "bool use_qk_l2norm_in_kernel=False, Tensor? cu_seqlens=None) -> Tensor");

  def("delta_net_step(Tensor x, Tensor qkv, Tensor z, Tensor(a!) conv_state, Tensor(b!) state, "
      "Tensor conv_weight, Tensor a_weight, Tensor b_weight, Tensor A_log, Tensor dt_bias, "
      "Tensor norm_weight, float eps) -> Tensor");

  def("causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, "
      "Tensor? initial_state=None, bool output_final_state=False, Tensor? cu_seqlens=None) "
      "-> (Tensor, Tensor)");
  def("causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, "
      "str? activation=None, Tensor? state_indices=None, Tensor? cu_seqlens=None) -> Tensor");
  def("rms_norm(Tensor x, Tensor weight, float eps=1e-06, bool zero_centered=False, "
      "Tensor? gate=None, str gate_activation='silu') -> Tensor");
  def("layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
      "Tensor? residual=None, Tensor? scale=None, Tensor? shift=None) -> Tensor");
  def("decode_attention(Tensor q, Tensor k, Tensor v, float? scale=None, Tensor? starts=None, "
      "Tensor? gate=None) -> Tensor");
  def("encoder_attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None) "
      "-> Tensor");
  def("widened_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor");

#define CPUOPS_MLP_MATRICES "Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, "
#define CPUOPS_MLP_FORMATS "str gate_format, str up_format, str down_format, "
#define CPUOPS_MLP_OPTIONS                                                                  \
  "int hidden_features, int out_features, Tensor? gate_bias, Tensor? up_bias, "             \
  "Tensor? down_bias, str activation, float beta=4.0, float? linear_beta=25.0, "            \
  "str activations='int8', Tensor? signs=None, int block_size=0, Tensor? down_signs=None, " \
  "int down_block_size=0"
  def("packed_quantize(Tensor weight, str format) -> Tensor");
  def("packed_pack(Tensor blocks, str format) -> Tensor");
  def("packed_unpack(Tensor data, str format, int out_features) -> Tensor");
  def("packed_linear(Tensor x, Tensor data, str format, int out_features, Tensor? bias=None, "
      "str activations='int8', Tensor? signs=None, int block_size=0) -> Tensor");
  def("packed_project(Tensor x, Tensor[] data, str[] formats, int[] out_features, Tensor?[] bias, "
      "str activations='int8', Tensor? signs=None, int block_size=0) -> Tensor[]");
  def("packed_outputs(Tensor x, Tensor data, str format, int out_features, int first, int last, "
      "Tensor? bias=None, str activations='int8') -> Tensor");
  def("packed_recurrence(Tensor x, Tensor hidden, Tensor? cell, Tensor data, str format, "
      "Tensor? bias=None, Tensor? projection_data=None, str projection_format='', "
      "int[]? batch_sizes=None, bool reverse=False, str activations='int8') "
      "-> (Tensor, Tensor, Tensor)");
  def("packed_embedding(Tensor indices, Tensor data, str format, int num_embeddings, "
      "ScalarType dtype, Tensor? signs=None, int block_size=0) -> Tensor");
  def("packed_mlp(" CPUOPS_MLP_MATRICES CPUOPS_MLP_FORMATS CPUOPS_MLP_OPTIONS ") -> Tensor");
#define CPUOPS_EXPERTS                                                                       \
  "Tensor x, Tensor? gate_data, Tensor up_data, Tensor down_data, " CPUOPS_MLP_FORMATS       \
  "int hidden_features, int out_features, Tensor indices, Tensor weights, "                  \
  "str activation='silu', float beta=4.0, float? linear_beta=25.0, str activations='int8', " \
  "Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, float alpha=1.0, "  \
  "float? gate_limit=None, float? up_limit=None, float up_offset=0.0"
  def("packed_experts(" CPUOPS_EXPERTS ") -> Tensor");
#define CPUOPS_PROGRAM                                                                         \
  "(str steps, Tensor[] weights, Tensor[] inputs, Tensor? mask, SymInt batch, SymInt tokens, " \
  "ScalarType dtype, bool skip_padding) -> Tensor"
  def("program" CPUOPS_PROGRAM);
  def("_program_composite" CPUOPS_PROGRAM);

  // Their names matter: see Note [Backward ops are found by name].
  def("silu_and_mul_backward(Tensor grad, Tensor x, Tensor? up, bool swapped) "
      "-> (Tensor grad_x, Tensor grad_up)");
  def("situ_glu_backward(Tensor grad, Tensor x, Tensor? up, bool swapped, float beta, "
      "float? linear_beta) -> (Tensor grad_x, Tensor grad_up)");
  def("gelu_and_mul_backward(Tensor grad, Tensor x, Tensor? up, bool swapped, str approximate) "
      "-> (Tensor grad_x, Tensor grad_up)");
  def("gelu_backward(Tensor grad, Tensor x, str approximate) -> (Tensor grad_x)");
  def("gated_delta_rule_backward(Tensor grad, Tensor grad_final_state, Tensor q, Tensor k, "
      "Tensor v, Tensor g, Tensor beta, float? scale, Tensor? initial_state, "
      "bool output_final_state, bool use_qk_l2norm_in_kernel, Tensor? cu_seqlens) "
      "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_g, Tensor grad_beta, "
      "Tensor grad_initial_state)");
  def("causal_conv1d_backward(Tensor grad, Tensor grad_final_state, Tensor x, Tensor weight, "
      "Tensor? bias, str? activation, Tensor? initial_state, bool output_final_state, "
      "Tensor? cu_seqlens) "
      "-> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias, Tensor grad_initial_state)");
  def("rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, bool zero_centered, "
      "Tensor? gate, str gate_activation) -> (Tensor grad_x, Tensor grad_weight, Tensor "
      "grad_gate)");
  def("layer_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, float eps, "
      "Tensor? residual, Tensor? scale, Tensor? shift) -> (Tensor grad_x, Tensor grad_weight, "
      "Tensor grad_bias, Tensor grad_residual, Tensor grad_scale, Tensor grad_shift)");
  def("decode_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, float? scale, "
      "Tensor? starts, Tensor? gate) "
      "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_gate)");
  def("encoder_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, "
      "float? scale) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)");
  def("packed_linear_backward(Tensor grad, Tensor data, str format, int out_features, "
      "Tensor? bias, Tensor? signs, int block_size) -> (Tensor grad_x, Tensor grad_bias)");
  def("packed_outputs_backward(Tensor grad, Tensor data, str format, int out_features, int first, "
      "int last, Tensor? bias) -> (Tensor grad_x, Tensor grad_bias)");
  def("packed_recurrence_backward(Tensor grad, Tensor grad_final_state, Tensor grad_final_cell, "
      "Tensor x, Tensor hidden, Tensor? cell, Tensor data, str format, Tensor? bias, "
      "Tensor? projection_data, str projection_format, int[]? batch_sizes, bool reverse, "
      "str activations) -> (Tensor grad_x, Tensor grad_hidden, Tensor grad_cell, Tensor "
      "grad_bias)");
  def("packed_mlp_backward(Tensor grad, " CPUOPS_MLP_MATRICES CPUOPS_MLP_FORMATS CPUOPS_MLP_OPTIONS
      ") -> (Tensor grad_x, Tensor grad_gate_bias, Tensor grad_up_bias, Tensor grad_down_bias)");
  def("packed_experts_backward(Tensor grad, " CPUOPS_EXPERTS
      ") -> (Tensor grad_x, Tensor grad_weights)");
}

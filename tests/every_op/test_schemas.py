"""Exported programs and direct callers depend on these: an argument may be added, never changed."""

import torch
from expecttest import assert_expected_inline

import torch_cpuops  # noqa: F401


def test_schemas():
    names = sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("cpuops::"))
    ops = [getattr(torch.ops.cpuops, n.removeprefix("cpuops::")) for n in names if "::_" not in n]
    assert_expected_inline(
        "".join(f"{op.default._schema}\n" for op in ops),
        """\
cpuops::causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? initial_state=None, bool output_final_state=False, Tensor? cu_seqlens=None) -> (Tensor, Tensor)
cpuops::causal_conv1d_backward(Tensor grad, Tensor grad_final_state, Tensor x, Tensor weight, Tensor? bias, str? activation, Tensor? initial_state, bool output_final_state, Tensor? cu_seqlens) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias, Tensor grad_initial_state)
cpuops::causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? state_indices=None, Tensor? cu_seqlens=None) -> Tensor
cpuops::decode_attention(Tensor q, Tensor k, Tensor v, float? scale=None, Tensor? starts=None, Tensor? gate=None) -> Tensor
cpuops::decode_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, float? scale, Tensor? starts, Tensor? gate) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_gate)
cpuops::delta_net_step(Tensor x, Tensor qkv, Tensor z, Tensor(a!) conv_state, Tensor(b!) state, Tensor conv_weight, Tensor a_weight, Tensor b_weight, Tensor A_log, Tensor dt_bias, Tensor norm_weight, float eps) -> Tensor
cpuops::encoder_attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None) -> Tensor
cpuops::encoder_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)
cpuops::gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale=None, Tensor? initial_state=None, bool output_final_state=False, bool use_qk_l2norm_in_kernel=False, Tensor? cu_seqlens=None) -> (Tensor, Tensor)
cpuops::gated_delta_rule_backward(Tensor grad, Tensor grad_final_state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale, Tensor? initial_state, bool output_final_state, bool use_qk_l2norm_in_kernel, Tensor? cu_seqlens) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_g, Tensor grad_beta, Tensor grad_initial_state)
cpuops::gated_delta_rule_update(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, Tensor? state_indices=None, float? scale=None, bool use_qk_l2norm_in_kernel=False, Tensor? cu_seqlens=None) -> Tensor
cpuops::gelu(Tensor x, str approximate="none") -> Tensor
cpuops::gelu_and_mul(Tensor x, Tensor? up=None, bool swapped=False, str approximate="none") -> Tensor
cpuops::gelu_and_mul_backward(Tensor grad, Tensor x, Tensor? up, bool swapped, str approximate) -> (Tensor grad_x, Tensor grad_up)
cpuops::gelu_and_mul_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False, str approximate="none") -> ()
cpuops::gelu_backward(Tensor grad, Tensor x, str approximate) -> Tensor grad_x
cpuops::gelu_out(Tensor(a!) out, Tensor x, str approximate="none") -> ()
cpuops::layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, Tensor? residual=None, Tensor? scale=None, Tensor? shift=None) -> Tensor
cpuops::layer_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? residual, Tensor? scale, Tensor? shift) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias, Tensor grad_residual, Tensor grad_scale, Tensor grad_shift)
cpuops::packed_embedding(Tensor indices, Tensor data, str format, int num_embeddings, ScalarType dtype, Tensor? signs=None, int block_size=0) -> Tensor
cpuops::packed_experts(Tensor x, Tensor? gate_data, Tensor up_data, Tensor down_data, str gate_format, str up_format, str down_format, int hidden_features, int out_features, Tensor indices, Tensor weights, str activation="silu", float beta=4., float? linear_beta=25., str activations="int8", Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, float alpha=1., float? gate_limit=None, float? up_limit=None, float up_offset=0.) -> Tensor
cpuops::packed_experts_backward(Tensor grad, Tensor x, Tensor? gate_data, Tensor up_data, Tensor down_data, str gate_format, str up_format, str down_format, int hidden_features, int out_features, Tensor indices, Tensor weights, str activation="silu", float beta=4., float? linear_beta=25., str activations="int8", Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, float alpha=1., float? gate_limit=None, float? up_limit=None, float up_offset=0.) -> (Tensor grad_x, Tensor grad_weights)
cpuops::packed_linear(Tensor x, Tensor data, str format, int out_features, Tensor? bias=None, str activations="int8", Tensor? signs=None, int block_size=0) -> Tensor
cpuops::packed_linear_backward(Tensor grad, Tensor data, str format, int out_features, Tensor? bias, Tensor? signs, int block_size) -> (Tensor grad_x, Tensor grad_bias)
cpuops::packed_mlp(Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, str gate_format, str up_format, str down_format, int hidden_features, int out_features, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float beta=4., float? linear_beta=25., str activations="int8", Tensor? signs=None, int block_size=0, Tensor? down_signs=None, int down_block_size=0) -> Tensor
cpuops::packed_mlp_backward(Tensor grad, Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, str gate_format, str up_format, str down_format, int hidden_features, int out_features, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float beta=4., float? linear_beta=25., str activations="int8", Tensor? signs=None, int block_size=0, Tensor? down_signs=None, int down_block_size=0) -> (Tensor grad_x, Tensor grad_gate_bias, Tensor grad_up_bias, Tensor grad_down_bias)
cpuops::packed_outputs(Tensor x, Tensor data, str format, int out_features, int first, int last, Tensor? bias=None, str activations="int8") -> Tensor
cpuops::packed_outputs_backward(Tensor grad, Tensor data, str format, int out_features, int first, int last, Tensor? bias) -> (Tensor grad_x, Tensor grad_bias)
cpuops::packed_pack(Tensor blocks, str format) -> Tensor
cpuops::packed_project(Tensor x, Tensor[] data, str[] formats, int[] out_features, Tensor?[] bias, str activations="int8", Tensor? signs=None, int block_size=0) -> Tensor[]
cpuops::packed_quantize(Tensor weight, str format) -> Tensor
cpuops::packed_recurrence(Tensor x, Tensor hidden, Tensor? cell, Tensor data, str format, Tensor? bias=None, Tensor? projection_data=None, str projection_format="", int[]? batch_sizes=None, bool reverse=False, str activations="int8") -> (Tensor, Tensor, Tensor)
cpuops::packed_recurrence_backward(Tensor grad, Tensor grad_final_state, Tensor grad_final_cell, Tensor x, Tensor hidden, Tensor? cell, Tensor data, str format, Tensor? bias, Tensor? projection_data, str projection_format, int[]? batch_sizes, bool reverse, str activations) -> (Tensor grad_x, Tensor grad_hidden, Tensor grad_cell, Tensor grad_bias)
cpuops::packed_unpack(Tensor data, str format, int out_features) -> Tensor
cpuops::pq2_embedding(Tensor indices, Tensor data, int num_embeddings, ScalarType dtype, Tensor? signs=None, int block_size=0) -> Tensor
cpuops::pq2_gemm(Tensor x, Tensor data, int out_features, Tensor? bias=None, str activations="int8", Tensor? signs=None, int block_size=0) -> Tensor
cpuops::pq2_gemm_backward(Tensor grad, Tensor data, int out_features, Tensor? bias, Tensor? signs, int block_size) -> (Tensor grad_x, Tensor grad_bias)
cpuops::pq2_mlp(Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, int hidden_features, int out_features, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float beta=4., float? linear_beta=25., str activations="int8", Tensor? signs=None, int block_size=0, Tensor? down_signs=None, int down_block_size=0) -> Tensor
cpuops::pq2_mlp_backward(Tensor grad, Tensor x, Tensor gate_data, Tensor up_data, Tensor down_data, int hidden_features, int out_features, Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float beta=4., float? linear_beta=25., str activations="int8", Tensor? signs=None, int block_size=0, Tensor? down_signs=None, int down_block_size=0) -> (Tensor grad_x, Tensor grad_gate_bias, Tensor grad_up_bias, Tensor grad_down_bias)
cpuops::pq2_pack(Tensor blocks) -> Tensor
cpuops::pq2_project(Tensor x, Tensor[] data, int[] out_features, Tensor?[] bias, str activations="int8", Tensor? signs=None, int block_size=0) -> Tensor[]
cpuops::pq2_unpack(Tensor data, int out_features) -> Tensor
cpuops::program(str steps, Tensor[] weights, Tensor[] inputs, Tensor? mask, SymInt batch, SymInt tokens, ScalarType dtype, bool skip_padding) -> Tensor
cpuops::rms_norm(Tensor x, Tensor weight, float eps=9.9999999999999995e-07, bool zero_centered=False, Tensor? gate=None, str gate_activation="silu") -> Tensor
cpuops::rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, bool zero_centered, Tensor? gate, str gate_activation) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_gate)
cpuops::silu_and_mul(Tensor x, Tensor? up=None, bool swapped=False) -> Tensor
cpuops::silu_and_mul_backward(Tensor grad, Tensor x, Tensor? up, bool swapped) -> (Tensor grad_x, Tensor grad_up)
cpuops::silu_and_mul_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False) -> ()
cpuops::situ_glu(Tensor x, Tensor? up=None, bool swapped=False, float beta=4., float? linear_beta=25.) -> Tensor
cpuops::situ_glu_backward(Tensor grad, Tensor x, Tensor? up, bool swapped, float beta, float? linear_beta) -> (Tensor grad_x, Tensor grad_up)
cpuops::situ_glu_out(Tensor(a!) out, Tensor x, Tensor? up=None, bool swapped=False, float beta=4., float? linear_beta=25.) -> ()
cpuops::widened_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor
""",
    )

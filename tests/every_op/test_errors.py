"""Snapshots of the error messages. `EXPECTTEST_ACCEPT=1 pytest` rewrites them."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_cpuops as cpuops
from tests.support import assert_same_bits, delta_inputs, delta_state, ternary, ternary_linear
from torch_cpuops import pq2

ops = torch.ops.cpuops
zeros, ints = torch.zeros, torch.tensor


def messages(*calls):
    lines = []
    for call in calls:
        with pytest.raises((ValueError, TypeError, IndexError)) as caught:
            call()
        lines.append(f"{caught.type.__name__}: {str(caught.value).splitlines()[0]}\n")
    return "".join(lines)


def shared_messages(*calls):
    """The kernel and the composite must refuse in the same words."""
    with cpuops.disabled():
        composite = messages(*calls)
    assert messages(*calls) == composite
    return composite


def test_activations():
    x = zeros(2, 6)
    found = shared_messages(
        lambda: cpuops.silu_and_mul(zeros(2, 5)),
        lambda: cpuops.silu_and_mul(zeros(())),
        lambda: cpuops.silu_and_mul(x, zeros(2, 3)),
        lambda: cpuops.silu_and_mul(x, x.half()),
        lambda: cpuops.silu_and_mul(x, x.to("meta")),
        lambda: cpuops.silu_and_mul(x.long()),
        lambda: cpuops.silu_and_mul([1.0, 2.0]),
        lambda: cpuops.silu_and_mul(x, out=x),
        lambda: cpuops.silu_and_mul(x, out=zeros(2, 3).half()),
        lambda: cpuops.situ_glu(x, beta=0),
        lambda: cpuops.situ_glu(x, linear_beta=float("inf")),
        lambda: cpuops.SituGLU(beta=float("nan")),
        lambda: cpuops.gelu(x, approximate="fast"),
    )
    assert_expected_inline(
        found,
        """\
ValueError: x holds gate and up, so its last axis must be even, got [2, 5]
ValueError: x must have at least one axis, got a scalar
ValueError: up must have shape x.shape = [2, 6], got [2, 3]
TypeError: up must be float32, got float16
ValueError: up must be on cpu, got meta
TypeError: x must have a floating-point dtype, got int64
TypeError: x must be a tensor, got list
ValueError: out must have shape gate.shape = [2, 3], got [2, 6]
TypeError: out must be float32, got float16
ValueError: beta must be between 1e-30 and 1e+30, got 0
ValueError: linear_beta must be between 1e-30 and 1e+30, got inf
ValueError: beta must be between 1e-30 and 1e+30, got nan
ValueError: approximate must be one of 'none', 'tanh', 'quick', got 'fast'
""",
    )


def test_delta_rule():
    q, k, v, g, beta = inputs = delta_inputs(1, 4, (2, 4), (3, 5))
    rule, pool = cpuops.gated_delta_rule, delta_state(inputs, 3)
    before = pool.clone()

    def update(slots):
        options = {"state_indices": slots, "cu_seqlens": ints([0, 1, 4])}
        return lambda: cpuops.gated_delta_rule_update(*inputs, pool, **options)

    found = shared_messages(
        lambda: rule(q[0], k, v, g, beta),
        lambda: rule(q, k[..., :2], v, g, beta),
        lambda: rule(q, k, v[:, :3], g, beta),
        lambda: rule(q, k, v[:, :, :3], g, beta),
        lambda: rule(q, k, v, g[..., None], beta),
        lambda: rule(q, k, v, g, beta[..., :2]),
        lambda: rule(*inputs, scale=float("nan")),
        lambda: rule(*inputs, initial_state=pool[:1].mT),
        lambda: rule(*inputs, initial_state=pool[:1].bfloat16()),
        lambda: rule(*inputs, cu_seqlens=ints([0, 3])),
        lambda: rule(*inputs, cu_seqlens=ints([0, 9, 4])),
        lambda: rule(*inputs, cu_seqlens=ints([0.0, 4.0])),
        lambda: rule(*delta_inputs(2, 4), cu_seqlens=ints([0, 4])),
        lambda: cpuops.gated_delta_rule_update(*inputs, pool),
        update(ints([0, 3])),
        update(ints([1, 1])),
        update(ints([1])),
    )
    assert_same_bits(pool, before)
    assert_expected_inline(
        found,
        """\
ValueError: q must have shape [B, T, H, K], got [4, 2, 3]
ValueError: k must have shape [B, T, H, K] = [1, 4, 2, 3], got [1, 4, 2, 2]
ValueError: v must have shape [B, T, HV, V] = [1, 4, 4, 5], got [1, 3, 4, 5]
ValueError: v must have a multiple of q's 2 heads, got 3
ValueError: g must have shape [B, T, HV, K] = [1, 4, 4, 3], got [1, 4, 4, 1]
ValueError: beta must have shape [B, T, HV] = [1, 4, 4], got [1, 4, 2]
ValueError: scale must be between -1e+30 and 1e+30, got nan
ValueError: initial_state must have shape [N, HV, K, V] = [1, 4, 3, 5], got [1, 4, 5, 3]
TypeError: initial_state must be float32, got bfloat16
ValueError: cu_seqlens must run from 0 to T = 4, got 0 to 3
ValueError: cu_seqlens must not decrease, got 9 then 4
TypeError: cu_seqlens must be int32 or int64, got float32
ValueError: cu_seqlens needs a batch of 1, got 2
ValueError: state must have shape [N, HV, K, V] = [1, 4, 3, 5], got [3, 4, 3, 5]
IndexError: state_indices must be below the 3 slots of state, got 3
ValueError: state_indices must not repeat, got 1 twice
ValueError: state_indices must have shape [N] = [2], got [1]
""",
    )


def test_conv_and_norm():
    x, weight = zeros(1, 3, 5), zeros(3, 4)
    found = shared_messages(
        lambda: cpuops.causal_conv1d(x[0], weight),
        lambda: cpuops.causal_conv1d(x, weight[:, None]),
        lambda: cpuops.causal_conv1d(x, weight[:, :0]),
        lambda: cpuops.causal_conv1d(x, weight, zeros(4)),
        lambda: cpuops.causal_conv1d(x, weight, activation="relu"),
        lambda: cpuops.causal_conv1d(x, weight, initial_state=zeros(1, 3, 4)),
        lambda: cpuops.causal_conv1d_update(x, zeros(1, 3, 2), weight),
        lambda: cpuops.rms_norm(x, zeros(3)),
        lambda: cpuops.rms_norm(x, zeros(5), eps=-1),
        lambda: cpuops.rms_norm(x, zeros(5), gate=zeros(5)),
        lambda: cpuops.rms_norm(x, zeros(5), gate_activation="tanh"),
        lambda: cpuops.layer_norm(x, None, zeros(3)),
        lambda: cpuops.layer_norm(x, residual=zeros(5)),
        lambda: cpuops.layer_norm(x, scale=zeros(2, 1, 5)),
        lambda: cpuops.layer_norm(x, shift=zeros(3, 1)),
    )
    assert_expected_inline(
        found,
        """\
ValueError: x must have shape [B, C, T], got [3, 5]
ValueError: weight must have shape [C, W], got [3, 1, 4]
ValueError: weight must have shape [C, W] = [3, 1], got [3, 0]
ValueError: bias must have shape [C] = [3], got [4]
ValueError: activation must be one of 'silu', 'swish', got 'relu'
ValueError: initial_state must have shape [N, C, W - 1] = [1, 3, 3], got [1, 3, 4]
ValueError: state must have shape [N, C, W - 1] = [1, 3, 3], got [1, 3, 2]
ValueError: weight must have shape x.shape[-1:] = [5], got [3]
ValueError: eps must be between 0 and 1e+30, got -1
ValueError: gate must have shape x.shape = [1, 3, 5], got [5]
ValueError: gate_activation must be one of 'silu', 'sigmoid', 'swish', got 'tanh'
ValueError: bias must have shape x.shape[-1:] = [5], got [3]
ValueError: residual must have shape x.shape = [1, 3, 5], got [5]
ValueError: scale must have the last axis of x.shape = [1, 3, 5] and broadcast to its others, got [2, 1, 5]
ValueError: shift must have the last axis of x.shape = [1, 3, 5] and broadcast to its others, got [3, 1]
""",
    )


def test_pq2():
    blocks = ternary(5, 128)[0]
    x, packed, layer = zeros(2, 128), pq2.pack(blocks), ternary_linear(128, 5)
    found = shared_messages(
        lambda: cpuops.pq2_gemm(zeros(2, 100), packed),
        lambda: cpuops.pq2_gemm(x, blocks),
        lambda: cpuops.pq2_gemm(x, packed, zeros(4)),
        lambda: cpuops.pq2_gemm(x, packed, activations="int4"),
        lambda: cpuops.pq2_gemm(x, packed, rotation=pq2.Rotation(64, torch.ones(64))),
        lambda: pq2.Rotation(48, torch.ones(96)),
        lambda: pq2.Rotation(2, ints([1, 0])),
        lambda: pq2.quantize(zeros(2, 100)),
        lambda: pq2.pack(blocks[:, 1:]),
        lambda: pq2.PQ2Linear(100, 4),
        lambda: pq2.PQ2MLP(layer, layer, layer, cpuops.SiluAndMul()),
        lambda: pq2.PQ2MLP(layer, layer, layer, torch.nn.SiLU()),
    )
    assert_expected_inline(
        found,
        """\
ValueError: x must have the weight's 128 features in its last axis, got [2, 100]
TypeError: packed must be a PackedWeight from pq2.pack, got Tensor
ValueError: bias must have shape [N] = [5], got [4]
ValueError: activations must be one of 'int8', 'float', got 'int4'
ValueError: signs must have shape [K] = [128], got [64]
ValueError: block_size must be a power of two that divides K = 96, got 48
ValueError: signs must be +1 or -1, got 0
ValueError: weight must have shape [N, K] with K a multiple of 128, got [2, 100]
ValueError: blocks must have shape [N, K / 128 * 34], got [5, 33]
ValueError: a packed matrix needs a multiple of 128 input features, got 4 x 100
ValueError: gate_proj and up_proj must have one shape [H, K] and down_proj [N, H], got [5, 128], [5, 128] and [5, 128]
TypeError: activation must be a SiluAndMul, SituGLU or GeluAndMul, got SiLU
""",
    )


def test_packed_data_is_never_misread():
    blocks = ternary(64, 128)[0]
    data = pq2.pack(blocks).data
    newer = data.clone()
    newer[4] = 2
    wrong = [(blocks, 64), (blocks.flatten(), 64), (newer, 64), (data, 63), (data[:-1], 64)]
    calls = [lambda w=w: cpuops.pq2_gemm(zeros(128), pq2.PackedWeight(*w)) for w in wrong]
    assert_expected_inline(
        messages(*calls),
        """\
ValueError: data must come from packed.pack, got bytes of shape [64, 34] without its header
ValueError: data must come from packed.pack, got bytes of shape [2176] without its header
ValueError: data must have layout version 1, got 2
ValueError: out_features must be the 64 that data holds, got 63
ValueError: data must be a whole 64 x 128 matrix, as its header says, got 2239 bytes
""",
    )
    with cpuops.disabled():
        assert messages(*calls).count("data must come from packed.pack") == len(wrong)


def test_what_only_the_kernels_see():
    inputs, x = delta_inputs(1, 1, (1, 1), (4, 4)), zeros(2, 6)
    state = delta_state(inputs)
    found = messages(
        lambda: ops.silu_and_mul(x.double()),
        lambda: cpuops.gelu(x, approximate=None),
        lambda: cpuops.silu_and_mul(x, out=zeros(3).expand(2, 3)),
        lambda: cpuops.gated_delta_rule_update(state[:, :, :1], *inputs[1:], state),
        lambda: cpuops.gated_delta_rule_update(*inputs, state.requires_grad_()),
    )
    assert_expected_inline(
        found,
        """\
TypeError: x must be float32, bfloat16 or float16, got float64
TypeError: cpuops::gelu() Expected a value of type 'str' for argument 'approximate' but instead found type 'NoneType'.
ValueError: out is written in place, so its elements must not share memory, got shape [2, 3] with strides [0, 1]
ValueError: state is written in place, so it must not share memory with q
ValueError: state requires a gradient, which cpuops::gated_delta_rule_update does not give; call it under torch.no_grad(), or use the functional op
""",
    )


def test_none_is_not_a_tensor(backend):
    for call in (cpuops.silu_and_mul, cpuops.gelu, lambda x: cpuops.rms_norm(x, zeros(2))):
        with pytest.raises(TypeError, match="x must be a tensor, got None"):
            call(None)

"""`FlopCounterMode` counts an op as it counts the same computation in PyTorch's own calls."""

import copy

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_cpuops as cpuops
from tests.blocks import random_blocks
from tests.samples.raw import OP_NAMES, ops
from tests.support import delta_inputs, delta_net_inputs, delta_state
from tests.transformers.generation import models
from torch_cpuops import packed
from torch_cpuops.delta_rule import delta_net_step


def counts(function, *inputs, backward=False):
    with FlopCounterMode(display=False) as counter:
        out = function(*(x.detach().requires_grad_(backward) for x in inputs))
        if backward:
            out.sum().backward()
    return counter.get_flop_counts()["Global"]


def assert_counted_alike(ours, stock, *inputs, passes=(False, True)):
    for backward in passes:
        found, expected = (counts(f, *inputs, backward=backward) for f in (ours, stock))
        assert {op._qualified_op_name.partition("::")[0] for op in found} == {"cpuops"}
        assert sum(found.values()) == sum(expected.values())


def matrix(outputs, inputs):
    return packed.pack(random_blocks("Q4_0", outputs, inputs), "Q4_0")


def dense_mlp(x):
    gate, up = (F.linear(x, torch.ones(256, 128)) for _ in range(2))
    return F.linear(F.silu(gate) * up, torch.ones(24, 256))


def recurrence(q, k, v, g, beta):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q, k))
    state = torch.zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1], requires_grad=True)
    outs = []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        change = beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t] @ state)
        state = state + k[:, t].mT @ change
        outs.append(q[:, t] @ state)
    return torch.stack(outs)


def depthwise(x, weight):
    """A call for each channel: torch miscounts a grouped convolution's backward pass."""
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    return torch.cat([F.conv1d(padded[:, c, None], w[None, None]) for c, w in enumerate(weight)], 1)


def test_linear():
    weight = matrix(24, 128)
    assert_counted_alike(
        lambda x: cpuops.packed_linear(x, weight),
        lambda x: F.linear(x, torch.ones(24, 128)),
        torch.randn(2, 5, 128),
    )


def test_project():
    data = [matrix(outputs, 128).data for outputs in (24, 7)]
    assert_counted_alike(
        lambda x: ops.packed_project(x, data, ["Q4_0"] * 2, [24, 7], [None, None]),
        lambda x: F.linear(x, torch.ones(31, 128)),
        torch.randn(2, 5, 128),
        passes=[False],
    )


def test_outputs():
    weight = matrix(24, 128)
    assert_counted_alike(
        lambda x: ops.packed_outputs(x, *weight, 8, 15),
        lambda x: F.linear(x, torch.ones(7, 128)),
        torch.randn(2, 5, 128),
    )


def test_recurrence():
    layer = matrix(256, 32).data, "Q4_0", None, matrix(32, 64).data, "Q4_0"
    assert_counted_alike(
        lambda x: ops.packed_recurrence(x, torch.ones(2, 32), torch.ones(2, 64), *layer)[0],
        lambda x: (x[..., :32] @ torch.ones(32, 256))[..., :64] @ torch.ones(64, 32),
        torch.randn(5, 2, 256),
    )


def test_mlp():
    data = [matrix(*shape).data for shape in ((256, 128), (256, 128), (24, 256))]
    assert_counted_alike(
        lambda x: ops.packed_mlp(x, *data, *["Q4_0"] * 3, 256, 24, None, None, None, "silu"),
        dense_mlp,
        torch.randn(2, 5, 128),
    )


def test_experts_count_only_the_chosen():
    shapes = (256, 128), (256, 128), (24, 256)
    stacks = [(random_blocks("Q8_0", 5 * n, k).unflatten(0, (5, n)), "Q8_0") for n, k in shapes]
    layer, indices = cpuops.PackedExperts.from_blocks(*stacks), torch.randint(5, (7, 2))
    assert_counted_alike(
        lambda x, weights: layer(x, indices, weights),
        lambda x, weights: sum(dense_mlp(x) * weights[:, i, None] for i in range(2)),
        torch.randn(7, 128),
        torch.rand(7, 2),
    )


def test_experts_without_a_gate_count_two_products():
    up, down = torch.randn(256, 128), torch.randn(24, 256)
    stacks = [(packed.quantize(w.expand(5, -1, -1), "Q8_0"), "Q8_0") for w in (up, down)]
    layer, indices = cpuops.PackedExperts.from_blocks(None, *stacks), torch.randint(5, (7, 1))
    assert_counted_alike(
        lambda x, weights: layer(x, indices, weights),
        lambda x, weights: x @ up.T @ down.T * weights,
        torch.randn(7, 128),
        torch.rand(7, 1),
    )


def test_convolution():
    inputs, state = (torch.randn(2, 3, 9), torch.randn(3, 4)), torch.zeros(2, 3, 4)
    assert_counted_alike(lambda x, w: cpuops.causal_conv1d(x, w)[0], depthwise, *inputs)
    assert_counted_alike(
        lambda x, w: cpuops.causal_conv1d_update(x, state, w), depthwise, *inputs, passes=[False]
    )


def test_delta_rule():
    inputs = delta_inputs(batch=2, tokens=3)
    state = delta_state(inputs)
    assert_counted_alike(lambda *x: cpuops.gated_delta_rule(*x)[0], recurrence, *inputs)
    assert_counted_alike(
        lambda *x: cpuops.gated_delta_rule_update(*x, state), recurrence, *inputs, passes=[False]
    )


def test_delta_net_step():
    def stock(x, qkv, z, conv_state, state, conv_weight, a_weight, b_weight, *_):
        F.linear(x, torch.cat([a_weight, b_weight]))
        F.conv1d(conv_state, conv_weight, groups=len(conv_weight))
        recurrence(*delta_inputs(batch=3, tokens=1))

    inputs = delta_net_inputs(3)
    assert_counted_alike(lambda *x: delta_net_step(*x, 1e-6), stock, *inputs, passes=[False])


def test_attention():
    def stock(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):  # torch does not count its own fused CPU kernel
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    inputs = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 11, 8), torch.randn(2, 2, 11, 5)
    assert_counted_alike(cpuops.decode_attention, stock, *inputs)
    assert_counted_alike(cpuops.encoder_attention, stock, *inputs)


def test_a_packed_model_counts_as_the_frozen_dense_one():
    def total(model):
        embeddings = torch.randn(1, 5, model.config.hidden_size, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            model(inputs_embeds=embeddings, use_cache=False).logits.sum().backward()
        return counter.get_total_flops()

    ours, dense = map(copy.deepcopy, models.pair("qwen2"))
    assert total(ours) == total(dense.requires_grad_(False)) > 0


def test_only_ops_without_products_lack_a_count():
    counted = FlopCounterMode().flop_registry
    kinds = ("silu", "situ", "gelu", "_norm", "_pack", "_unpack", "_embedding", "_quantize")
    uncounted = {name for name in OP_NAMES if getattr(ops, name) not in counted}
    assert uncounted == {name for name in OP_NAMES if any(kind in name for kind in kinds)}

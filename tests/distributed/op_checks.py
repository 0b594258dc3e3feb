"""Each op on DTensors gives the float64 oracle's results, split as promised."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode

import torch_cpuops as cpuops
from tests import oracles
from tests.models.small_models import native_calls
from tests.support import assert_near, delta_inputs, delta_state, ternary
from torch_cpuops import pq2
from torch_cpuops.packed.recurrence import packed_recurrence

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


def spread(mesh, x, placement):
    placements = list(placement) if isinstance(placement, tuple) else [placement]
    return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)


def as_tuple(results):
    return tuple(x for x in (results if isinstance(results, tuple) else [results]) if x is not None)


def compare(mesh, function, oracle, inputs, placements, expected, *, moves=False):
    """Results and gradients. Unless it `moves`, neither pass may communicate."""
    sharded = [
        spread(mesh, *pair).requires_grad_() for pair in zip(inputs, placements, strict=True)
    ]
    wholes = [x.double().requires_grad_() for x in inputs]
    answers = as_tuple(oracle(*wholes))[: len(expected)]
    seeds = [torch.randn(answer.shape) for answer in answers]
    with CommDebugMode() as traffic:
        results = as_tuple(function(*sharded))
        assert [result.placements for result in results] == [as_tuple(p) for p in expected]
        given = [spread(mesh, *pair) for pair in zip(seeds, expected, strict=True)]
        gradients = torch.autograd.grad(results, sharded, given)
    assert bool(traffic.get_total_counts()) == moves
    answers += torch.autograd.grad(answers, wholes, [seed.double() for seed in seeds])
    for result, answer in zip((*results, *gradients), answers, strict=True):
        assert_near(result.full_tensor(), answer)


def of_halves(oracle):
    return lambda x: oracle(*x.chunk(2, -1))


def check_activations_split_by_row_and_by_column(mesh):
    gate, up = torch.randn(2, 3, 5, 7)
    for name in ("silu_and_mul", "situ_glu", "gelu_and_mul"):
        function, oracle = getattr(cpuops, name), getattr(oracles, name)
        for split in (R, S0, S1, S2):
            compare(mesh, function, oracle, [gate, up], [split, split], [split])
        compare(mesh, function, oracle, [gate, up], [R, S2], [S2])
        compare(mesh, function, oracle, [gate, up], [S1, S2], [S1], moves=True)
        both = torch.cat([gate, up], -1)
        compare(mesh, function, of_halves(oracle), [both], [S1], [S1])
        compare(mesh, function, of_halves(oracle), [both], [S2], [R], moves=True)
    for split in (S0, S2):
        compare(mesh, cpuops.gelu, oracles.gelu, [gate], [split], [split])


def check_a_rank_may_have_no_rows(mesh):
    inputs = [torch.randn(1, 8), torch.randn(8)]
    compare(mesh, cpuops.rms_norm, oracles.rms_norm, inputs, [S0, R], [S0])


def check_partial_sums_are_added_first(mesh):
    parts = torch.randn(2, 3, 8)
    x = DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Partial()])
    assert_near(cpuops.gelu(x).full_tensor(), oracles.gelu(parts.sum(0)))


def check_the_norm_splits_by_row(mesh):
    inputs = [torch.randn(3, 5, 8), torch.randn(8), torch.randn(3, 5, 8)]

    def gated(norm):
        return lambda x, weight, gate: norm(x, weight, gate=gate)

    plain, with_gate = (
        (cpuops.rms_norm, oracles.rms_norm),
        map(gated, (cpuops.rms_norm, oracles.rms_norm)),
    )
    compare(mesh, *with_gate, inputs, [S1, R, S1], [S1])
    compare(mesh, *plain, inputs[:2], [S0, R], [S0])
    compare(mesh, *plain, inputs[:2], [S2, S0], [R], moves=True)


def check_layer_norm_keeps_a_broadcast_axis_whole(mesh):
    def modulated(norm):
        return lambda x, w, residual, a, b: norm(x, w, residual=residual, scale=a, shift=b)

    norms = modulated(cpuops.layer_norm), modulated(oracles.layer_norm)
    inputs = [torch.randn(shape) for shape in ((3, 5, 8), (8,), (3, 5, 8), (3, 1, 8), (5, 8))]
    compare(mesh, *norms, inputs, [S0, R, S0, S0, R], [S0])
    compare(mesh, *norms, inputs, [S1, R, S1, R, S0], [S1])


def check_the_delta_rule_splits_by_batch_and_by_head(mesh):
    def with_state(rule, **options):
        return lambda *x: rule(*x[:5], initial_state=x[5], **options)

    ours = with_state(cpuops.gated_delta_rule, output_final_state=True)
    for per_channel in (False, True):
        inputs = delta_inputs(3, 5, (2, 4), (4, 6), per_channel=per_channel)
        state = delta_state(inputs)
        for split, of_state in ((S0, S0), (S2, S1)):
            compare(
                mesh,
                cpuops.gated_delta_rule,
                oracles.gated_delta_rule,
                inputs,
                [split] * 5,
                [split],
            )
            placements, oracle = [split] * 5 + [of_state], with_state(oracles.gated_delta_rule)
            compare(mesh, ours, oracle, [*inputs, state], placements, [split, of_state])


def check_the_delta_rule_gathers_what_it_cannot_split(mesh):
    rules = cpuops.gated_delta_rule, oracles.gated_delta_rule
    compare(mesh, *rules, delta_inputs(1, 6, (2, 4), (4, 6)), [S1] * 5, [R], moves=True)
    compare(mesh, *rules, delta_inputs(1, 6, (3, 6), (4, 6)), [S2] * 5, [R], moves=True)
    packed = [partial(rule, cu_seqlens=torch.tensor([0, 2, 6])) for rule in rules]
    compare(mesh, *packed, delta_inputs(1, 6, (2, 4), (4, 6)), [S2] * 5, [S2])
    compare(mesh, *packed, delta_inputs(1, 6, (2, 4), (4, 6)), [S0] * 5, [R], moves=True)


def check_the_convolution_splits_by_channel_and_by_batch(mesh):
    def with_state(conv, **options):
        return lambda *x: conv(*x[:3], activation="silu", initial_state=x[3], **options)

    plain = cpuops.causal_conv1d, oracles.causal_conv1d
    both = with_state(plain[0], output_final_state=True), with_state(plain[1])
    inputs = [torch.randn(shape) for shape in ((3, 5, 6), (5, 4), (5,), (3, 5, 3))]
    compare(mesh, *both, inputs, [S1, S0, S0, S1], [S1, S1])
    compare(mesh, *both, inputs, [S0, R, R, S0], [S0, S0])
    compare(mesh, *plain, inputs[:2], [S0, R], [S0])
    compare(mesh, *plain, inputs[:2], [S2, R], [R], moves=True)

    time_major = spread(mesh, inputs[0].mT.contiguous(), S1).mT
    out, _ = cpuops.causal_conv1d(time_major, spread(mesh, inputs[1], R))
    assert_near(out.mT.view(-1).full_tensor(), plain[1](*inputs[:2])[0].mT.flatten())


def check_a_mesh_of_two_axes(_):
    inputs = delta_inputs(2, 5, (2, 4), (4, 6))
    for ranks in ([[0, 1]], [[0], [1]]):
        rules = cpuops.gated_delta_rule, oracles.gated_delta_rule
        compare(DeviceMesh("cpu", ranks), *rules, inputs, [(S0, S2)] * 5, [(S0, S2)])


def check_states_and_outs_are_written_where_they_lie(mesh):
    inputs = delta_inputs(2, 1, (2, 4), (4, 6))
    pool, slots = delta_state(inputs, 3), torch.tensor([2, 0])
    sharded, state = [spread(mesh, x, R) for x in inputs], spread(mesh, pool, S1)
    out = cpuops.gated_delta_rule_update(*sharded, state, state_indices=slots)
    answer, pool[slots] = (x.float() for x in oracles.gated_delta_rule(*inputs, None, pool[slots]))
    assert_near(out.full_tensor(), answer)
    assert_near(state.full_tensor(), pool)
    with pytest.raises(ValueError, match="state is written in place"):
        cpuops.gated_delta_rule_update(*sharded, spread(mesh, pool, S0), state_indices=slots)

    x, past, weight = torch.randn(2, 6, 1), torch.randn(2, 6, 3), torch.randn(6, 4)
    state = spread(mesh, past, R)
    out = cpuops.causal_conv1d_update(spread(mesh, x, S1), state, spread(mesh, weight, S0))
    answers = oracles.causal_conv1d(x, weight, initial_state=past)
    assert_near(out.full_tensor(), answers[0])
    assert_near(state.to_local(), answers[1])

    out = spread(mesh, torch.zeros(6, 2), S1)
    cpuops.silu_and_mul(*(spread(mesh, half, S0) for half in weight.chunk(2, 1)), out=out)
    assert_near(out.full_tensor(), oracles.silu_and_mul(*weight.chunk(2, 1)))


def check_attention_splits_by_head(mesh):
    inputs = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    out = cpuops.decode_attention(*(spread(mesh, x, S1) for x in inputs))
    assert out.placements == (S1,)
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_near(out.full_tensor(), attend(*(x.double() for x in inputs), enable_gqa=True))

    mask = torch.rand(2, 1, 1, 5) < 0.7
    for split, result in ((S0, S0), (S1, Shard(2))):
        parts = [spread(mesh, x, split) for x in inputs]
        out = cpuops.encoder_attention(*parts, spread(mesh, mask, Replicate()))
        assert out.placements == (result,)
        assert_near(out.full_tensor(), oracles.encoder_attention(*inputs, mask))
    for name, result in (("decode_attention", S1), ("encoder_attention", S2)):
        compare(mesh, getattr(cpuops, name), getattr(oracles, name), inputs, [S1] * 3, [result])


def check_packed_products_split_by_row(mesh):
    blocks, weight = ternary(5, 128)
    matrix = pq2.pack(blocks)

    def product(x, bias):
        return cpuops.pq2_gemm(x, matrix, bias, activations="float")

    inputs = [torch.randn(2, 3, 128), torch.randn(5)]
    compare(mesh, product, lambda x, bias: x @ weight.T + bias, inputs, [S1, R], [S1])
    with torch.inference_mode():  # where DTensor meets pq2_gemm itself
        out = product(spread(mesh, inputs[0], S1), spread(mesh, inputs[1], R))
        assert out.placements == (S1,)
        assert_near(out.full_tensor(), inputs[0].double() @ weight.T + inputs[1])
    layers = [cpuops.PQ2Linear.from_blocks(blocks, activations="float")] * 2
    for out in cpuops.packed.project(spread(mesh, inputs[0], S1), layers):
        assert out.placements == (S1,)
        assert_near(out.full_tensor(), inputs[0].double() @ weight.T)


def check_experts_with_biases_and_no_gate_split_by_row(mesh):
    (up_blocks, up), (down_blocks, down) = ternary(128, 128), ternary(5, 128)
    stacks = [cpuops.packed.pack(blocks[None], "PQ2_0") for blocks in (up_blocks, down_blocks)]
    bias, indices = torch.randn(1, 128), torch.zeros(4, 1, dtype=torch.int64)
    options = {"activation": "relu2", "activations": "float", "up_bias": spread(mesh, bias, R)}

    def experts(x, weights):
        return cpuops.packed_experts(x, None, *stacks, indices, weights, **options)

    def oracle(x, weights):
        return (x @ up.T + bias).relu().square() @ down.T * weights

    compare(mesh, experts, oracle, [torch.randn(4, 128), torch.rand(4, 1)], [S0, S0], [S0])


def check_the_recurrence_splits_by_sequence(mesh):
    matrix = pq2.pack(ternary(512, 128)[0])

    def steps(x, hidden, cell, bias):  # in float64 it is the composite
        return packed_recurrence(x, hidden, cell, matrix.data, "PQ2_0", bias, activations="float")

    inputs = [torch.randn(3, 4, 512), *torch.randn(2, 4, 128), torch.randn(512)]
    compare(mesh, steps, steps, inputs, [S1, S0, S0, R], [S1, S0, S0])


def check_the_kernels_run(mesh):
    x = spread(mesh, torch.randn(4, 8), S0).requires_grad_()
    with native_calls() as calls:
        cpuops.silu_and_mul(x).sum().backward()
    assert calls["silu_and_mul"] and calls["silu_and_mul_backward"]


def check_a_compiled_function(mesh):
    inputs = [torch.randn(4, 8), torch.randn(8)]
    x, weight = spread(mesh, inputs[0], S0).requires_grad_(), spread(mesh, inputs[1], R)
    out = torch.compile(cpuops.rms_norm, backend="aot_eager", fullgraph=True)(x, weight)
    out.full_tensor().sum().backward()
    whole = inputs[0].requires_grad_()
    (answer := oracles.rms_norm(whole, inputs[1])).sum().backward()
    assert_near(out.full_tensor(), answer)
    assert_near(x.grad.full_tensor(), whole.grad)


def check_wrong_arguments_fail_on_every_rank(mesh):
    x = spread(mesh, torch.randn(4, 8), S0)
    with pytest.raises(TypeError, match="weight must be a DTensor"):
        cpuops.rms_norm(x, torch.ones(8))
    with pytest.raises(ValueError, match="up must have shape"):  # the first rank's shards agree
        cpuops.silu_and_mul(x, spread(mesh, torch.randn(3, 8), S0))
    with pytest.raises(ValueError, match="up must be on"):
        cpuops.silu_and_mul(x, spread(DeviceMesh("cpu", [[0, 1]]), torch.randn(4, 8), (R, R)))

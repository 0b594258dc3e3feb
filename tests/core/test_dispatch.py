"""When the kernel runs and when the composite does, and what autograd makes of each."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import torch_cpuops as cpuops
from tests import samples
from tests.samples.raw import written_names
from tests.support import (
    OpsCalled,
    assert_near,
    assert_same_bits,
    delta_inputs,
    random_rotation,
    ternary,
    ternary_linear,
)
from torch_cpuops import pq2

SMOOTH = {n: s for n, s in samples.DIFFERENTIABLE.items() if s.chosen.get("activations") != "int8"}
WIDENED = samples.ALL["widened"]  # its gradients are two more calls of the same op
WITH_BACKWARD_OP = {name: sample for name, sample in samples.ALL.items() if sample.entry.backward}
UNPACKED = {name: sample for name, sample in samples.ALL.items() if not sample.has_packed_weights}


@samples.each(samples.ALL)
def test_the_kernel_runs_unless_switched_off(sample):
    inputs = sample.inputs(3)
    with OpsCalled() as called:
        results = samples.run(sample.function, inputs, sample.differentiable)
    backward = [f"{sample.op}_backward"] if sample in WITH_BACKWARD_OP.values() else []
    assert called.names == ([sample.op] * 3 if sample is WIDENED else [sample.op, *backward])
    with cpuops.disabled(), OpsCalled() as called:
        composites = samples.run(sample.function, inputs, sample.differentiable)
    assert called.names == []
    for result, composite in zip(results, composites, strict=True):
        assert result.dtype == composite.dtype
        assert_near(result.float(), composite)
    assert results[0].stride() == composites[0].stride()


@samples.each(SMOOTH)
def test_float64_keeps_its_precision(sample):
    inputs = [x.double() if x.is_floating_point() else x for x in sample.inputs(2)]
    step = 1e-6 * torch.randn_like(inputs[0])

    def first(x):
        return samples.as_tuple(sample.function(x, *inputs[1:]))[0]

    _, tangent = torch.func.jvp(first, (inputs[0],), (step,))
    assert_near(tangent, (first(inputs[0] + step) - first(inputs[0] - step)) / 2, 1e-7)


@samples.each(UNPACKED)
def test_meta_tensors(sample):
    inputs = sample.inputs(3)
    results = samples.as_tuple(sample.function(*(x.to("meta") for x in inputs)))
    for result, expected in zip(results, samples.as_tuple(sample.function(*inputs)), strict=True):
        assert (result.device.type, result.shape) == ("meta", expected.shape)


def test_packed_layers_follow_to_device():
    parts = (ternary_linear(128, 128, rotation=random_rotation(128)) for _ in range(3))
    embedding = pq2.PQ2Embedding.from_blocks(ternary(9, 128)[0])
    model = torch.nn.Sequential(embedding, pq2.PQ2MLP(*parts, cpuops.SiluAndMul()))
    out = copy.deepcopy(model).to("meta")(torch.tensor([1, 2], device="meta"))
    assert (out.device.type, out.shape) == ("meta", (2, 128))


@samples.each(samples.FUNCTIONAL)
def test_vmap(sample):
    first, second = sample.inputs(3), sample.inputs(3)
    mapped = torch.vmap(sample.function)(*map(torch.stack, zip(first, second, strict=True)))
    for i, inputs in enumerate((first, second)):
        expected = samples.as_tuple(sample.function(*inputs))
        for result, wanted in zip(samples.as_tuple(mapped), expected, strict=True):
            assert_near(result[i], wanted)


@samples.each(samples.DIFFERENTIABLE)
def test_transforms_and_forward_mode_agree_with_the_native_backward(sample):
    x, *rest = sample.inputs(3)

    def loss(x):
        return samples.as_tuple(sample.function(x, *rest))[0].sin().sum()

    leaf, direction = x.clone().requires_grad_(), torch.randn_like(x)
    (gradient,) = torch.autograd.grad(loss(leaf), leaf)
    assert_near(torch.func.grad(loss)(x), gradient)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, direction))).tangent
    terms = gradient * direction
    assert (tangent - terms.sum()).abs() < 1e-5 * terms.abs().sum()


def test_a_raw_op_refuses_a_tangent_rather_than_dropping_it():
    x = torch.randn(2, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.ops.cpuops.silu_and_mul(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError):
        torch.func.jvp(torch.ops.cpuops.silu_and_mul, (x,), (x,))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: torch.ops.cpuops.silu_and_mul(x).sum())(x)


@samples.each(WITH_BACKWARD_OP)
def test_double_backward_raises_natively_and_works_through_the_composite(sample):
    x, *rest = sample.inputs(2)

    def second_derivative():
        loss = samples.as_tuple(sample.function(x.requires_grad_(), *rest))[0].square().sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    with pytest.raises(RuntimeError, match=f"derivative for cpuops::{sample.op}_backward"):
        second_derivative()
    with cpuops.disabled():
        assert second_derivative().abs().max() > 0


@samples.each(samples.IN_PLACE)
def test_in_place_calls_refuse_gradients_and_write_nothing(backend, sample):
    for needy in range(len(sample.inputs(2))):
        inputs = sample.inputs(2)
        before = [x.clone() for x in inputs]
        inputs[needy].requires_grad_()
        with pytest.raises(ValueError, match="requires a gradient"):
            sample.function(*inputs)
        assert_same_bits(inputs, before)


@samples.each(samples.IN_PLACE)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_exactly_the_written_tensors_get_a_new_version(sample, mode):
    inputs = sample.inputs(2)
    before = [(x.clone(), x._version) for x in inputs]
    with mode():
        sample.function(*inputs)
    written = [not torch.equal(x, old) for x, (old, _) in zip(inputs, before, strict=True)]
    assert sum(written) == len(written_names(sample.op))
    assert [x._version > old for x, (_, old) in zip(inputs, before, strict=True)] == written


@samples.each(UNPACKED)
def test_autocast_changes_nothing_but_the_products(backend, sample):
    inputs = sample.inputs(3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        results = samples.run(sample.function, inputs, False)
    assert_same_bits(results, samples.run(sample.function, inputs, False))


def test_core_ops_need_only_their_required_arguments():
    ops, x, inputs = torch.ops.cpuops, torch.randn(2, 128), delta_inputs()
    packed = pq2.pack(ternary(5, 128)[0])
    assert_same_bits(ops.silu_and_mul(x), cpuops.silu_and_mul(x))
    assert_same_bits(ops.situ_glu(x), cpuops.situ_glu(x))
    assert_same_bits(ops.gated_delta_rule(*inputs)[0], cpuops.gated_delta_rule(*inputs)[0])
    assert_same_bits(ops.pq2_gemm(x, packed.data, packed.out_features), cpuops.pq2_gemm(x, packed))


class Probe(cpuops.CustomOp):
    def forward_cpu(self, x):
        return "kernel"

    def forward_native(self, x):
        return "composite"


def test_a_custom_op_chooses_for_each_call_and_each_thread():
    layer, x = Probe(), torch.zeros(1)
    assert [layer(x), layer(x.double()), layer(x=x.to("meta"))] == ["kernel", *["composite"] * 2]
    assert layer(x.long().to("meta")) == "composite"
    with cpuops.disabled(), ThreadPoolExecutor(1) as other_thread:
        with cpuops.disabled():
            pass
        assert [layer(x), other_thread.submit(layer, x).result()] == ["composite", "kernel"]
    assert layer(x) == "kernel"
    with pytest.raises(NotImplementedError, match="needs forward_cpu or forward_native"):
        cpuops.CustomOp()(x)


def test_a_tensor_is_refused_as_a_number_since_it_would_get_no_gradient(backend):
    x, inputs, number = torch.ones(2, 4), delta_inputs(), torch.tensor(0.5, requires_grad=True)
    calls = [
        lambda value: cpuops.situ_glu(x, beta=value),
        lambda value: cpuops.situ_glu(x, linear_beta=value),
        lambda value: cpuops.rms_norm(x, x[0], eps=value),
        lambda value: cpuops.gated_delta_rule(*inputs, scale=value)[0],
    ]
    for call in calls:
        assert_near(call(np.float32(0.5)), call(0.5))
        with pytest.raises(TypeError, match="must be a number, got Tensor"):
            call(number)

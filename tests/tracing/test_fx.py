"""`torch.fx.symbolic_trace` gives a graph that runs the same kernels as the eager call."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

import torch_cpuops as cpuops
from tests.misuse.every_layer import EveryLayer
from tests.models.small_models import build, native_calls
from tests.samples import ALL, each, run
from tests.support import assert_same_bits, delta_inputs, delta_state, random_rotation
from torch_cpuops import packed


class Calling(nn.Module):
    """A parent of `layer`, with one input."""

    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def assert_runs_alike(traced, eager, *args, **kwargs):
    with native_calls() as expected_calls:
        expected = eager(*args, **kwargs)
    with native_calls() as calls:
        assert_same_bits(traced(*args, **kwargs), expected)
    assert calls == expected_calls
    assert calls


@pytest.fixture(scope="module")
def layers():
    """For each class: a layer, and the arguments of a call."""
    model, x, tokens = EveryLayer(), torch.randn(2, 5, 128), torch.randint(50, (2, 5))
    model.router.rotation = random_rotation(128)
    rule = delta_inputs()
    cache = torch.randn(2, 2, 9, 8)
    calls = [
        *((layer, x) for layer in (model.linear, model.router, model.mlp, model.shared)),
        *((layer, x) for layer in (model.gelu, *model.gates[:2], cpuops.RMSNorm((5, 128)))),
        (cpuops.LayerNorm(128), x, x.flip(0), x[:, :1], x[0]),
        (model.gates[2], x, x.flip(0)),
        (model.embedding, tokens),
        (model.table, tokens),
        (model.experts, x[0], tokens.T % 3, torch.rand(5, 2)),
        (model.conv, x.mT),
        (model.rule, *rule),
        (cpuops.DecodeAttention(), torch.randn(2, 4, 1, 8), cache, cache, torch.tensor([0, 3])),
        (
            cpuops.EncoderAttention(),
            torch.randn(2, 4, 3, 8),
            cache,
            cache,
            cache[:, :1, None, :, 0] > 0,
        ),
    ]
    keywords = {model.rule: {"initial_state": delta_state(rule), "output_final_state": True}}
    return {type(layer): (layer, args, keywords.get(layer, {})) for layer, *args in calls}


PUBLIC = [getattr(cpuops, name) for name in cpuops.__all__]
KINDS = [kind for kind in PUBLIC if inspect.isclass(kind) and cpuops.CustomOp in kind.__mro__[1:]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_alone(kind, layers):
    layer, args, kwargs = layers[kind]
    traced = fx.symbolic_trace(layer)
    assert_runs_alike(traced, layer, *args, **kwargs)
    assert_runs_alike(pickle.loads(pickle.dumps(traced)), layer, *args, **kwargs)


def test_layers_are_leaves_that_keep_their_state_and_gradients():
    model, tokens = EveryLayer(), torch.randint(50, (2, 5))
    traced = copy.deepcopy(fx.symbolic_trace(model))
    assert_runs_alike(traced, model, tokens)
    assert set(traced.state_dict()) == set(model.state_dict())
    for module in (model, traced):
        module(tokens).sum().backward()
    assert_same_bits(traced.norm.weight.grad, model.norm.weight.grad)
    ShapeProp(traced).propagate(tokens)
    (node,) = traced.graph.find_nodes(op="call_module", target="mlp")
    assert node.meta["tensor_meta"].shape == (2, 5, 128)


FUNCTIONS = {
    name: sample
    for name, sample in ALL.items()
    if not sample.entry.layer or sample.op == "packed_linear"
}


@each(FUNCTIONS)
def test_a_function(sample):
    inputs = sample.inputs(3)
    traced = fx.symbolic_trace(lambda xs: sample.function(*(xs[i] for i in range(len(inputs)))))
    traced = pickle.loads(pickle.dumps(traced))
    with native_calls() as calls:
        found = run(lambda *xs: traced(xs), inputs, sample.differentiable)
    assert calls[sample.op]
    assert_same_bits(found, run(sample.function, inputs, sample.differentiable))


def test_the_other_functions(layers):
    experts, (x, indices, weights), _ = layers[cpuops.PackedExperts]
    stacks = experts.stacks
    linear = layers[cpuops.PackedLinear][0]

    def call(linear, x):
        routed = cpuops.packed_experts(x, *stacks, indices, weights, activation="gelu")
        q = cpuops.rms_norm(routed, eps=None)[None, None]
        out = cpuops.decode_attention(q, q, q, scale=1 / q.shape[-1])
        return packed.project(cpuops.gelu_and_mul(out, q, approximate="tanh"), [linear])[0]

    model = Calling(linear, call)
    assert_same_bits(fx.symbolic_trace(model)(x), model(x))


def test_a_write_is_not_dead_code():
    def advance(x, state, weight, out):
        cpuops.causal_conv1d_update(x, state, weight)
        cpuops.gelu(x, out=out)

    traced = fx.symbolic_trace(advance)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    x, state, out = torch.randn(1, 2, 3), torch.zeros(1, 2, 3), torch.zeros(1, 2, 3)
    traced(x, state, torch.ones(2, 4), out)
    assert_same_bits((state, out), (x, cpuops.gelu(x)))


def test_the_graph_chooses_between_kernel_and_composite_when_it_runs():
    model = Calling(cpuops.RMSNorm(8), lambda norm, x: cpuops.silu_and_mul(norm(x)))
    traced, x = fx.symbolic_trace(model).double(), torch.randn(2, 8).double()
    assert_same_bits(traced(x), model(x))


class Shifted(cpuops.GELU):
    def forward(self, x):
        return super().forward(x) + 1


def hooked(layer):
    layer.register_forward_hook(lambda _layer, _inputs, out: out + 1)
    return layer


def wrapped(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) + 1
    return layer


@pytest.mark.parametrize(
    "layer",
    [
        Shifted(),
        Calling(Shifted()),
        Calling(hooked(cpuops.GELU())),
        Calling(wrapped(cpuops.GELU())),
    ],
)
def test_code_around_a_layer_runs_once(layer):
    assert_runs_alike(fx.symbolic_trace(layer), lambda x: cpuops.gelu(x) + 1, torch.randn(4))


def test_a_layer_without_named_inputs_says_how_to_trace_it():
    class Sum(cpuops.CustomOp):
        def forward_native(self, *terms):
            return sum(terms)

    with pytest.raises(fx.proxy.TraceError, match=r"takes \*terms: trace a module that calls"):
        fx.symbolic_trace(Sum())
    assert fx.symbolic_trace(Calling(Sum()))(torch.ones(())) == 1


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["model.layers.0.input_layernorm", "model.layers.0.mlp"]),
        ("phi3", ["model.layers.0.mlp"]),
        ("gemma3", ["model.layers.0.mlp", "model.norm"]),
        ("gpt2", ["transformer.h.0.mlp.act"]),
        ("qwen3_5", ["model.layers.0.linear_attn"]),
    ],
)
def test_patched_modules_keep_their_kernels(family, names):
    model = build(family)
    cpuops.patch(model)
    parts = nn.Sequential(*map(model.get_submodule, names))
    assert_runs_alike(fx.symbolic_trace(parts), parts, torch.randn(2, 5, 32))


def test_a_patched_mlp_shows_its_projections_and_a_hook_runs_once():
    model, x = build("llama").model, torch.randn(2, 5, 32)
    parts = nn.Sequential(hooked(model.norm), model.layers[0].mlp)
    expected = parts(x)
    cpuops.patch(model)
    traced = fx.symbolic_trace(parts)
    assert traced.graph.find_nodes(op="call_module", target="1.up_proj")
    torch.testing.assert_close(traced(x), expected)

"""A loaded model's fused decode step must not skip whatever is done to the model."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.support import OpsCalled
from torch_cpuops.gguf import load_gguf

from .tiny_models import PROMPT


@pytest.fixture
def load(contents, path):
    contents.write(path)
    return lambda: load_gguf(path, activations="float")


@torch.no_grad()
def step(model, cache):
    return model(PROMPT[:, :1], cache=cache).logits


@torch.no_grad()
def started(model):
    cache = model(PROMPT).cache
    step(model, cache)
    return cache


def halve(module, inputs, output):
    return output / 2


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


def steer(layer):
    class Steered(type(layer)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) + 1

    layer.__class__ = Steered


def new_parameter(module, name, like):
    setattr(module, name, nn.Parameter(torch.linspace(-1, 1, like.numel()).view(like.shape)))


CHANGES = {
    "hook": lambda layer: layer.mlp.up_proj.register_forward_hook(halve),
    "hook on the mixer": lambda layer: layer.linear_attn.register_forward_hook(halve),
    "hook on a norm": lambda layer: layer.linear_attn.norm.register_forward_hook(halve),
    "override": lambda layer: setattr(layer.input_layernorm, "forward", torch.tanh),
    "new override": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "child": lambda layer: setattr(layer, "mlp", nn.Identity()),
    "grandchild": lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()),
    "class": lambda layer: setattr(layer.linear_attn.in_proj_b, "__class__", Halved),
    "class of the layer": steer,
    "attribute": lambda layer: setattr(layer.post_attention_layernorm, "eps", 0.5),
    "parameter": lambda layer: new_parameter(layer.linear_attn, "A_log", layer.linear_attn.A_log),
    "bias": lambda layer: new_parameter(layer.linear_attn.in_proj_a, "bias", torch.empty(4)),
    "buffer": lambda layer: layer.mlp.down_proj.signs.neg_(),
    "values": lambda layer: layer.input_layernorm.weight.data.add_(1),
    "parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.input_layernorm, "weight", nn.Sigmoid()
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_steps_takes_effect(load, change):
    fused, stock, _ = models = load(), load(), load()
    cpuops.unpatch(stock)
    caches = [started(model) for model in models]
    for model in (fused, stock):
        change(model.model.layers[0])
    found, expected, before = map(step, models, caches)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, before, atol=1e-3)


def test_a_global_hook_sees_every_part(load):
    model, seen = load(), []
    cache = started(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        step(model, cache)
    layer = model.model.layers[0]
    assert {layer.input_layernorm, layer.linear_attn.in_proj_a, layer.mlp.up_proj} <= set(seen)


def test_a_hook_may_turn_a_decay_off(load):
    fused, stock = load(), load()
    cpuops.unpatch(stock)
    for model in (fused, stock):
        gate = model.model.layers[0].linear_attn.in_proj_a
        gate.register_forward_hook(lambda _, __, out: torch.full_like(out, -torch.inf))
    found, expected = (step(model, started(model)) for model in (fused, stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_switch_turns_the_kernels_off(load):
    model = load()
    cache = started(model)
    with cpuops.disabled(), OpsCalled() as recorder:
        step(model, cache)
    assert recorder.names == []


def test_a_model_that_has_decoded_can_be_pickled_and_freed(load):
    model = load()
    cache = started(model)
    clone, clone_cache = pickle.loads(pickle.dumps((model, cache)))
    assert torch.equal(step(clone, clone_cache), step(model, cache))

    matrix = weakref.ref(model.model.layers[0].mlp.up_proj.packed_data)
    gc.disable()
    try:
        del model
        assert matrix() is None
    finally:
        gc.enable()

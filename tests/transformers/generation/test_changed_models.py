"""Whatever is done to a model takes effect in `generate`, and costs only that layer its plan."""

import copy

import pytest
import torch
from torch import nn
from transformers import DynamicCache

import torch_cpuops as cpuops
from tests.gguf.test_changed_models import CHANGES, halve, new_parameter
from tests.support import assert_near
from torch_cpuops.transformers import describe_plan
from torch_cpuops.transformers.generation.plan import Plan

from .models import answer, assert_alike, fresh, pair, planned, prompt

MASK = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
STILL_PLANNED = {*CHANGES} - {name for name in CHANGES if "hook" in name or "override" in name}
STILL_PLANNED.remove("class of the layer")


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.change = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)) / 16

    def forward(self, x):
        return self.base(x) + x @ self.change


def load_other_weights(layer):
    generator, state = torch.Generator().manual_seed(0), layer.state_dict()
    blocks = state["self_attn.o_proj.blocks"]
    state["self_attn.o_proj.blocks"] = blocks[torch.randperm(len(blocks), generator=generator)]
    layer.load_state_dict(state)


def double_hidden(module, inputs, output):
    output.last_hidden_state *= 2


def second(model):
    return model.model.layers[1]


# Each with the layers that stay in the plan.
OTHER_CHANGES = {
    "LoRA": (lambda m: setattr(second(m).self_attn, "o_proj", LoRA(second(m).self_attn.o_proj)), 2),
    "state dict": (lambda m: load_other_weights(second(m)), 2),
    "scaling": (lambda m: setattr(second(m).self_attn, "scaling", 1.0), 2),
    "layer": (lambda m: second(m).register_forward_hook(lambda _, __, out: out + 1), 1),
    "router": (lambda m: second(m).mlp.gate.register_forward_pre_hook(lambda _, x: -x[0]), 1),
    "router's weight": (
        lambda m: new_parameter(second(m).mlp.gate, "weight", torch.empty(5, 256)),
        2,
    ),
    "top k": (lambda m: setattr(second(m).mlp.gate, "top_k", 4), 2),
    "experts": (lambda m: second(m).mlp.experts.register_forward_hook(halve), 1),
    "shared gate": (lambda m: second(m).mlp.shared_expert_gate.register_forward_hook(halve), 1),
    "embedding": (lambda m: m.model.embed_tokens.register_forward_hook(halve), 2),
    "rotary": (lambda m: m.model.rotary_emb.inv_freq.mul_(2), 2),
    "last norm": (lambda m: m.model.norm.register_forward_hook(halve), 2),
    "head": (lambda m: m.lm_head.register_forward_hook(halve), 2),
    "text model": (lambda m: m.model.register_forward_hook(double_hidden), 0),
}


def check(name, change, planned_layers):
    model, stock, inputs = fresh(name), fresh(name), prompt(7, batch=2)
    cpuops.unpatch(stock)
    before = answer(model, inputs, attention_mask=MASK)
    change(model)
    change(stock)
    with planned() as counts:
        found, expected = (answer(each, inputs, attention_mask=MASK) for each in (model, stock))
    assert counts.layers == 4 * planned_layers
    assert_alike(found, expected)
    assert not torch.allclose(found[1], before[1], atol=1e-3)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_delta_net_layer(name):
    check("qwen35", lambda model: CHANGES[name](model.model.layers[0]), 1 + (name in STILL_PLANNED))


@pytest.mark.parametrize("name", OTHER_CHANGES)
def test_a_change_to_another_part(name):
    check("qwen35moe", *OTHER_CHANGES[name])


def test_weights_that_are_not_renormalized():
    check("qwen3moe", lambda model: setattr(second(model).mlp.gate, "norm_topk_prob", False), 2)


def test_a_forward_replaced_on_the_class(monkeypatch):
    kind = type(second(pair("llama")[0]))

    def shifted(self, *args, forward=kind.forward, **kwargs):
        return forward(self, *args, **kwargs) + 1

    shifted.__wrapped__ = kind.forward
    check("llama", lambda _: monkeypatch.setattr(kind, "forward", shifted), 0)


def test_hooks_on_the_model_and_global_ones_see_every_step():
    model, seen = fresh("llama"), []
    with model.register_forward_hook(lambda module, *_: seen.append(module)):
        answer(model, prompt(5))
    assert seen == [model] * 4
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        answer(model, prompt(5))
    assert seen.count(second(model).mlp.up_proj) == 4


def test_the_switch_turns_the_plan_off():
    with cpuops.disabled(), planned() as counts:
        answer(pair("llama")[0], prompt(5))
    assert counts.calls == 0


def test_the_report_names_the_cause():
    model = fresh("llama")
    second(model).mlp.up_proj.register_forward_hook(halve)
    (left,) = describe_plan(model).left
    assert left.name == "model.layers.1"
    assert left.detail == "a hook or another forward is on its PackedLinear"
    (left,) = describe_plan(pair("llama")[1]).left
    assert "call fuse" in left.detail


@pytest.mark.parametrize("is_renumbered", [False, True])
def test_layers_that_have_changed_places(is_renumbered):
    def swap(model):
        model.model.layers = nn.ModuleList(reversed(model.model.layers))
        second(model).register_forward_hook(lambda *_: None)
        for index, layer in enumerate(model.model.layers if is_renumbered else []):
            layer.self_attn.layer_idx = index

    check("llama", swap, 1)


def test_a_window_applies_whatever_the_cache():
    model, stock = fresh("qwen3moe"), fresh("qwen3moe")
    cpuops.unpatch(stock)
    before = answer(model, prompt(9))
    model.config.sliding_window = stock.config.sliding_window = 3
    found, expected = (answer(each, prompt(9), cache=DynamicCache()) for each in (model, stock))
    assert_alike(found, expected)
    assert not torch.allclose(found[1], before[1], atol=1e-3)


DURING_THE_CALL = {
    "hook": lambda model: second(model).mlp.register_forward_hook(halve),
    "hook on the model": lambda model: model.model.register_forward_hook(double_hidden),
    "module": lambda model: setattr(second(model), "mlp", nn.Identity()),
    "weight": lambda model: second(model).mlp.up_proj.weight.zero_(),
}


@pytest.mark.parametrize("change", DURING_THE_CALL)
def test_a_change_between_two_steps_takes_effect(change):
    def answer_of(model):
        def change_once(tokens, scores):
            if tokens.size(1) == 8:
                DURING_THE_CALL[change](model)
            return scores

        return answer(model, prompt(7), logits_processor=[change_once])

    with planned() as counts:
        found = answer_of(fresh("qwen2"))
    assert counts.calls >= 2
    assert_alike(found, answer_of(copy.deepcopy(pair("qwen2")[1])))


def test_an_unchanged_model_is_read_once(monkeypatch):
    model, reads, stock = fresh("qwen2"), [], Plan._read_model
    monkeypatch.setattr(Plan, "_read_model", lambda plan: reads.append(stock(plan)))
    answer(model, prompt(7), assistant_model=pair("qwen2")[1])
    assert len(reads) == 1


def test_a_shallow_copy_generates_as_itself():
    twin = copy.copy(model := fresh("qwen2"))
    twin._modules = {**twin._modules, "lm_head": nn.Linear(256, twin.config.vocab_size)}
    for each in (twin, model):
        assert_near(answer(each, prompt(7), 1)[1][:, 0], each(prompt(7)).logits[:, -1], 1e-4)

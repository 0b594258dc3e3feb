"""The oracle is the same packed module, unpatched."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.support import OpsCalled, assert_same_bits


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, 16) for _ in range(3))

    def forward(self, x, between=None, other=None):
        q = self.q(x)
        if between:
            between(self, x)
        x = x if other is None else other
        return torch.cat([q, self.k(x), self.v(x)], dim=-1)

    forward.__module__ = "transformers.models.made_up"


class UsersThree(Three):
    def forward(self, *args):
        return super().forward(*args)


def tokens():
    return torch.randn(4096, 64)


def products(module, *args, **kwargs):
    with OpsCalled() as called:
        module(*args, **kwargs)
    return [name for name in called.names if name.startswith("packed")]


@pytest.fixture
def pair():
    model = Three().eval()
    cpuops.quantize(model, "R8")
    stock = copy.deepcopy(model)
    cpuops.unpatch(stock)
    with torch.no_grad():
        model(tokens())
    return model, stock


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_call_gives_the_same_bits(pair, mode):
    model, stock = pair
    with mode():
        x = tokens()
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert products(each, x) == ["packed_project"]
            assert_same_bits(each(x), stock(x))
        assert products(stock, x) == products(model, x[:8]) == ["packed_linear"] * 3


CHANGES = {
    "in place": lambda _, x: x.mul_(2),
    "one element of a view": lambda _, x: x[-1, -1].neg_(),
    "out": lambda _, x: torch.sin(x, out=x),
    "by a kernel": lambda _, x: cpuops.gelu(x, out=x),
    "strides": lambda _, x: x.as_strided_(x.shape, (1, 4096)),
    "data": lambda _, x: setattr(x, "data", 2 * x.data),
    "bias": lambda module, _: module.k.bias.add_(1),
    "activations": lambda module, _: setattr(module.v, "activations", "float"),
    "weight": lambda module, _: module.k.load_state_dict(module.q.state_dict()),
    "layer": lambda module, _: setattr(module, "k", module.q),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_between_two_projections_counts(pair, mode, change):
    model, stock = pair
    with mode():
        x = tokens()
        assert products(model, x) == ["packed_project"]
        ours, theirs = x.clone(), x.clone()
        assert_same_bits(model(ours, change), stock(theirs, change))
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("write", [lambda _, x: x.data.neg_(), lambda _, x: x.numpy().fill(1)])
@torch.no_grad()
def test_a_module_that_writes_without_a_version_shares_nothing_across_that(write):
    model, x = Three(), tokens()
    cpuops.quantize(model, "R8")
    first = model(x.clone(), write)
    assert products(model, x.clone(), write) == ["packed_linear", "packed_project"]
    assert_same_bits(model(x.clone(), write), first)


@torch.no_grad()
def test_other_peoples_code_may_write_in_any_way_at_any_call():
    model, x = UsersThree(), tokens()
    cpuops.quantize(model)
    model(x)
    out = model(x.clone(), lambda _, x: x.data.neg_())
    assert_same_bits(out[:, 16:], model(-x)[:, 16:])


@torch.inference_mode()
def test_bert_projects_q_k_and_v_at_once():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=1,
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(50, (128, 32))
    cpuops.quantize(model)
    first = model(ids).last_hidden_state
    assert products(model, ids).count("packed_project") == 1
    assert_same_bits(model(ids).last_hidden_state, first)


@torch.inference_mode()
def test_arguments_on_one_memory_are_not_shared(pair):
    x = tokens()
    assert products(pair[0], x, other=x[:]) == ["packed_linear"] * 3


def test_a_wrong_guess_is_not_repeated(pair):
    model, stock = pair
    x, other = tokens(), tokens()
    with torch.no_grad():
        assert_same_bits(model(x, other=other), stock(x, other=other))
        assert products(model, x, other=other) == ["packed_linear"] * 3


def test_cross_attention_shares_k_and_v():
    model = Three()
    cpuops.quantize(model, "Q8_0")
    with torch.no_grad():
        model(tokens(), other=tokens())
        assert products(model, tokens(), other=tokens()) == ["packed_linear", "packed_project"]


def test_gradients_that_are_switched_on_in_between(pair):
    model, _ = pair
    with torch.no_grad():
        out = model(tokens(), lambda *_: torch.set_grad_enabled(True))
    out.sum().backward()
    assert model.q.bias.grad is None
    assert model.k.bias.grad.tolist() == [4096] * 16


def test_hooks_and_lora_take_effect(pair):
    results, x = [], tokens()
    for model in pair:
        torch.manual_seed(0)
        hook = model.k.register_forward_pre_hook(lambda _, args: args[0].mul_(3))
        with torch.no_grad():
            hooked = model(x.clone())
            hook.remove()
            config = peft.LoraConfig(target_modules=["v"], init_lora_weights=False)
            results.append(torch.cat([hooked, peft.get_peft_model(model, config)(x)]))
    assert_same_bits(*results)


def test_threads_and_a_failed_call_leave_nothing_behind(pair):
    model, stock = pair
    inputs = [tokens() for _ in range(16)]
    with torch.no_grad(), ThreadPoolExecutor(4) as pool:
        for x, out in zip(inputs, pool.map(torch.no_grad()(model), inputs), strict=True):
            assert_same_bits(out, stock(x))
        with pytest.raises(ZeroDivisionError):
            model(x, lambda *_: 1 / 0)
        assert products(model.k, x) == ["packed_linear"]
        assert products(model, x) == ["packed_project"]


def test_a_gated_mlp_of_any_family_projects_once():
    from transformers.models.t5.modeling_t5 import T5Config, T5DenseGatedActDense

    mlp = T5DenseGatedActDense(T5Config(d_model=32, d_ff=64, feed_forward_proj="gated-gelu")).eval()
    cpuops.quantize(mlp, "R8")
    with torch.no_grad():
        assert products(mlp, torch.randn(1, 3, 32)) == ["packed_project", "packed_linear"]

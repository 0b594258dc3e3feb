"""Modules are judged by what they compute, and the report says why one was left alone."""

import logging
import math
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from tests.models.small_models import assert_same, build, logits, native_calls, tokens
from torch_cpuops.transformers import patch


def assert_replaced(module, op, *inputs):
    expected = module(*inputs)
    report = patch(module)
    with native_calls() as calls:
        assert_same(module(*inputs), expected)
    assert calls == {op: 1}
    return report.replaced[0].detail


def assert_left(module, reason):
    report = patch(module)
    assert not report.replaced
    assert reason in report.left[0].detail
    assert reason in str(report)
    assert "forward" not in vars(module) or "other code" in reason


def wide(*shape):
    return 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def mlp_of(body):
    class CustomMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
            self.drop, self.seen = nn.Dropout(0.5), []

        forward = body

    torch.manual_seed(0)
    return CustomMLP().eval()


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), "silu_and_mul"),
        (lambda m, x: m.a(m.c(x) * F.silu(m.b(x))), "silu_and_mul"),
        (lambda m, x: m.drop(m.c(F.gelu(m.a(x)) * m.b(x))), "gelu_and_mul"),
        (lambda m, x: m.c(m.drop(F.gelu(m.a(x), approximate="tanh") * m.b(x))), "gelu_and_mul"),
    ],
)
def test_mlps_are_recognised_whatever_their_names(body, op):
    mlp, x = mlp_of(body), wide(3, 8)
    stock = mlp_of(body)
    assert_replaced(mlp, op, x)
    results = []
    for module in (mlp, stock):
        torch.manual_seed(1)
        results.append(module.train()(x=x))
    assert_same(*results)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.c(F.silu(m.a(x).clamp(max=1e4)) * m.b(x)), "clamps"),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).clamp(min=-6e4)), "clamps"),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x) * 1.001), "scales"),
        (lambda m, x: m.c(F.relu(m.a(x)) * m.b(x)), "not plain"),
        (lambda m, x: m.c(F.silu(m.a(x)).detach() * m.b(x)), "not plain"),
        (lambda m, x: m.c(F.dropout(F.silu(m.a(x)) * m.b(x), 0.1, m.training)), "not plain"),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x) * (1 if m.training else 2)), "not plain"),
        (lambda m, x: m.c(m.drop(F.silu(m.a(x))) * m.b(x)), "does more"),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, "adds to"),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)).mul_(2), "adds to"),
        (lambda m, x: m.c(F.silu(F.linear(x, m.a.weight)) * m.b(x)), "does more"),
        (lambda m, x: m.seen.append(x) or m.c(F.silu(m.a(x)) * m.b(x)), "records"),
        (lambda m, x, scale=1: m.c(F.silu(m.a(x)) * m.b(x) * scale), "takes more"),
    ],
)
def test_mlps_that_differ_are_left(body, reason):
    mlp = mlp_of(body)
    assert_left(mlp, reason)
    assert mlp.seen == []


def test_a_forward_that_someone_else_replaced_is_left():
    mlp = mlp_of(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)))
    mlp.forward = torch.sin
    assert_left(mlp, "other code")
    assert mlp.forward is torch.sin


class SituAndMul(nn.Module):
    """The interface of Kimi K3's activation."""

    def __init__(self, beta, linear_beta, up_first=False):
        super().__init__()
        self.beta, self.linear_beta, self.up_first = beta, linear_beta, up_first

    def forward(self, x):
        gate, up = x.double().chunk(2, -1)[:: -1 if self.up_first else 1]
        if self.linear_beta:
            up = (up / self.linear_beta).tanh() * self.linear_beta
        return ((gate / self.beta).tanh() * self.beta * gate.sigmoid() * up).to(x.dtype)


@pytest.mark.parametrize("up_first", [False, True])
@pytest.mark.parametrize(("beta", "linear_beta"), [(4.0, 25.0), (1.0, None), (2.5, 7.0)])
def test_situ_and_mul(beta, linear_beta, up_first):
    detail = assert_replaced(SituAndMul(beta, linear_beta, up_first), "situ_glu", wide(3, 18))
    assert detail == f"situ_glu(beta={beta}, linear_beta={linear_beta})"


def test_an_mlp_around_situ_and_mul_skips_the_concatenation():
    mlp = mlp_of(lambda m, x: m.c(m.act(torch.cat([m.a(x), m.b(x)], -1))))
    mlp.act = SituAndMul(4.0, 25.0)
    assert_replaced(mlp, "situ_glu", wide(3, 8))
    assert [entry.name for entry in patch(mlp).entries] == [""]


def test_inkling_activation_on_its_own():
    activation = build("inkling2").model.layers[0].mlp.experts.act_fn
    assert_replaced(activation, "situ_glu", wide(3, 9), wide(9, 3).T)


@pytest.mark.parametrize(
    ("name", "approximate"),
    [
        ("gelu_new", "tanh"),
        ("gelu_fast", "tanh"),
        ("gelu_accurate", "tanh"),
        ("gelu_python_tanh", "tanh"),
        ("gelu_python", "none"),
        ("quick_gelu", "quick"),
    ],
)
def test_composite_gelus(name, approximate):
    assert assert_replaced(ACT2FN[name], "gelu", wide(3, 50) / 10) == f"gelu({approximate=})"


@pytest.mark.parametrize(("name", "reason"), [("gelu_10", "not those of"), ("gelu", "single")])
def test_other_gelus_are_left(name, reason):
    assert_left(ACT2FN[name], reason)


def norm_of(body):
    class CustomRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

        def unit(self, x, eps=None):
            return x * (x.square().mean(-1, keepdim=True) + (eps or self.eps)).rsqrt()

        forward = body

    return CustomRMSNorm()


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.unit(x - x.mean(-1, keepdim=True)) * m.weight,
        lambda m, x: m.unit(x, eps=1e-5) * m.weight,
        lambda m, x: m.unit(x),
        lambda m, x: m.unit(x) * m.weight.detach(),
        lambda m, x, gate: m.unit(x * F.silu(gate)) * m.weight,
        lambda m, x, gate: m.unit(x) * m.weight * F.silu(gate.clamp(max=50)),
    ],
)
def test_norms_that_differ_are_left(body):
    assert_left(norm_of(body), "not rms_norm's")


def test_modules_that_are_no_business_of_ours_pass_unremarked():
    frozen = DetrFrozenBatchNorm2d(4)
    others = [nn.LayerNorm(4, bias=False), nn.LazyBatchNorm1d(), nn.MultiheadAttention(4, 2)]
    assert patch(nn.Sequential(frozen, *others)).entries == ()


@pytest.mark.parametrize("family", ["llama", "gemma3", "t5"])
def test_norms_keep_their_own_rule_for_mixed_dtypes(family):
    norm = next(m for m in build(family).modules() if type(m).__name__.endswith("Norm"))
    x = wide(3, len(norm.weight)).bfloat16()
    expected = norm(x)
    assert patch(norm).replaced
    torch.testing.assert_close(norm(x), expected)


def delta_entry(model):
    return next(entry for entry in patch(model).entries if entry.name.endswith("linear_attn"))


@pytest.fixture
def modeling():
    return sys.modules[type(build("qwen3_5")).__module__]


def test_a_changed_delta_rule_is_left(modeling, monkeypatch):
    rule = modeling.torch_chunk_gated_delta_rule

    def bounded_decay(query, key, value, g, **kwargs):
        return rule(query, key, value, g=g.clamp(min=-5), **kwargs)

    def new_option(query, key, value, g, use_gate_in_kernel=False, **kwargs):
        return rule(query, key, value, g=g, **kwargs)

    for changed, reason in ((bounded_decay, "other values"), (new_option, "use_gate_in_kernel")):
        monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", changed)
        entry = delta_entry(build("qwen3_5"))
        assert not entry.replaced
        assert reason in entry.detail


def test_a_convolution_with_another_activation_is_left():
    stock, model = build("qwen3_5", hidden_act="relu"), build("qwen3_5", hidden_act="relu")
    assert "not SiLU" in delta_entry(model).detail
    assert_same(logits(model, tokens(1, 5)), logits(stock, tokens(1, 5)))


def test_only_the_stock_model_warns_that_it_falls_back(caplog, monkeypatch):
    from torch_cpuops.transformers.layers.delta_checks import verify

    stock, model = build("qwen3_5"), build("qwen3_5")
    verify.cache_clear()
    logging.Logger.warning_once.cache_clear()
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    patch(model)
    model.generate(tokens(1, 5), max_new_tokens=2)
    assert "falling back" not in caplog.text
    logits(stock, tokens(1, 5))
    assert "falling back" in caplog.text


def test_report_table():
    lines = str(patch(build("gpt_oss"))).splitlines()
    assert [line.split()[:3] for line in lines] == [
        ["action", "count", "module"],
        ["replaced", "5", "GptOssRMSNorm"],
        ["left", "2", "GptOssExperts"],
    ]
    assert "interleaves" in lines[2]
    assert "no module" in str(patch(nn.Linear(2, 2)))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)).clamp_(-10, 10),
        lambda m, x: m.c(F.silu(m.a(x)) * (m.b(x) if m.training else m.b(x).clamp(-10, 10))),
        lambda m, x: m.c(
            F.silu(m.a(x)) * m.b(x).clamp(max=10 if x.dtype == torch.half else math.inf)
        ),
    ],
    ids=["in place", "in eval mode", "in float16"],
)
def test_clamps_that_hide_are_found(body):
    assert_left(mlp_of(body), "")

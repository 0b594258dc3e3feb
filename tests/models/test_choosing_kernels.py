"""`patch(model, only=...)`."""

import pytest
import torch

from torch_cpuops import patch

from .small_models import assert_same, build, logits, native_calls, tokens


def kernels_run_by(model):
    with native_calls() as calls:
        out = logits(model, tokens(1, 6))
    return set(calls), out


@pytest.mark.parametrize(
    ("family", "only", "expected"),
    [
        ("qwen3_5", "rms_norm", {"rms_norm"}),
        ("qwen3_5", ["gated_delta_rule"], {"gated_delta_rule", "causal_conv1d"}),
        ("qwen3_5", {"silu_and_mul", "rms_norm", "gelu"}, {"silu_and_mul", "rms_norm"}),
        ("qwen3_5", (), set()),
        ("mixtral", "silu_and_mul", {"silu_and_mul"}),
        ("inkling2", "situ_glu", {"situ_glu"}),
        ("t5", "gelu_and_mul", {"gelu_and_mul"}),
        ("t5", "gelu", {"gelu"}),
    ],
)
def test_only_the_chosen_kernels_run(family, only, expected):
    model = build(family)
    stock = logits(model, tokens(1, 6))
    patch(model, only=only)
    ran, out = kernels_run_by(model)
    assert ran == expected
    assert_same(out, stock)


def test_widening_can_be_chosen(monkeypatch):
    monkeypatch.setattr(
        "torch_cpuops.models.recognisers.linear.is_slow_in_torch", lambda dtype: True
    )
    model = torch.nn.Sequential(torch.nn.Linear(8, 8)).bfloat16()
    assert [e.detail for e in patch(model, only="gelu").left] == ["widened_linear was not chosen"]
    assert [entry.name for entry in patch(model, only="widened_linear").replaced] == ["0"]


def test_the_rest_is_reported_and_can_be_patched_later():
    model, whole = build("t5"), build("t5")
    report = patch(model, only="gelu")
    assert {e.detail for e in report.left} == {
        "rms_norm was not chosen",
        "gelu_and_mul was not chosen",
    }
    assert patch(model) == patch(whole)
    assert kernels_run_by(model)[0] == {"rms_norm", "gelu_and_mul"}


@pytest.mark.parametrize(
    ("only", "error", "message"),
    [
        (["rms_norm", "swiglu"], ValueError, "'silu_and_mul'.*got 'swiglu'"),
        ("causal_conv1d", ValueError, "comes with 'gated_delta_rule'"),
        (True, TypeError, "names of kernels"),
    ],
)
def test_a_wrong_name_changes_nothing(only, error, message):
    model = build("llama")
    with pytest.raises(error, match=message):
        patch(model, only=only)
    assert not kernels_run_by(model)[0]

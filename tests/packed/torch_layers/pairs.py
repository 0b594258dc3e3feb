"""A packed layer beside its oracle: torch's own, in float64, on the dequantized weights."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_cpuops as cpuops
from tests.models.small_models import native_calls
from tests.support import assert_near
from torch_cpuops import packed

FORMAT = "R8"


def pair(layer, format=FORMAT, activations="float", skip=()):
    """Both are in eval mode. `skip` names parts of `layer`."""
    for parameter in layer.parameters():
        if parameter.dim() == 1:  # torch starts some biases at zero
            parameter.data += torch.randn_like(parameter) / 8
    model = nn.Sequential(copy.deepcopy(layer)).eval()
    cpuops.quantize(model, format, skip=[f"0.{name}" for name in skip], activations=activations)
    for name, weight in model[0].named_parameters():
        if isinstance(weight, packed.PackedTensor):
            dense = layer.get_parameter(name)
            dense.data = packed.dequantize(packed.quantize(dense, format), format)
    return model[0], layer.double().eval()


def widened(value):
    """Equal tensors stay one, since attention asks which of its inputs are."""
    seen = {}
    return tree_map_only(
        torch.Tensor,
        lambda x: seen.setdefault(id(x), x.double() if x.is_floating_point() else x),
        value,
    )


def floats_in(results):
    return [x for x in tree_leaves(results) if torch.is_tensor(x) and x.is_floating_point()]


@contextmanager
def without_expanding():
    """Yields the native calls of a block in which no packed weight may become a dense one."""
    refusal = AssertionError("a packed weight was expanded")
    with mock.patch.object(packed.Contents, "expand", side_effect=refusal), native_calls() as calls:
        yield calls


def assert_all_near(results, expected, tolerance=1e-5):
    for result, wanted in zip(floats_in(results), floats_in(expected), strict=True):
        assert_near(result, wanted, tolerance)


def assert_agrees(ours, oracle, *args, tolerance=1e-5, **kwargs):
    """Returns the native calls that were made."""
    wide_args, wide_kwargs = widened((args, kwargs))
    with torch.no_grad():
        with without_expanding() as calls:
            results = ours(*args, **kwargs)
        expected = oracle(*wide_args, **wide_kwargs)
    assert type(results) is type(expected)
    assert_all_near(results, expected, tolerance)
    return calls


def assert_same_gradients(ours, oracle, call, *inputs):
    """Of `call(layer, *inputs)`, for the inputs and whatever `ours` can learn."""
    names = [name for name, parameter in ours.named_parameters() if parameter.requires_grad]

    def gradients(layer, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = floats_in(call(layer, *leaves))
        loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)
        return torch.autograd.grad(loss, [*leaves, *map(layer.get_parameter, names)])

    with without_expanding():
        found = gradients(ours, inputs)
    assert_all_near(found, gradients(oracle, widened(inputs)), 3e-5)

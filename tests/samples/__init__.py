"""One list of ops, for the tests that hold for every op. `Op` says what an entry needs."""

import pytest
import torch

from tests.samples import activations, composite_layers, delta_rule, dense, packed
from tests.samples.block import Block as Block  # recorded pickles name it here
from tests.samples.entry import Sample
from tests.samples.raw import as_tuple, written_names

_FAMILIES = activations, delta_rule, dense, packed, composite_layers
OPS = {op.name: op for family in _FAMILIES for op in family.OPS}

ALL = {name: Sample(op, chosen) for op in OPS.values() for name, chosen in op.samples.items()}
IN_PLACE = {name: sample for name, sample in ALL.items() if written_names(sample.op)}
FUNCTIONAL = {name: sample for name, sample in ALL.items() if name not in IN_PLACE}
DIFFERENTIABLE = {name: sample for name, sample in ALL.items() if sample.differentiable}

TOKENS_FOR_FOUR_THREADS = 150


def each(samples):
    return pytest.mark.parametrize("sample", samples.values(), ids=samples)


def valid_call(name, draw):
    """Keyword arguments that raw op `name` must accept."""
    op = OPS[name.removesuffix("_backward")]
    return op.arguments(draw) if name == op.name else op.backward_arguments(draw)


def large_calls():
    """`(name, arguments)` of raw calls that are large enough to be shared between threads."""
    return [call for sample in ALL.values() for call in sample.raw_calls(TOKENS_FOR_FOUR_THREADS)]


def run(function, inputs, with_gradients):
    """All that a call gives: its results, its inputs afterwards, and perhaps their gradients."""
    inputs = [
        x.detach().clone().requires_grad_(with_gradients and x.is_floating_point()) for x in inputs
    ]
    results = as_tuple(function(*inputs))
    if not with_gradients:
        return (*results, *inputs)
    weights = [torch.arange(r.numel()).view(r.shape).to(r).cos() for r in results]
    leaves = [x for x in inputs if x.requires_grad]
    return (*results, *inputs, *torch.autograd.grad(results, leaves, weights))

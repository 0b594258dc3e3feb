"""Counts and offsets beyond 32 bits, and results that no machine can hold."""

import os

import pytest
import torch

from tests.samples import large_calls, valid_call
from tests.samples.draw import Draw
from tests.samples.raw import OP_NAMES, as_list, ops, run_all, run_on_copies, written_names
from tests.support import assert_same_bits

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
needs_memory = pytest.mark.skipif(MEMORY < 12e9, reason="needs 12 GB of memory")


@needs_memory
@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements():
    # Only its ends are written, so only the result takes memory.
    x = torch.empty(2**31 + 1001, dtype=torch.bfloat16)
    start, end = Draw("ends").floats(2, 5000, dtype=x.dtype, low=-6, high=6)
    x[:5000], x[-5000:] = start, end
    out = ops.gelu(x)
    assert_same_bits([out[:5000], out[-5000:]], [ops.gelu(start), ops.gelu(end)])


def spread_out(tensor, axis):
    """The same values, with the last of `axis` over 2³¹ elements in. Few pages are touched."""
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 1
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@needs_memory
@pytest.mark.parametrize("name", OP_NAMES)
def test_offsets_beyond_2_to_the_31_elements(name):
    tried = 0
    for case in range(12):
        arguments = valid_call(name, Draw(f"{name} offsets {case}"))
        expected = run_on_copies(name, arguments)
        for key, tensor in arguments.items():
            if not torch.is_tensor(tensor) or tensor.itemsize > 4 or tensor.numel() == 0:
                continue
            # Each step along a long axis would touch a page of its own.
            axes = [axis for axis, size in enumerate(tensor.shape) if 1 < size <= 20]
            if not axes:
                continue
            far = {key: arguments[key].clone() for key in written_names(name)}
            far[key] = spread_out(tensor, axes[case % len(axes)])
            results = as_list(getattr(ops, name)(**arguments | far))
            written = [far[key] for key in written_names(name)]
            assert_same_bits(results + written, expected)
            tried += 1
    if not tried:
        pytest.skip("no argument has a short axis")


def repeated(*shape):
    return torch.ones(()).expand(shape)


def rule_inputs(tokens, heads, key_size, value_size):
    sizes = {"q": [key_size], "k": [key_size], "v": [value_size], "g": [], "beta": []}
    return {name: repeated(2, tokens, heads, *size) for name, size in sizes.items()}


# Inputs of one element, whose results or scratch would fill a petabyte, for the large calls.
IMPOSSIBLE = {
    "activation": ("silu_and_mul", {"x": repeated(2**40, 600)}),
    "norm": ("rms_norm", {"x": repeated(2**40, 300), "gate": None}),
    "gemm": ("packed_linear", {"x": repeated(2**42, 256)}),
    "mlp": ("packed_mlp", {"x": repeated(2**42, 256)}),
    "conv in place": ("causal_conv1d_update", {"x": repeated(2, 300, 2**40)}),
    "rule in place": ("gated_delta_rule_update", rule_inputs(2**40, 4, 48, 64)),
    "scratch inside the threads": (
        "gated_delta_rule",
        rule_inputs(1, 1, 2**24, 2**24) | {"initial_state": None, "output_final_state": False},
    ),
}


@pytest.mark.parametrize("case", IMPOSSIBLE)
def test_a_failed_allocation_raises_and_leaves_all_in_order(case):
    calls = large_calls()
    expected = run_all(calls)
    name, changes = IMPOSSIBLE[case]
    arguments = dict(calls)[name] | changes
    state = arguments.get("state", torch.empty(0))
    before = state.clone()
    with pytest.raises(RuntimeError, match="allocate"):
        getattr(ops, name)(**arguments)
    assert_same_bits(state, before)
    assert_same_bits(run_all(calls), expected)

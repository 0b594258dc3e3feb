"""Every raw op, called wrongly at random: it gives the right answer or a clear error.

MISUSE_CASES=5000 makes a longer search.
"""

import os
import re
from contextlib import contextmanager

import pytest
import torch

from tests.misuse.answers import assert_right, right_answer
from tests.misuse.mistakes import describe, has_values, make_mistake, new_layout
from tests.samples import valid_call
from tests.samples.draw import Draw
from tests.samples.raw import OP_NAMES, as_list, map_tensors, ops, written_names

CASES = int(os.environ.get("MISUSE_CASES", 200))


def tensors_in(arguments):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(leaf)]


def memory_of(arguments):
    """Every byte of the arguments' storages, with the gaps between their elements."""
    storages = [tensor.untyped_storage() for tensor in tensors_in(arguments) if has_values(tensor)]
    return [torch.empty(0, dtype=torch.uint8).set_(storage).clone() for storage in storages]


def assert_unchanged(arguments, before):
    assert all(map(torch.equal, memory_of(arguments), before)), "memory was written"


def assert_clear(name, arguments, error):
    if isinstance(error, RuntimeError):  # torch refused it, by the schema or for want of a kernel
        assert f"cpuops::{name}" in str(error), f"unclear: {error!r}"
    else:
        # The C++ checks call each of the MLP's matrices by the names of packed_linear's one.
        names = {*arguments, *(key.rpartition("_")[2] for key in arguments), "block_size"}
        names |= {"format"} if "formats" in arguments else set()
        names |= {"out_features"} if any(key.endswith("data") for key in arguments) else set()
        assert names & set(re.findall(r"\w+", str(error))), f"names no argument: {error!r}"


def is_accepted(name, arguments):
    """Make the call, and check its answer or its refusal, and what it wrote."""
    before = memory_of(arguments)
    originals = map_tensors(lambda t: t.clone() if has_values(t) else t, arguments)
    try:
        results = as_list(getattr(ops, name)(**arguments))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        assert_clear(name, arguments, error)
        assert_unchanged(arguments, before)
        return False

    written = written_names(name)
    results += [arguments[key] for key in written]
    if not all(result.is_meta for result in results):
        assert all(map(has_values, tensors_in(arguments))), "an answer from a tensor of no values"
        assert_right(name, arguments, results, right_answer(name, originals))
        for key in written:
            arguments[key].copy_(originals[key])
    assert_unchanged(arguments, before)
    return True


@contextmanager
def naming_the_case(seed, mistakes, arguments):
    try:
        yield
    except Exception as error:
        call = ", ".join(f"{key}={describe(value)}" for key, value in arguments.items())
        raise AssertionError(f"seed {seed!r}, {mistakes}: {call}") from error


@pytest.mark.parametrize("name", OP_NAMES)
def test_any_layout_is_accepted(name):
    for case in range(CASES // 8):
        draw = Draw(seed := f"{name} layout {case}")
        arguments = map_tensors(lambda t, draw=draw: new_layout(draw, t), valid_call(name, draw))
        with naming_the_case(seed, [], arguments):
            assert is_accepted(name, arguments)


@pytest.mark.parametrize("name", OP_NAMES)
def test_a_mistake_gives_the_right_answer_or_a_clear_error(name):
    outcomes = set()
    for case in range(CASES):
        draw = Draw(seed := f"{name} mistake {case}")
        arguments = valid_call(name, draw)
        if draw.flag():
            arguments = map_tensors(lambda t, draw=draw: new_layout(draw, t), arguments)
        mistakes = [make_mistake(draw, arguments) for _ in range(draw.choice([1, 1, 2]))]
        with naming_the_case(seed, mistakes, arguments):
            outcomes.add(is_accepted(name, arguments))
    assert outcomes == {True, False}

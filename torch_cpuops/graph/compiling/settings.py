"""Keeps a model's own floats, such as a norm's epsilon, constant under `dynamic=True`.

That option makes inputs of them, and a kernel takes them only as constants.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph

_MOST_VALUES = 3  # A float that takes more is no setting, and must not force a graph for each.
_values: defaultdict[str, set[float]] = defaultdict(set)


@contextmanager
def constant_settings(graph: Graph) -> Iterator[None]:
    """Around the compiling of Dynamo's graph, in which each float is an input tensor's `item`."""
    floats = graph.find_nodes(op="call_method", target="item")
    for node in [] if torch._dynamo.config.assume_static_by_default else floats:
        argument = node.args[0].meta.get("grapharg")
        if argument is None or not argument.pass_arg_as_tensor:
            continue
        name, value = argument.source.name, float(argument.example)
        is_setting = name.startswith("G[") or "." in name  # and no argument of the call
        if is_setting and len(_values[name] | {value}) <= _MOST_VALUES:
            _values[name].add(value)
            float(node.meta["example_value"])  # a guard, upon which Dynamo traces again
    yield
    TensorifyState.clear()  # or they would be constants in every later graph

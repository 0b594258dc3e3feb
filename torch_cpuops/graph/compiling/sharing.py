"""One call for the packed products that share an input, which is then rounded once."""

import operator
from collections.abc import Hashable

from torch.fx import Graph, Node

from ..._core.library import ops
from . import nodes
from .editing import Edit
from .nodes import arguments_of
from .report import Log

_OWN = "data", "format", "out_features", "bias"
_COMMON = "activations", "signs", "block_size"


def share_inputs(graph: Graph, log: Log) -> None:
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes.named(graph, {"cpuops.packed_linear"}):
        group = groups.setdefault(operator.itemgetter("x", *_COMMON)(arguments_of(node)), [])
        if not group or all(x < group[0] for x in node.all_input_nodes):
            group.append(node)
    for group in [group for group in groups.values() if len(group) > 1]:
        edit, given = Edit(group[0]), [arguments_of(node) for node in group]
        lists = [[each[name] for each in given] for name in _OWN]
        common = [given[0][name] for name in _COMMON]
        shared = edit(ops.packed_project.default, given[0]["x"], *lists, *common)
        log.match(shared, f"{len(group)} products with one input")
        for node, result in [(node, edit.item(shared, i)) for i, node in enumerate(group)]:
            Edit(node).finish(result)

"""What was matched in a model's graphs, and why the rest was not."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, Node

from .axes import MOVES
from .nodes import NO_KERNEL, call_of, name_of


class Entry(NamedTuple):
    op: str
    detail: str  # what the op of a match does, or why a miss was left
    place: str


@dataclass
class Report:
    matched: list[Entry] = field(default_factory=list)
    missed: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("matched", self.matched), ("left as it was", self.missed)):
            lines.append(f"{title}:" if entries else f"{title}: nothing")
            places = {entry[:2]: entry.place for entry in reversed(entries)}
            for (op, detail), count in Counter(entry[:2] for entry in entries).items():
                place = places[op, detail] and f" ({places[op, detail]}{', …' * (count > 1)})"
                lines.append(f"  {count} × {op}{detail and ': '}{detail}{place}")
        return "\n".join([*lines, *self.notes])


class Log:
    """Of the passes over one graph."""

    def __init__(self) -> None:
        self._matches: dict[Node, str] = {}
        self._reasons: dict[Node, str] = {}
        self._doubts: dict[Node, str] = {}

    def match(self, node: Node, detail: str = "") -> None:
        self._matches[node] = detail

    def miss(self, reasons: dict[Node, str]) -> None:
        """A node's first reason is the most telling."""
        for node, reason in reasons.items():
            if reason != NO_KERNEL:
                self._reasons.setdefault(call_of(node), reason)

    def doubt(self, nodes: list[Node], reason: str) -> None:
        """For those that get no better reason."""
        self._doubts.update(dict.fromkeys(map(call_of, nodes), reason))

    def add_to(self, report: Report, graph: Graph) -> None:
        """Only what the graph still has."""
        for node in graph.nodes:
            name = name_of(node)
            if node in self._matches:
                report.matched.append(Entry(name, self._matches[node], _place(node)))
            elif name and name not in MOVES and call_of(node) is node:
                default = "no other kernel joins it" if "." in name else NO_KERNEL
                reason = self._reasons.get(node) or self._doubts.get(node, default)
                report.missed.append(Entry(name, reason, _place(node)))


def _place(node: Node) -> str:
    """Its module's name, or else its line."""
    path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
    words = re.findall(r"\w+", re.sub(r"^[LG](\[.*?\])+", "", path))
    module = ".".join(word for word in words if word not in ("__dict__", "_modules"))
    lines = re.findall(r'File ".*?([^/"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    return module or (":".join(lines[-1]) if lines else "")

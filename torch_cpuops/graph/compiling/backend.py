"""`torch.compile(backend="cpuops")`, which is Inductor with one more pass, and `explain`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    get_custom_graph_passes,
    get_hash_for_files,
)
from torch.fx import Graph, GraphModule

from .passes import check_skip_padding, rewrite_graph
from .report import Report
from .settings import constant_settings

_PASSES = "post_grad_custom_pre_pass"


class _Kernels(CustomGraphPass):
    def __init__(self, skip_padding: bool) -> None:
        self.skip_padding = skip_padding

    def __call__(self, graph: Graph) -> None:
        if not _is_backward(graph):
            rewrite_graph(graph, self.skip_padding)

    def uuid(self) -> Any:
        """Inductor's cache holds what this code made of a graph."""
        sources = sorted(Path(__file__).parents[1].rglob("*.py"))
        return get_hash_for_files(tuple(map(str, sources))), self.skip_padding


def _is_backward(graph: Graph) -> bool:
    """There Inductor fuses far more than the pieces that look like one of our ops."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def backend(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are `skip_padding`, and those of Inductor."""
    return _compile(module, inputs, mode, options, _Kernels)


def _compile(
    module: GraphModule,
    inputs: list[Any],
    mode: str | None,
    options: dict[str, Any] | None,
    make_pass: Callable[[bool], CustomGraphPass],
) -> Any:
    settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    settings = torch._inductor.list_mode_options(mode or "default") | settings
    skip_padding = settings.pop("skip_padding", False)
    check_skip_padding(skip_padding)
    if unknown := sorted(set(settings) - set(torch._inductor.list_options())):
        raise ValueError(f"options must be skip_padding or Inductor's, got {', '.join(unknown)}")
    theirs = get_custom_graph_passes(
        settings.get(_PASSES, getattr(torch._inductor.config, _PASSES))
    )
    settings[_PASSES] = [*theirs, make_pass(skip_padding)]
    with constant_settings(module.graph):
        return torch._inductor.compile(module, inputs, settings)


class _Explained(Exception):
    """Ends a compilation before Inductor generates code."""


class _Explaining(CustomGraphPass):
    def __init__(self, report: Report, skip_padding: bool) -> None:
        self.report, self.skip_padding = report, skip_padding

    def __call__(self, graph: Graph) -> None:
        rewrite_graph(graph, self.skip_padding, self.report)
        raise _Explained

    def uuid(self) -> None:
        """Nothing is cached."""


def explain(
    model: Callable[..., Any], *args: Any, options: dict[str, Any] | None = None, **kwargs: Any
) -> Report:
    """What the backend matches in `model(*args, **kwargs)`, which is called once, uncompiled."""
    report, graphs = Report(), list[GraphModule]()

    def explaining(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        try:
            _compile(module, inputs, None, options, functools.partial(_Explaining, report))
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _Explained):
                raise
        graphs.append(module)
        return module.forward

    def call() -> Any:
        return model(*args, **kwargs)

    settings: Any = {"dynamic": False, "isolate_recompiles": True}  # The model's own graphs stay.
    torch.compile(call, backend=explaining, **settings)()
    if len(graphs) > 1:
        report.notes.append(f"torch.compile cut it into {len(graphs)} graphs.")
    if torch.is_grad_enabled():
        report.notes.append("Gradients are on. More may match under torch.no_grad().")
    return report

"""All the rewriting of one graph, in its order."""

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from ..probes import laboratory
from .attention import place_attention
from .nodes import writes_early
from .report import Log, Report
from .row_ops import place_row_ops
from .runs import make_programs
from .sharing import share_inputs
from .spellings import simplify_spellings


def rewrite_graph(graph: Graph, skip_padding: bool, report: Report | None = None) -> None:
    """`graph` is functional, and each of its nodes has an example of its value."""
    if any(map(writes_early, graph.nodes)):
        return  # A program reads its inputs later than the calls that it replaces did.
    log = Log()
    with unset_fake_temporarily(), laboratory():
        simplify_spellings(graph)
        place_attention(graph, skip_padding, log)
        graph.eliminate_dead_code()
        make_programs(graph, skip_padding, log)
        place_row_ops(graph, log)
        share_inputs(graph, log)
    graph.eliminate_dead_code()
    graph.lint()
    if report is not None:
        log.add_to(report, graph)


def check_skip_padding(skip_padding: object) -> None:
    if type(skip_padding) is not bool:
        raise TypeError(f"skip_padding must be True or False, got {skip_padding!r}")

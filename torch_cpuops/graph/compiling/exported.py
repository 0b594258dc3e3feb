"""The same rewriting for an exported program."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from .nodes import example_of
from .passes import check_skip_padding, rewrite_graph

aten = torch.ops.aten


def rewrite(program: ExportedProgram, *, skip_padding: bool = False) -> ExportedProgram:
    """A functional copy of `program` that calls the kernels, and shares its weights."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must come from torch.export, got {type(program).__name__}")
    check_skip_padding(skip_padding)
    program = _functional(program)
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if node.args[0].op != "placeholder":
            graph.erase_node(node)  # It would count as a use of the value.
    before = [getattr(result, "name", None) for result in graph.output_node().args[0]]
    rewrite_graph(graph, skip_padding)
    for name, result in zip(before, graph.output_node().args[0], strict=True):
        if name is not None:
            program.graph_signature.replace_all_uses(name, result.name)
    for entry in program.module_call_graph[1:]:
        entry.signature = None  # A program runs across the modules' borders.
    program.graph_module.recompile()
    return program


def _functional(program: ExportedProgram) -> ExportedProgram:
    module = copy.deepcopy(program.graph_module)
    for own, theirs in zip(module.graph.nodes, program.graph.nodes, strict=True):
        own.name = theirs.name  # A copy renames those that hide a builtin, as `input` does.
    blocks = torch.ops.higher_order.wrap_with_set_grad_enabled
    for block in module.graph.find_nodes(op="call_function", target=blocks):
        if not block.args[0]:  # A functional program has no `no_grad`.
            block.args = tuple(_detached(x, block) for x in block.args)
    module.recompile()
    kept = "state_dict", "range_constraints", "module_call_graph", "example_inputs", "constants"
    parts = {name: getattr(program, name) for name in (*kept, "graph_signature", "verifiers")}
    twin = ExportedProgram(module, module.graph, **parts)
    # Only the ops that have no kernel of their own are taken apart, so nothing gets slower.
    table = {
        op: decomposition
        for op, decomposition in torch.export.default_decompositions().items()
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        and op not in (aten.scaled_dot_product_attention.default, aten.detach.default)
    }
    return twin.run_decompositions(table)


def _detached(x: Any, user: Node) -> Any:
    example: Any = example_of(x) if isinstance(x, Node) else None
    if not hasattr(example, "fake_mode") or not example.is_floating_point():
        return x  # A packed weight has no gradient.
    with user.graph.inserting_before(user):
        node = user.graph.call_function(aten.detach.default, (x,))
    node.meta = user.meta | {"val": example}
    return node

"""Keeps a view that an op writes in its place under `torch.compile` and `torch.export`.

torch rebuilds such a view from an absolute storage offset. In 2.13 to 2.16 that lands on the wrong
slot when the offset is symbolic, or when the base starts elsewhere than it did in the trace. So
each op that writes gets a twin, which takes the view's base and its place relative to that. The
compiler then sees no view, and nothing is copied.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

_aten = torch.ops.aten
_NEVER_DROPPED = (_aten.empty.memory_format, _aten.full.default, _aten.index_put.default)

torch.library.define("cpuops::_copy", "(Tensor x) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
torch.library.impl("cpuops::_copy", "cpu", torch.clone)
torch.library.register_fake("cpuops::_copy", lambda x: torch.empty_like(x))
_copy = torch.ops.cpuops._copy.default


def register_twin(op: torch._ops.OpOverload, fake: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns the rule that functionalizes `op` through its twin, if it writes."""
    schema = op._schema
    written = [i for i, argument in enumerate(schema.arguments) if argument.is_write]
    if not written:
        return None
    name = f"_{op.overloadpacket.__name__}_in_base"
    # For each written argument in turn: its rank, offset, sizes and strides.
    signature = f"(SymInt[] places, {str(schema).partition('(')[2]}"
    torch.library.define(f"cpuops::{name}", signature, tags=torch.Tag.pt2_compliant_tag)
    twin = getattr(torch.ops.cpuops, name).default

    def on_views(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(places: list[int], *given: Any) -> Any:
            args = list(given)
            for i in written:
                rank, offset, *places = places
                sizes, strides, places = places[:rank], places[rank : 2 * rank], places[2 * rank :]
                args[i] = args[i].as_strided(sizes, strides, args[i].storage_offset() + offset)
            return function(*args)

        return run

    def functionalize(mode: Any, _op: Any, types: Any, given: Any, kwargs: Any) -> Any:
        with mode:
            copies = {i: _copy(given[i]) for i in written if _may_be_dropped(_base_of(given[i]))}
        args = [copies.get(i, argument) for i, argument in enumerate(given)]
        if all(_base_of(args[i]) is args[i] for i in written):
            result = mode.__torch_dispatch__(op, types, tuple(args), kwargs)
        else:
            _lower_symbolic_offsets()
            places = [number for i in written for number in _place_in_base(args[i])]
            args = [_base_of(x) if i in written else x for i, x in enumerate(args)]
            result = mode.__torch_dispatch__(twin, types, (places, *args), kwargs)
        with mode:
            for i, copy in copies.items():
                given[i].copy_(copy)
        return result

    torch.library.impl(f"cpuops::{name}", "cpu", on_views(op))
    torch.library.register_fake(f"cpuops::{name}", on_views(fake))
    return functionalize


def _base_of(tensor: Tensor) -> Tensor:
    base = get_base(tensor)
    return tensor if base is None or base.dtype is not tensor.dtype else base


def _place_in_base(view: Tensor) -> list[Any]:
    offset = view.storage_offset() - _base_of(view).storage_offset()
    return [view.dim(), offset, *view.shape, *view.stride()]


def _may_be_dropped(base: Any) -> bool:
    """Whether Inductor might drop the step that made `base`, such as `pool[1].clone()`.

    It would then read the source at the result's offset, so the op writes a copy that Inductor
    cannot see through.
    """
    if (tracing := get_proxy_mode()) is None:
        return False
    slot = get_proxy_slot(base.from_functional(), tracing.tracer, None)
    if slot is None:
        return False
    node = slot.proxy.node
    if node.target is operator.getitem:
        return False  # the result of an earlier write, or of an op with several
    return bool(node.all_input_nodes) and node.target not in _NEVER_DROPPED


@cache
def _lower_symbolic_offsets() -> None:
    """Inductor has no lowering for an offset, and would take it for 0."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(_view: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    if torch.ops.aten.sym_storage_offset.default not in lowering.lowerings:
        lowering.register_lowering(torch.ops.aten.sym_storage_offset.default)(traced_offset)

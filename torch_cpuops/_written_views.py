"""Mends two faults of `torch.compile` with a view that a custom op writes, seen in 2.13 to 2.16.

The compiler rebuilds such a view from its base, and both faults put it in the wrong place.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def prepare_for(written: Iterable[Tensor]) -> None:
    """Called while tracing, so that torch is left alone in a program that needs neither."""
    for offset in (tensor.storage_offset() for tensor in written if not tensor.is_meta):
        if isinstance(offset, torch.SymInt):
            _lower_symbolic_offsets()
        if isinstance(offset, torch.SymInt) or offset != 0:
            _slice_only_bases_without_offset()


@cache
def _lower_symbolic_offsets() -> None:
    """Inductor has no lowering for an offset, and takes it for 0: `pool[1]` becomes `pool[0]`."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(_view: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    if torch.ops.aten.sym_storage_offset.default not in lowering.lowerings:
        lowering.register_lowering(torch.ops.aten.sym_storage_offset.default)(traced_offset)


@cache
def _slice_only_bases_without_offset() -> None:
    """A slice's start is counted from the storage, but then applied to the base."""
    from torch._higher_order_ops import auto_functionalize
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    try_use_slice = getattr(auto_functionalize, "try_use_slice", None)

    def checked(base: Tensor, tensor: Tensor) -> Any:
        if try_use_slice and statically_known_true(base.storage_offset() == 0):
            return try_use_slice(base, tensor)
        return None  # the view is then rebuilt from its strides

    auto_functionalize.try_use_slice = checked

"""Where `torch.onnx.export` meets our ops.

The exporter has no public table that a library can add to. But it functionalizes the program before
it translates it, and a rule of ours can rewrite an op there. An eager call never comes this way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

# For each op's name: the same in calls that the exporter knows, of the schema's arguments by name.
# It is empty until the exporter is loaded.
ONNX_FORMS: dict[str, Callable[..., Any]] = {}


def register_rule(op: torch._ops.OpOverload, otherwise: Callable[..., Any] | None) -> None:
    """`otherwise` functionalizes the op outside an ONNX export, if torch's own way will not do."""

    def rule(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket.__name__ in ONNX_FORMS and torch.onnx.is_in_onnx_export():
            arguments = op._schema.arguments
            named = {argument.name: argument.default_value for argument in arguments}
            named.update(zip(list(named), args, strict=False), **kwargs)
            with mode:
                return ONNX_FORMS[op.overloadpacket.__name__](**named)
        if otherwise is None:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        return otherwise(mode, op, types, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)

"""`cpuops::program`: steps with no cache as one op, for compiled and exported graphs.

The op keeps what is bound here for as long as it gets the same weights (csrc/ops/program_op.cpp).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.library import ops
from . import composite
from .description import bound, parse
from .program import Blueprint, Program


def run_program(
    steps: str,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    batch: int,
    tokens: int,
    dtype: torch.dtype,
    skip_padding: bool = False,
) -> Tensor:
    """The result of the steps that `describe` gave, as `[batch, tokens, width]` of `dtype`.

    Args:
        weights: read in place at each call.
        inputs: `[batch or 1, tokens or 1, width]` for each `Input`.
        mask: bool `[batch or 1, tokens]`, true for a real token.
        skip_padding: the other tokens give zeros, and no attention sees them.
    """
    arguments = steps, weights, inputs, mask, batch, tokens, dtype, skip_padding
    if uses_kernel(*inputs):
        return call(ops.program.default, *arguments)
    return composite.program(*arguments)


def _bind(text: str, weights: Sequence[Tensor], inputs: int) -> Any:
    steps, result = parse(text)
    blueprint = Blueprint(bound(steps, weights), result)
    composite.check_count(inputs, len(blueprint.inputs))
    return Program(blueprint).native


_library = torch.library.Library("cpuops", "IMPL")
_library.impl("_bind_program", _bind, "CompositeImplicitAutograd")
_library.impl("_program_composite", composite.program, "CompositeImplicitAutograd")
for _key in ("CompositeExplicitAutograd", "FuncTorchBatched"):  # other devices, and vmap
    _library.impl("program", composite.program, _key)

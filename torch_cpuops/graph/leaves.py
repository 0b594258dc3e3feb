"""Calls that a recording takes whole: the products, which it skips, and the uses of a cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from .._core.library import ops
from .tape import CacheLayer, named_arguments

# What stands in for each. No value that they give is ever looked at, only its shape and dtype.
STAND_INS: dict[Any, Callable[..., Any]] = {}


def _leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    STAND_INS[function] = function
    return functools.wraps(function)(lambda *args: handle_torch_function(function, (), *args))


@_leaf
def store(keys: Tensor, values: Tensor, layer: CacheLayer, past: int) -> tuple[Tensor, ...]:
    """Appends `[B, heads, T, size]` to a layer of the cache, and gives all that it then holds."""
    return tuple(F.pad(new, (0, 0, past, 0)) for new in (keys, values))


@_leaf
def attend(
    result: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    layer: CacheLayer,
    settings: dict[str, Any],
) -> Tensor:
    """Claims that `result`, `[B, T, heads, size]`, is the step `Attend` with these settings."""
    return result.clone()


@_leaf
def state(layer: CacheLayer, which: str, dtype: torch.dtype) -> Tensor:
    """A delta net's `"conv"` or `"rule"` state."""
    return torch.zeros(1, dtype=dtype)


@_leaf
def keep_state(new: Tensor, layer: CacheLayer) -> Tensor:
    return new.clone()


def _skip(op: Any, result: Callable[..., Any]) -> None:
    STAND_INS[op] = lambda *args, **kwargs: result(**named_arguments(op, args, kwargs))


def _product(x: Tensor, out_features: int, **_: Any) -> Tensor:
    return x.new_zeros(*x.shape[:-1], out_features)


for _op in (ops.packed_linear, ops.packed_mlp, ops.packed_experts):
    _skip(_op.default, _product)
_skip(
    ops.packed_project.default,
    lambda x, out_features, **_: [_product(x, each) for each in out_features],
)
_skip(ops.causal_conv1d_update.default, lambda x, **_: x.clone())
_skip(ops.gated_delta_rule.default, lambda v, **_: (v.clone(), v.new_zeros(1)))
STAND_INS[F.linear] = lambda input, weight, bias=None: _product(input, len(weight))
STAND_INS[F.embedding] = lambda input, weight, *_, **__: input.new_zeros(
    *input.shape, weight.size(1), dtype=weight.dtype
)

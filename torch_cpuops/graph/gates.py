"""Names the activation that a function computes, from its values alone."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from .._core.fx import is_traced, record
from ..activations import gelu, gelu_and_mul, silu_and_mul, situ_glu
from .probes import HUGE, close, magnitudes, same_gradients

Gated = Callable[[Tensor, Tensor], Tensor]
Candidates = Callable[[Gated], Iterable[partial[Tensor]]]

_GELUS = ("none", "tanh", "quick")


@dataclass(frozen=True)
class Activation:
    """One of our functions with its options bound, and whether `up` comes before the gate."""

    function: partial[Tensor]
    swapped: bool = False

    def __call__(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        if second is None:
            return self.function(first, swapped=True) if self.swapped else self.function(first)
        if first.dtype is not second.dtype:
            first, second = promoted(first, second)
        return self.function(second, first) if self.swapped else self.function(first, second)

    def equals(self, other: "Activation | None") -> bool:
        return other is not None and (str(self), self.swapped) == (str(other), other.swapped)

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.function.keywords.items())
        return self.function.func.__name__ + (f"({options})" if options else "")


def promoted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if is_traced(first, second):
        return record(promoted, first, second)
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def identify_gated(stock: Gated, others: Candidates = lambda _: ()) -> Activation | None:
    """The gated activation that equals `stock(a, b)`, whichever of the two is the gate.

    `others` gives more functions to try, for a `stock` that takes the gate first.
    """
    values = magnitudes()
    gate, up = (grid.contiguous()[None] for grid in torch.meshgrid(values, values, indexing="ij"))
    # A stock GELU cancels in its negative tail, which costs it absolute accuracy there.
    slack = 1e-6 * up.abs() * gate.abs().clamp(max=10)
    for swapped in (False, True):
        ordered = _reversed(stock) if swapped else stock
        actual = ordered(gate.clone(), up.clone())
        for function in chain(_gated_candidates(ordered, actual), others(ordered)):
            if close(actual, function(gate, up), slack) and _agree(ordered, function, gate, up):
                return Activation(function, swapped)
    return None


def identify_fused(stock: Callable[[Tensor], Tensor]) -> Activation | None:
    """The gated activation that equals `stock(x)`, where `x` holds both halves."""
    return identify_gated(lambda first, second: stock(torch.cat([first, second], dim=-1)))


def identify_gelu(stock: Callable[[Tensor], Tensor]) -> Activation | None:
    x = magnitudes().repeat(1, 2, 1)
    actual = stock(x.clone())
    for approximate in _GELUS:
        function = partial(gelu, approximate=approximate)
        if close(actual, function(x), 1e-6 * x.abs().clamp(max=10)) and _agree(stock, function, x):
            return Activation(function)
    return None


def _reversed(function: Gated) -> Gated:
    return lambda gate, up: function(up, gate)


def _gated_candidates(stock: Gated, output: object) -> Iterator[partial[Tensor]]:
    if not isinstance(output, Tensor):
        return
    yield partial(silu_and_mul)
    for approximate in _GELUS:
        yield partial(gelu_and_mul, approximate=approximate)

    # A huge gate leaves SiTU at `beta * cap(up)`, and the cap is linear for a tiny `up`.
    tiny = 2.0**-20
    up = torch.tensor([[[tiny, HUGE]]], dtype=torch.float32)
    saturated = stock(torch.full_like(up, HUGE), up).flatten().tolist()
    if len(saturated) == 2 and all(0 < value < math.inf for value in saturated):
        beta = _round(saturated[0] / tiny)
        linear_beta = _round(saturated[1] / beta)
        if beta < HUGE / 10:
            capped = linear_beta < HUGE / 10
            yield partial(situ_glu, beta=beta, linear_beta=linear_beta if capped else None)


def _round(value: float) -> float:
    return float(f"{value:.6g}")


def _agree(stock: Callable[..., Tensor], ours: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """What equal float32 values leave open: the gradients, and what half precision does."""
    moderate = [tensor.clamp(-30, 30) for tensor in inputs]
    keeps_dtype = stock(*(tensor.bfloat16() for tensor in moderate)).dtype is torch.bfloat16
    # Some modules clamp only in float16. These values are large, yet their products fit it.
    halves = [tensor.clamp(-200, 200).half() for tensor in inputs]
    same_halves = torch.allclose(
        stock(*(h.clone() for h in halves)), ours(*halves), rtol=0.02, atol=0.5
    )
    return keeps_dtype and same_halves and same_gradients(stock, ours, moderate)

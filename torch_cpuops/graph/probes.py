"""Tools to judge somebody's code by the values that it gives."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

HUGE = 1e9  # beyond any clamp or cap, while the cube in GELU stays finite
FAR = 1 << 24  # a position beyond any context
# Some are not round, which shows a rounding.
_MAGNITUDES = (1e-3, 0.0123457, 0.1, 0.5, 1.0, 1.7, 2.718282, 4.0, 6.0, 9.0, 30.0, 300.0, 1e5, HUGE)


class NotEquivalent(Exception):
    """A module looks like one that has a kernel, but could not be shown to equal it."""


@contextlib.contextmanager
def laboratory() -> Iterator[None]:
    """Shields the probes from the caller's modes, and the caller's random stream from them."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def failure_means(reason: str) -> Iterator[None]:
    """Probes run other people's code on made-up input: whatever it raises, it is left alone."""
    try:
        yield
    except NotEquivalent:
        raise
    except Exception as error:
        raise NotEquivalent(f"{reason} ({type(error).__name__})") from error


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def magnitudes() -> Tensor:
    return torch.tensor([0.0, *_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=torch.float32)


def close(actual: Any, expected: Tensor, slack: Tensor | float = 1e-6) -> bool:
    """Whether two float32 results differ by no more than rounding, element by element."""
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (
        expected.shape,
        expected.dtype,
    ):
        return False
    return bool(((actual - expected).abs() <= 2e-5 * expected.abs() + slack).all())


def same_gradients(
    stock: Callable[..., Tensor], ours: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> bool:
    """Equal values can hide a `detach` or a straight-through estimator."""

    def gradients(function: Callable[..., Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            out = function(*leaves)
            weights = torch.arange(out.numel(), dtype=out.dtype).cos().view(out.shape)
            return torch.autograd.grad((out * weights).sum(), leaves, materialize_grads=True)

    pairs = zip(gradients(stock), gradients(ours), strict=True)
    return all(close(actual, expected, 1e-4 * expected.abs().max()) for actual, expected in pairs)

"""The Hadamard rotation that some models apply to a matrix's input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.checks import check_dtype, check_shape, has_values


@dataclass(frozen=True, eq=False)
class Rotation:
    """`x -> H(signs * x)`, with `H` the orthonormal Sylvester transform of each `block_size` run.

    `signs` holds a +1 or -1 for each input feature. It is kept as int8.
    """

    block_size: int
    signs: Tensor

    def __post_init__(self) -> None:
        signs = torch.as_tensor(self.signs).detach()
        if signs.dim() != 1:
            raise ValueError(f"signs must have shape [K], got {list(signs.shape)}")
        _check_block_size(self.block_size, signs.shape[0])
        if has_values(signs) and not (signs.abs() == 1).all():
            raise ValueError(f"signs must be +1 or -1, got {signs[signs.abs() != 1][0].item()}")
        object.__setattr__(self, "signs", signs.to(torch.int8).contiguous())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rotation)
            and self.block_size == other.block_size
            and torch.equal(self.signs, other.signs)
        )


def rotation_arguments(rotation: Rotation | None) -> tuple[Tensor | None, int]:
    """The `signs` and `block_size` that the ops take."""
    if rotation is None:
        return None, 0
    if not isinstance(rotation, Rotation):
        raise TypeError(f"rotation must be a pq2.Rotation or None, got {type(rotation).__name__}")
    return rotation.signs, rotation.block_size


def check_rotation(signs: Tensor | None, block_size: int, features: int) -> None:
    if signs is not None:
        check_dtype("signs", signs, torch.int8)
        check_shape("signs", signs, [features], "[K]")
        _check_block_size(block_size, features)


def _check_block_size(block_size: int, features: int) -> None:
    if not isinstance(block_size, int):
        raise TypeError(f"block_size must be an int, got {type(block_size).__name__}")
    if block_size < 1 or block_size & (block_size - 1) or features % block_size:
        raise ValueError(
            f"block_size must be a power of two that divides K = {features}, got {block_size}"
        )


def hadamard(x: Tensor, block_size: int) -> Tensor:
    """`H` as PyTorch calls. It is its own inverse."""
    features, distance = x.shape[-1], 1
    while distance < block_size:
        a, b = x.unflatten(-1, (features // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
        distance *= 2
    return x * block_size**-0.5

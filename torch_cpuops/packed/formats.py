"""One row for each format. csrc/kernels/linear/formats has the kernels' side of it.

A weight is `scale * level + minimum`. The rows tell the composite how to find those in the packed
layout, whose scale fields are the file's own: `halves` in fp16, and `bytes`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.checks import check_choice

# From float32 `halves` and int32 `bytes`, `[..., count]`, to a block's scales and its minimums.
Scales = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Format:
    type_id: int  # GGUF's
    block_weights: int
    planes: tuple[int, ...]  # the bits of a code, low and then high
    halves: int
    bytes: int
    levels: Sequence[int]  # for each code
    scales: Scales

    @property
    def scale_bytes(self) -> int:
        return 2 * self.halves + self.bytes

    @property
    def block_bytes(self) -> int:
        return self.block_weights * sum(self.planes) // 8 + self.scale_bytes


def bit_fields(values: Tensor, bits: int, axis: int) -> Tensor:
    """The fields of each byte, lowest first, along a new axis."""
    return torch.stack([(values >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis)


def _d(halves: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return halves, None


def _d_and_m(halves: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return halves[..., :1], halves[..., 1:]


def _q2_k(halves: Tensor, both: Tensor) -> tuple[Tensor, Tensor]:
    return halves[..., :1] * (both & 15), -halves[..., 1:] * (both >> 4)


def _q3_k(d: Tensor, fields: Tensor) -> tuple[Tensor, None]:
    low, high = bit_fields(fields[..., :8], 4, -2), bit_fields(fields[..., 8:], 2, -2)
    return d * (low.flatten(-2) + 16 * high.flatten(-2) - 32), None


def _q4_k(halves: Tensor, fields: Tensor) -> tuple[Tensor, Tensor]:
    s, m, nibbles = fields.split(4, -1)
    s = torch.cat([s & 63, (nibbles & 15) + 16 * (s >> 6)], -1)
    m = torch.cat([m & 63, (nibbles >> 4) + 16 * (m >> 6)], -1)
    return halves[..., :1] * s, -halves[..., 1:] * m


def _q6_k(d: Tensor, signed: Tensor) -> tuple[Tensor, None]:
    return d * ((signed ^ 128) - 128), None


def _iq4_xs(d: Tensor, fields: Tensor) -> tuple[Tensor, None]:
    high, low = bit_fields(fields[..., :2], 2, -1), bit_fields(fields[..., 2:], 4, -1)
    return d * (low.flatten(-2) + 16 * high.flatten(-2) - 32), None


def _mxfp4(_: Tensor, e: Tensor) -> tuple[Tensor, None]:
    return torch.where(e < 2, (e + 1) << 21, (e - 1) << 23).view(torch.float32), None


_SIGNED_BYTES = (*range(128), *range(-128, 0))
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

TERNARY = "PQ2_0"
ROWS = {
    TERNARY: Format(142, 128, (2,), 1, 0, (-1, 0, 1, 2), _d),
    "Q8_0": Format(8, 32, (8,), 1, 0, _SIGNED_BYTES, _d),
    "Q4_0": Format(2, 32, (4,), 1, 0, tuple(range(-8, 8)), _d),
    "Q4_1": Format(3, 32, (4,), 2, 0, tuple(range(16)), _d_and_m),
    "Q5_0": Format(6, 32, (4, 1), 1, 0, tuple(range(-16, 16)), _d),
    "Q5_1": Format(7, 32, (4, 1), 2, 0, tuple(range(32)), _d_and_m),
    "Q2_K": Format(10, 256, (2,), 2, 16, tuple(range(4)), _q2_k),
    "Q3_K": Format(11, 256, (2, 1), 1, 12, tuple(range(-4, 4)), _q3_k),
    "Q4_K": Format(12, 256, (4,), 2, 12, tuple(range(16)), _q4_k),
    "Q5_K": Format(13, 256, (4, 1), 2, 12, tuple(range(32)), _q4_k),
    "Q6_K": Format(14, 256, (4, 2), 1, 16, tuple(range(-32, 32)), _q6_k),
    "IQ4_NL": Format(20, 32, (4,), 1, 0, _UNEVEN, _d),
    "IQ4_XS": Format(23, 256, (4,), 1, 6, _UNEVEN, _iq4_xs),
    "MXFP4": Format(39, 32, (4,), 0, 1, _DOUBLED_FP4, _mxfp4),
}
FORMATS = tuple(ROWS)  # GGUF's

R8 = "R8"  # ours, with a scale for a whole row: see r8.py
ROWS[R8] = Format(0x5238, 1, (8,), 0, 0, _SIGNED_BYTES, _d)


def describe(format: str) -> Format:
    """A format's `type_id` in GGUF, its `block_weights` and its `block_bytes`."""
    check_choice("format", format, R8, *FORMATS)
    return ROWS[format]


def format_numbered(type_id: int) -> str:
    for name, row in ROWS.items():
        if row.type_id == type_id:
            return name
    raise ValueError(f"its blocks are of type {type_id}, which this torch-cpuops cannot run")

"""The kernels' layout of a matrix. csrc/kernels/pq2.h describes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_dtype, has_values
from .._composite import register_fake
from .._dispatch import call
from .._library import ops
from .blocks import BLOCK, BLOCK_BYTES, check_blocks, read_scales

_HEADER_BYTES = 64
_TILE = 16
_STRIP = 64


class PackedWeight(NamedTuple):
    """A matrix as `pq2_gemm` takes it. `data` starts with its layout version and its shape."""

    data: Tensor
    out_features: int

    @property
    def in_features(self) -> int:
        return (self.data.shape[0] - _HEADER_BYTES) // _column_bytes(self.out_features) * BLOCK


def pack(blocks: Tensor) -> PackedWeight:
    """Rearrange PQ2_0 blocks for the kernels, on the blocks' device."""
    check_blocks(blocks)
    data = ops.pq2_pack(blocks if blocks.is_meta else blocks.cpu())
    return PackedWeight(data.to(blocks.device), blocks.shape[0])


def unpack(packed: PackedWeight) -> Tensor:
    """The blocks that `packed` was made from."""
    check_is_packed(packed)
    check_dtype("data", packed.data, torch.uint8)
    data = packed.data if packed.data.is_meta else packed.data.cpu()
    return call(ops.pq2_unpack.default, data, packed.out_features).to(packed.data.device)


def check_is_packed(packed: PackedWeight) -> None:
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must be a PackedWeight from pq2.pack, got {type(packed).__name__}")


def check_size(packed: PackedWeight, beside: Tensor | None = None) -> None:
    """All that can be checked without reading the data."""
    data, outputs = packed
    check_dtype("data", data, torch.uint8, beside=beside)
    if (
        outputs < 0
        or data.dim() != 1
        or data.shape[0] < _HEADER_BYTES
        or (data.shape[0] - _HEADER_BYTES) % _column_bytes(outputs)
    ):
        raise ValueError(
            f"data must come from pq2.pack of {outputs} rows, got bytes of shape {list(data.shape)}"
        )


def check_header(packed: PackedWeight) -> None:
    if not has_values(packed.data):
        return
    numbers = [(1, 4), (packed.out_features, 8), (packed.in_features, 8)]
    header = b"PQ2T" + b"".join(n.to_bytes(size, "little", signed=True) for n, size in numbers)
    expected = torch.tensor(list(header), dtype=torch.uint8, device=packed.data.device)
    if not torch.equal(packed.data[: len(header)], expected):
        raise ValueError(
            f"data must come from pq2.pack, with the header of layout version 1 for a "
            f"{packed.out_features} x {packed.in_features} matrix, got another"
        )


def dense_rows(packed: PackedWeight, rows: Tensor) -> Tensor:
    """Float32 `[len(rows), K]`, decoded with PyTorch calls on any device."""
    tiles, blocks = _padded(packed.out_features) // _TILE, packed.in_features // BLOCK
    body = packed.data[_HEADER_BYTES:]
    code_bytes = tiles * blocks * _TILE * BLOCK // 4
    tile, lane = rows // _TILE, rows % _TILE
    lines = body[:code_bytes].reshape(tiles, blocks, 8, _TILE, 4)[tile, :, :, lane]
    scales = body[code_bytes:].reshape(tiles, blocks, _TILE, 2)[tile, :, lane]
    codes = torch.stack([(lines >> 2 * plane) & 3 for plane in range(4)], dim=3).flatten(2)
    return ((codes.float() - 1) * read_scales(scales)).flatten(1)


def _padded(outputs: int) -> int:
    return (max(outputs, 1) + _STRIP - 1) // _STRIP * _STRIP


def _column_bytes(outputs: int) -> int:
    return _padded(outputs) * BLOCK_BYTES


@register_fake("cpuops::pq2_pack")
def _fake_pack(blocks: Tensor) -> Tensor:
    check_blocks(blocks)
    return blocks.new_empty(_HEADER_BYTES + _padded(blocks.shape[0]) * blocks.shape[1])


@register_fake("cpuops::pq2_unpack")
def _fake_unpack(data: Tensor, out_features: int) -> Tensor:
    packed = PackedWeight(data, out_features)
    check_size(packed)
    return data.new_empty(out_features, packed.in_features // BLOCK * BLOCK_BYTES)

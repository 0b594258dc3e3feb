"""Reads a tensor's data, in chunks, as blocks of a packed format or as floats."""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import replace
from io import BufferedIOBase
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.text import quoted
from ..packed import PackedMatrix, dequantize, describe, is_finite, pack_rows, quantize
from .layout import StoredTensor
from .tensor_types import TensorType

# Small enough that a conversion's temporaries stay in cache, and leave no large holes in the heap.
_CHUNK_WEIGHTS = 1 << 18
# Too few for torch to wake its threads, which on a busy machine costs more than the check.
_CHECKED_BLOCKS = 1 << 14


class Weights(NamedTuple):
    data: Tensor  # uint8 `[..., bytes of a row]` if there is a format, and else floats
    format: str | None

    def reordered(self, axis: int, order: Tensor) -> "Weights":
        """With `axis` cut into `len(order)` equal runs, and run `order[i]` in place `i`."""
        runs = self.data.unflatten(axis, (len(order), -1))
        result = _transient_bytes(runs.numel()) if self.format else runs.new_empty(runs.shape)
        torch.index_select(runs, axis, order, out=result.view(runs.shape))
        return Weights(result.view(self.data.shape), self.format)


Read = Callable[[StoredTensor, bool, torch.dtype], Weights]  # `read_tensor`, from the right part


def readable_type(tensor: StoredTensor) -> TensorType:
    """The tensor's type, or a ValueError if `read_tensor` could not read it."""
    subject = f"tensor {quoted(tensor.name)}"
    if tensor.type is None:
        raise ValueError(
            f"{subject} is {tensor.type_name}, which is not supported; "
            "expected F32, F16, BF16 or a type that models are quantized to"
        )
    if 0 in tensor.shape:
        raise ValueError(f"{subject} is empty")
    format = tensor.type.format
    if format and tensor.shape[-1] % (block := describe(format).block_weights):
        raise ValueError(
            f"{subject} has rows of {tensor.shape[-1]} weights; "
            f"{tensor.type_name} rows must be a multiple of {block}"
        )
    return tensor.type


def read_tensor(
    stream: BufferedIOBase,
    tensor: StoredTensor,
    packed: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Weights:
    """Blocks if the tensor is quantized and may stay `packed`, and otherwise floats of `dtype`."""
    tensor_type = readable_type(tensor)
    count, format = math.prod(tensor.shape), tensor_type.format if packed else None
    stream.seek(tensor.start)
    try:
        if format and tensor_type.is_stored_as_held:
            result = _read_into(stream, memoryview(_transient_memory(tensor.nbytes)))
            for blocks in result.view(-1, tensor_type.block_bytes).split(_CHECKED_BLOCKS):
                check_finite(blocks, format)
        else:
            result, filled = _empty(count, format, dtype), 0
            for chunk in _chunks(stream, tensor, tensor_type):
                decoded = _decode(chunk, tensor_type, format, *tensor.scales).flatten()
                result[filled : filled + len(decoded)] = decoded
                filled += len(decoded)
    except ValueError as error:
        raise ValueError(f"tensor {quoted(tensor.name)}: {error}") from None
    return Weights(result.view(*tensor.shape[:-1], -1), format)


def read_packed_rows(read: Read, tensor: StoredTensor) -> PackedMatrix:
    """For an embedding or a head, which may be most of its file."""
    (outputs, inputs), format = tensor.shape, readable_type(tensor).format
    row_bytes = tensor.nbytes // outputs
    assert format is not None

    def blocks_of(rows: slice) -> Tensor:
        start, count = tensor.start + rows.start * row_bytes, rows.stop - rows.start
        part = replace(tensor, shape=(count, inputs), start=start, nbytes=count * row_bytes)
        return read(part, True, torch.float32).data

    return pack_rows(blocks_of, outputs, inputs, format)


def _empty(count: int, format: str | None, dtype: torch.dtype) -> Tensor:
    if format is None:
        return torch.empty(count, dtype=dtype, device="cpu")
    row = describe(format)
    return _transient_bytes(count // row.block_weights * row.block_bytes)


def _transient_bytes(size: int) -> Tensor:
    return torch.frombuffer(_transient_memory(size), dtype=torch.uint8)


def _transient_memory(size: int) -> mmap.mmap:
    """Memory that goes back to the system when the blocks have been packed.

    From malloc, it would leave a resident hole beside each packed matrix.
    """
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _read_into(stream: BufferedIOBase, window: memoryview) -> Tensor:
    """A map of the file itself would crash if the file shrank meanwhile."""
    if stream.readinto(window) != len(window):
        raise ValueError("the file was cut off while it was being read")
    return torch.frombuffer(window, dtype=torch.uint8)


def _chunks(
    stream: BufferedIOBase, tensor: StoredTensor, tensor_type: TensorType
) -> Iterator[Tensor]:
    """Views of one reused buffer."""
    buffer = bytearray(min(tensor.nbytes, tensor_type.nbytes((_CHUNK_WEIGHTS,))))
    for done in range(0, tensor.nbytes, len(buffer)):
        window = memoryview(buffer)[: tensor.nbytes - done]
        yield _read_into(stream, window).view(-1, tensor_type.block_bytes)


def _decode(chunk: Tensor, tensor_type: TensorType, wanted: str | None, scale: float = 1) -> Tensor:
    decoded = tensor_type.decode(chunk)
    if scale != 1:
        decoded = decoded.float() * scale
    found = None if tensor_type.is_fallback else tensor_type.format
    check_finite(decoded, found)
    if found and not wanted:
        return dequantize(decoded, found)
    if wanted and not found:
        return quantize(decoded.view(-1, describe(wanted).block_weights), wanted)
    return decoded


def check_finite(data: Tensor, format: str | None) -> None:
    if not (is_finite(data, format) if format else _is_finite(data)):
        raise ValueError("it holds a NaN or an infinity")


def _is_finite(values: Tensor) -> bool:
    return all(math.isfinite(extreme) for extreme in values.aminmax())

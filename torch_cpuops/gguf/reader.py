"""Opens a GGUF file and reads its tensors' data."""

import math
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import Any

import torch
from torch import Tensor

from .._core.text import one_line, quoted
from .blocks import BLOCK, BLOCK_BYTES, has_finite_scales
from .layout import StoredTensor
from .tensor_types import TensorType

FilePath = str | os.PathLike[str]

# Small enough that a conversion's temporaries stay in cache.
_CHUNK_WEIGHTS = 1 << 21


@contextmanager
def open_gguf(path: FilePath) -> Iterator[Any]:
    """Opens `path` for reading, and names it in any ValueError raised meanwhile."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise ValueError("not a GGUF file: it is a directory, a pipe or a device")
        with open(path, "rb") as stream:
            opened = os.fstat(stream.fileno())
            try:
                yield stream
            except ValueError:
                check_unchanged(stream, opened)  # That would be the cause.
                raise
            check_unchanged(stream, opened)
    except ValueError as error:
        raise ValueError(f"{one_line(os.fsdecode(path), limit=None)}: {error}") from error


def check_unchanged(stream: BufferedIOBase, before: os.stat_result) -> None:
    now = os.fstat(stream.fileno())
    fields = ["st_ino", "st_size", "st_mtime_ns"]
    # Replacing or deleting an open file moves its ctime, but leaves its bytes alone.
    if now.st_nlink == before.st_nlink:
        fields.append("st_ctime_ns")  # A copy may restore the other time.
    if any(getattr(now, field) != getattr(before, field) for field in fields):
        raise ValueError("the file changed while it was being read; load it again")


def readable_type(tensor: StoredTensor) -> TensorType:
    """The tensor's type, or a ValueError if `read_tensor` could not read it."""
    subject = f"tensor {quoted(tensor.name)}"
    if tensor.type is None:
        raise ValueError(
            f"{subject} is {tensor.type_name}, which is not supported; "
            "expected a ternary type, F32, F16, BF16 or Q8_0"
        )
    if 0 in tensor.shape:
        raise ValueError(f"{subject} is empty")
    if tensor.type.ternary and tensor.shape[-1] % BLOCK:
        raise ValueError(
            f"{subject} has rows of {tensor.shape[-1]} weights; "
            f"ternary rows must be a multiple of {BLOCK}"
        )
    return tensor.type


def read_tensor(stream: BufferedIOBase, tensor: StoredTensor) -> Tensor:
    """A ternary tensor as PQ2_0 blocks, uint8 `[..., K/128*34]`, and any other as float32."""
    tensor_type = readable_type(tensor)
    weights = math.prod(tensor.shape)
    if tensor_type.ternary:
        result = _transient_bytes(weights // BLOCK * BLOCK_BYTES).view(-1, BLOCK_BYTES)
    else:
        result = torch.empty(weights, dtype=torch.float32, device="cpu")
    filled = 0
    try:
        for chunk in _chunks(stream, tensor, tensor_type):
            decoded = _decode(chunk, tensor_type)
            result[filled : filled + len(decoded)] = decoded
            filled += len(decoded)
    except ValueError as error:
        raise ValueError(f"tensor {quoted(tensor.name)}: {error}") from None
    return result.view(*tensor.shape[:-1], -1)


def _transient_bytes(size: int) -> Tensor:
    """Memory that goes back to the system when the blocks have been packed.

    From malloc, it would leave a resident hole beside each packed matrix.
    """
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def _chunks(
    stream: BufferedIOBase, tensor: StoredTensor, tensor_type: TensorType
) -> Iterator[Tensor]:
    """Views of one reused buffer. A map of the file would crash if it shrank meanwhile."""
    buffer = bytearray(min(tensor.nbytes, tensor_type.nbytes((_CHUNK_WEIGHTS,))))
    stream.seek(tensor.start)
    for done in range(0, tensor.nbytes, len(buffer)):
        window = memoryview(buffer)[: tensor.nbytes - done]
        if stream.readinto(window) != len(window):
            raise ValueError("the file was cut off while it was being read")
        yield torch.frombuffer(window, dtype=torch.uint8).view(-1, tensor_type.block_bytes)


def _decode(chunk: Tensor, tensor_type: TensorType) -> Tensor:
    decoded = tensor_type.decode(chunk)
    if not (has_finite_scales(decoded) if tensor_type.ternary else decoded.isfinite().all()):
        raise ValueError("it holds a NaN or an infinity")
    return decoded if tensor_type.ternary else decoded.flatten()

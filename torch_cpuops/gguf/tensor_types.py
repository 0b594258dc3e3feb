"""The tensor types that can be read, and the names of those that cannot."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..packed import FORMATS, TERNARY, describe
from . import blocks
from .extras import import_extra

FALLBACK_FORMAT = "Q8_0"
FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class TensorType:
    name: str
    block_weights: int
    block_bytes: int
    format: str | None  # the one of `packed.FORMATS` that holds it; None for floats
    decode: Callable[[Tensor], Tensor]  # to blocks of `format`, or else to floats
    is_fallback: bool = False  # It has no kernel: `decode` gives floats, to round into `format`.

    @property
    def is_stored_as_held(self) -> bool:
        return self.decode is _unchanged

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


def _floats(name: str) -> TensorType:
    dtype = FLOAT_DTYPES[name]
    return TensorType(name, 1, dtype.itemsize, None, lambda data: data.view(dtype))


def _unchanged(data: Tensor) -> Tensor:
    return data


def _with_kernel(format: str) -> TensorType:
    row = describe(format)
    return TensorType(format, row.block_weights, row.block_bytes, format, _unchanged)


def _fallback(name: str, block_weights: int, block_bytes: int) -> TensorType:
    decode = partial(_decode_with_gguf, name)
    return TensorType(name, block_weights, block_bytes, FALLBACK_FORMAT, decode, is_fallback=True)


def _decode_with_gguf(name: str, data: Tensor) -> Tensor:
    gguf = import_extra("gguf", f"reading {name} tensors")
    import numpy

    one_row = data.view(1, -1).numpy()  # The package loops over rows in Python.
    with numpy.errstate(all="ignore"):  # The reader refuses what is not finite.
        return torch.from_numpy(gguf.dequantize(one_row, gguf.GGMLQuantizationType[name]))


TYPES = {
    0: _floats("F32"),
    1: _floats("F16"),
    30: _floats("BF16"),
    **{describe(format).type_id: _with_kernel(format) for format in FORMATS},
    34: TensorType("TQ1_0", 256, 54, TERNARY, blocks.from_tq1_0),
    35: TensorType("TQ2_0", 256, 66, TERNARY, blocks.from_tq2_0),
    41: TensorType("Q1_0", 128, 18, TERNARY, blocks.from_q1_0),
    143: TensorType("PTQ1_0", 128, 28, TERNARY, blocks.from_ptq1_0),
    16: _fallback("IQ2_XXS", 256, 66),
    17: _fallback("IQ2_XS", 256, 74),
    18: _fallback("IQ3_XXS", 256, 98),
    19: _fallback("IQ1_S", 256, 50),
    21: _fallback("IQ3_S", 256, 110),
    22: _fallback("IQ2_S", 256, 82),
    29: _fallback("IQ1_M", 256, 56),
    40: _fallback("NVFP4", 64, 36),
}

# Two layouts have been written under one id. Only the tensors' sizes tell them apart.
Q2_0_ID = 42
Q2_0_LAYOUTS = (
    TensorType("Q2_0 (legacy)", 128, 34, TERNARY, _unchanged),
    TensorType("Q2_0", 64, 18, TERNARY, blocks.from_q2_0),
)

_OTHER_NAMES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}


def unsupported_name(type_id: int) -> str:
    return _OTHER_NAMES.get(type_id, f"type {type_id}")

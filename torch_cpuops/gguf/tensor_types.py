"""The tensor types that can be read, and the names of those that cannot."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import blocks


@dataclass(frozen=True)
class TensorType:
    name: str
    block_weights: int
    block_bytes: int
    ternary: bool
    decode: Callable[[Tensor], Tensor]  # to PQ2_0 blocks if ternary, else to floats

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


def _floats(name: str, dtype: torch.dtype) -> TensorType:
    return TensorType(name, 1, dtype.itemsize, False, lambda data: data.view(dtype))


def _unchanged(data: Tensor) -> Tensor:
    return data


TYPES = {
    0: _floats("F32", torch.float32),
    1: _floats("F16", torch.float16),
    30: _floats("BF16", torch.bfloat16),
    8: TensorType("Q8_0", 32, 34, False, blocks.from_q8_0),
    34: TensorType("TQ1_0", 256, 54, True, blocks.from_tq1_0),
    35: TensorType("TQ2_0", 256, 66, True, blocks.from_tq2_0),
    41: TensorType("Q1_0", 128, 18, True, blocks.from_q1_0),
    142: TensorType("PQ2_0", 128, 34, True, _unchanged),
    143: TensorType("PTQ1_0", 128, 28, True, blocks.from_ptq1_0),
}

# Two layouts have been written under one id. Only the tensors' sizes tell them apart.
Q2_0_ID = 42
Q2_0_LAYOUTS = (
    TensorType("Q2_0 (legacy)", 128, 34, True, _unchanged),
    TensorType("Q2_0", 64, 18, True, blocks.from_q2_0),
)

_OTHER_NAMES = {
    **{2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 9: "Q8_1", 29: "IQ1_M", 39: "MXFP4"},
    **dict(enumerate("Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS".split(), start=10)),
    **dict(enumerate("IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64".split(), start=19)),
}


def unsupported_name(type_id: int) -> str:
    return _OTHER_NAMES.get(type_id, f"type {type_id}")

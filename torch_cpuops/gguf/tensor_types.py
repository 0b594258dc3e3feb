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

# fmt: off
_OTHER_NAMES = {
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64",
    28: "F64", 29: "IQ1_M", 39: "MXFP4", 40: "NVFP4",
}
# fmt: on


def unsupported_name(type_id: int) -> str:
    return _OTHER_NAMES.get(type_id, f"type {type_id}")

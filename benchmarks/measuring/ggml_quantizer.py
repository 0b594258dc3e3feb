"""llama.cpp's quantizer, through the library that llama-cpp-python ships."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_cpuops import packed


@cache
def _quantize_chunk() -> Any:
    from llama_cpp import _ggml

    function = _ggml.libggml.ggml_quantize_chunk
    function.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
    return function


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def ggml_quantize(weight: Tensor, format: str) -> Tensor:
    """Contiguous float32 rows, without an importance matrix, on as many threads as torch has."""
    row, (rows, inputs), threads = packed.describe(format), weight.shape, torch.get_num_threads()
    blocks = torch.empty(rows, inputs // row.block_weights * row.block_bytes, dtype=torch.uint8)
    pointers, step = (weight.data_ptr(), blocks.data_ptr()), -(-rows // threads)

    def quantize(first: int) -> None:
        count = min(step, rows - first)
        _quantize_chunk()(row.type_id, *pointers, first * inputs, count, inputs, None)

    list(_pool(threads).map(quantize, range(0, rows, step)))
    return blocks

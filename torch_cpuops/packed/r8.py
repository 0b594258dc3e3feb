"""R8, the rotated 8-bit format: see Note [R8] in csrc/kernels/linear/linear.h.

Its blocks have a row for each output, with a float32 scale and the codes. The last row has four
zeros and a byte for each column's factor: a sign bit over `e`, for `2 ** (e - 64)`, or for 0.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dispatch import for_kernels
from .._core.library import ops
from .rotation import hadamard

R8_RUN = 128
SCALE_BYTES = 4
LARGEST_CODE, LARGEST_PAIR = 127, 128
_EXPONENT_BIAS = 64
_ODD_RATIO = 8  # to the median column. Evening out every column makes language models worse.
_SIGNS = 0x243F6A88_85A308D3_13198A2E_03707344  # any random bits, the same in every layer


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """What the product does to its input."""
    return _rotated(x, factors, _run_matrix(_run_size(x.shape[-1]), x.dtype, x.device))


def _rotated(x: Tensor, factors: Tensor, matrix: Tensor) -> Tensor:
    count, size = x.shape[-1], len(matrix)
    x = _transformed(x * factors, 0, count // size * size, matrix)
    if count % size == 0:
        return x
    return _transformed(x * _last_signs(factors, size), count - size, count, matrix)


def rotate_transposed(x: Tensor, factors: Tensor) -> Tensor:
    """From stored rows to the dense weight's."""
    count, size = x.shape[-1], _run_size(x.shape[-1])
    matrix = _run_matrix(size, x.dtype, x.device)
    if count % size:
        x = _transformed(x, count - size, count, matrix) * _last_signs(factors, size)
    return _transformed(x, 0, count // size * size, matrix) * factors


def rotate_weights(rows: Tensor, factors: Tensor) -> Tensor:
    """From dense rows to those to store. In float64, which no autocast or setting makes coarser."""
    matrix = _kept_run_matrix(_run_size(rows.shape[-1]), torch.float64, torch.device("cpu"))
    return _rotated(rows.cpu().double(), _inverses(factors).double(), matrix).float()


def _inverses(factors: Tensor) -> Tensor:
    return torch.where(factors == 0, factors, 1 / factors)


def _run_size(count: int) -> int:
    return next((R8_RUN >> shift for shift in range(8) if R8_RUN >> shift <= count), 1)


def _run_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return hadamard(torch.eye(size, dtype=dtype, device=device), size)


_kept_run_matrix = functools.cache(_run_matrix)  # only where no trace can make it a fake one


def _transformed(x: Tensor, first: int, last: int, matrix: Tensor) -> Tensor:
    size = len(matrix)
    runs = (x[..., first:last].unflatten(-1, ((last - first) // size, size)) @ matrix).flatten(-2)
    return runs if runs.shape == x.shape else torch.cat([x[..., :first], runs, x[..., last:]], -1)


def _last_signs(factors: Tensor, size: int) -> Tensor:
    last = factors[-size:]
    signs = torch.where(1 / last < 0, -1, 1).to(factors.dtype)  # that of -0 too, also in ONNX
    return F.pad(signs, (len(factors) - size, 0), value=1)


def column_ratios(weight: Tensor) -> Tensor:
    """Each column's size over the median one's."""
    ratios = _ratios(weight, torch.ones(weight.shape[1], device="cpu", dtype=torch.float32))
    if not (ratios > _ODD_RATIO).any():
        return ratios
    guess = ratios.where(ratios > _ODD_RATIO, 1)  # too low, since these have set the rows' sizes
    return guess * _ratios(weight, guess)


def _ratios(weight: Tensor, divisors: Tensor) -> Tensor:
    """Each row has a scale of its own, so it counts by its own largest weight.

    A column is small only if it is so in every row. Any other row would lose its precision to it.
    """
    squares, peaks = ops._r8_column_sizes(for_kernels(weight), 1 / divisors)
    norms, peaks = (x / x[x > 0].median() if x.any() else x for x in (squares.sqrt(), peaks))
    return norms.maximum(peaks.clamp(max=1))


def factors_for(ratios: Tensor) -> Tensor:
    is_odd = (ratios > _ODD_RATIO) | (ratios < 1 / _ODD_RATIO)
    powers = ratios.log2().round().clamp(1 - _EXPONENT_BIAS, _EXPONENT_BIAS - 1).exp2()
    signs = ratios.new_tensor([1 - 2 * (_SIGNS >> i & 1) for i in range(R8_RUN)])
    sizes = torch.where(is_odd, powers, 1) * (ratios > 0)
    return sizes * signs.repeat(len(ratios) // R8_RUN + 1)[: len(ratios)]


def scales_for(values: Tensor) -> Tensor:
    """The least for each row of rotated weights that keeps its codes and their pairs in bounds."""
    largest, pair = (x.abs().amax(-1, keepdim=True) for x in (values, _pair_sums(values)))
    return torch.maximum(largest / LARGEST_CODE, pair / LARGEST_PAIR)


def bounded(codes: Tensor) -> Tensor:
    """Rounding can take a pair just past its bound. Its second code then gives way."""
    codes = codes.nan_to_num(0).clamp(-LARGEST_CODE, LARGEST_CODE)
    sums = _pair_sums(codes)[:, : codes.shape[1] // 2]
    codes[:, 1::2] -= sums - sums.clamp(-LARGEST_PAIR, LARGEST_PAIR)
    return codes


def _pair_sums(values: Tensor) -> Tensor:
    even = F.pad(values, (0, 1)) if values.shape[1] % 2 else values
    return even[:, ::2] + even[:, 1::2]


def stored_rows(scales: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([scales.view(torch.uint8), bounded(codes).to(torch.int8).view(torch.uint8)], 1)


def stored_factors(factors: Tensor) -> Tensor:
    exponents = (factors.abs().log2() + _EXPONENT_BIAS).clamp(min=0).round()
    return F.pad((exponents + 128 * factors.signbit()).to(torch.uint8), (SCALE_BYTES, 0))[None]


def quantize(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    if weight.is_meta or weight.numel() == 0:
        return weight.new_zeros(outputs + 1, SCALE_BYTES + inputs, dtype=torch.uint8)
    factors = factors_for(column_ratios(values := for_kernels(weight)))
    blocks = ops._r8_quantize(values, _inverses(factors))
    blocks[outputs:] = stored_factors(factors)
    return blocks.to(weight.device)

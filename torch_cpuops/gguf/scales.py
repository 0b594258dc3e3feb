"""The `.scale` tensors beside NVFP4 matrices, which multiply their weights."""

from dataclasses import replace

import torch

from .._core.text import quoted
from .architectures import EMBEDDING, Architecture
from .layout import StoredTensor
from .reader import Read, readable_type

# For rounding activations and caches to 4 or 8-bit floats, which is not done here.
_UNUSED = "input_scale", "k_scale", "v_scale"


def fold_scales(
    read: Read, tensors: dict[str, StoredTensor], architecture: Architecture
) -> dict[str, StoredTensor]:
    """Without the scales, which the matrices now carry. One that is a parameter stays."""
    folded, parameters = dict(tensors), tuple(architecture.layer_names.values())
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        matrix = tensors.get(f"{stem}.weight")
        if matrix is None or len(matrix.shape) < 2 or matrix.name == EMBEDDING:
            continue
        if kind in _UNUSED:
            del folded[name]
        elif kind == "scale" and not name.endswith(parameters):
            _check(tensor, matrix)
            scales = read(folded.pop(name), False, torch.float32).data
            folded[matrix.name] = replace(matrix, scales=tuple(scales.tolist()))
    return folded


def _check(scale: StoredTensor, matrix: StoredTensor) -> None:
    subject, expected = f"tensor {quoted(scale.name)}", matrix.shape[:-2] or (1,)
    if scale.shape != expected or len(expected) > 1:
        raise ValueError(f"{subject} has shape {list(scale.shape)}; expected {list(expected)}")
    if (stored := readable_type(matrix)).format and not stored.is_fallback:
        raise ValueError(f"{subject} scales a {stored.name} matrix, which is not supported")

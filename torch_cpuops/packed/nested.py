"""The nested tensors that `nn.TransformerEncoder` gives its layers, to leave out the padding."""

import torch
from torch import Tensor


def is_ragged(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_nested and x.layout is torch.strided


def rows_of(x: Tensor) -> Tensor:
    """All its tokens, as `[tokens, features]`."""
    return x.contiguous().values().view(-1, x.size(-1))


def lengths_of(x: Tensor) -> Tensor:
    return x._nested_tensor_size()[:, 0]


def nested_like(x: Tensor, rows: Tensor) -> Tensor:
    """A view of `rows`, which has one for each token of `x`."""
    sizes = x._nested_tensor_size()
    if rows.size(-1) != x.size(-1):
        sizes = sizes.clone()
        sizes[:, -1] = rows.size(-1)
    layout = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(rows.flatten(), sizes, *layout)

"""Ways to change one argument of a valid call. A layout keeps it valid; a mistake may not."""

import math

import torch

from tests.samples.draw import FLOATS

DTYPES = (*FLOATS, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
INTEGERS = (0, 1, -1, -2, 3, 64, 128, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**63))
NUMBERS = ("scale", "linear_beta")  # optional, and torch would take a tensor's item() for them
OTHERS = {
    float: (0.0, -1.0, 0.25, math.inf, -math.inf, math.nan, 1e300),
    str: ("", "silu", "SiLU", "tanh", "sigmoid", "float", "situ", "Q4_0", "silu\0", "größe"),
    torch.dtype: DTYPES,
    int: INTEGERS,
    bool: (False, True),
}


def new_layout(draw, tensor):
    """The same values, with the axes in any order, gaps between elements and an offset."""
    strides, span = [0] * tensor.dim(), draw.choice([1, 1, 2])
    for axis in draw.sample(range(tensor.dim()), tensor.dim()):
        strides[axis] = span
        span = span * max(tensor.shape[axis], 1) + draw.choice([0, 0, 3])
    offset = draw.randrange(4)
    storage = torch.full((offset + span + 3,), 7).to(tensor.dtype)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def make_mistake(draw, arguments):
    """Change `arguments` in place, and say how."""
    key = draw.choice(list(arguments))
    holder, index = arguments, key
    if isinstance(arguments[key], list):
        holder = arguments[key]
        if not holder or draw.random() < 0.2:
            arguments[key] = draw.choice([[], holder[:1], holder + holder])
            return f"length of {key}"
        index = draw.randrange(len(holder))
    value = holder[index]

    if value is None:
        holder[index] = draw.floats(*draw.leading_axes()) if key not in NUMBERS else 0.5
    elif draw.random() < 0.04:
        holder[index] = None
    elif not torch.is_tensor(value):
        holder[index] = draw.choice(OTHERS[type(value)])
    elif draw.random() < 0.25:
        return _share_memory(draw, arguments)
    elif has_values(value):
        mistake = draw.choice(_TENSOR_MISTAKES)
        holder[index] = mistake(draw, value)
        return f"{mistake.__name__} of {key}"
    return f"{key} = {describe(holder[index])}"


def has_values(tensor):
    """False for a tensor that is not a dense array of real numbers."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_complex():
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def describe(value):
    if isinstance(value, list):
        return f"[{', '.join(map(describe, value))}]"
    if not torch.is_tensor(value):
        return repr(value)
    strides = value.stride() if value.layout == torch.strided else value.layout
    return f"{value.dtype}{list(value.shape)}/{strides}"


def _filled(tensor, shape):
    """A tensor of another shape, made of the same values."""
    values = tensor.flatten() if tensor.numel() else tensor.new_zeros(1)
    return values[torch.arange(math.prod(shape)) % len(values)].reshape(shape)


def _size(draw, tensor):
    shape = list(tensor.shape) or [1]
    axis = draw.randrange(len(shape))
    shape[axis] = draw.choice([0, 1, shape[axis] + 1, max(shape[axis] - 1, 0), 2 * shape[axis]])
    return _filled(tensor, shape)


def _rank(draw, tensor):
    shape = list(tensor.shape)
    return _filled(tensor, draw.choice([[], shape[1:], shape[:-1], [1, *shape], [*shape, 1]]))


def _dtype(draw, tensor):
    return tensor.to(draw.choice(DTYPES))


def _overlapping_strides(draw, tensor):
    strides = [draw.choice([0, 1, stride]) for stride in tensor.contiguous().stride()]
    return tensor.flatten().repeat(2).as_strided(tensor.shape, strides)


def _element(draw, tensor):
    """A wrong index or boundary, or a wrong byte in a packed matrix's header."""
    if tensor.numel() == 0 or tensor.dtype not in (torch.int32, torch.int64, torch.uint8):
        return _size(draw, tensor)
    values = tensor.flatten().clone()
    wrong = draw.choice([*INTEGERS, *range(2, 8), int(values[0])])
    values[draw.randrange(min(len(values), 24))] = torch.tensor(wrong).to(values.dtype)
    return values.reshape(tensor.shape)


def _kind(draw, tensor):
    """A tensor whose values are not simply what lies in its memory."""
    kind = draw.choice(["meta", "sparse", "freed", "negated", "conjugated"])
    if kind == "conjugated":
        return tensor.to(torch.complex64).conj()
    if kind == "negated" and tensor.is_floating_point():
        return torch._neg_view(-tensor)
    if kind == "freed":  # as sharded training leaves a parameter
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(0)
        return tensor
    return tensor.to("meta") if kind == "meta" else tensor.to_sparse()


def _share_memory(draw, arguments):
    keys = [
        key
        for key, value in arguments.items()
        if torch.is_tensor(value) and has_values(value) and value.is_floating_point()
    ]
    if len(keys) < 2:
        return "nothing"
    written = [key for key in keys if key in ("out", "state", "conv_state")]
    first = draw.choice(written or keys)
    second = draw.choice([key for key in keys if key != first])
    a, b = arguments[first], arguments[second]
    memory = draw.floats(a.numel() + b.numel() + 1, dtype=a.dtype, low=-0.4, high=0.4)
    offset = draw.choice([0, 1, max(a.numel() - 1, 0), a.numel()])
    arguments[first] = memory[: a.numel()].view(a.shape)
    arguments[second] = memory[offset : offset + b.numel()].view(b.shape)
    return f"{second} lies {offset} elements into {first}"


_TENSOR_MISTAKES = (_size, _rank, _dtype, _overlapping_strides, _element, _kind)

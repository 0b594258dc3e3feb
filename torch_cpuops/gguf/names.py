"""Matches a file's tensors with a transformers model's parameters."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from .._core.text import quoted
from .architectures import Architecture
from .layout import StoredTensor
from .reader import readable_type

Shape = tuple[int, ...]


def match_tensors(
    model: nn.Module, architecture: Architecture, tensors: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The tensor, or the rows of a merged one, for each parameter name.

    Raises unless every parameter has a readable tensor of its shape and no tensor is left over.
    A tied head is not a parameter of its own, and an optional bias may have no tensor.
    A parameter with views in the table counts as those.
    """
    parameter_names, shapes = {}, {}
    for whole_name, parameter in stored_values(model).items():
        for parameter_name, view in stored_views(whole_name, parameter, architecture):
            name = "".join(gguf_name(parameter_name, architecture))
            parameter_names[name], shapes[name] = parameter_name, tuple(view.shape)

    unmatched = dict(tensors)
    for name, members in _merged_tensors(tensors, shapes, architecture).items():
        split = _split_stack if len(shapes[members[0]]) == 3 else _split_rows
        pieces = split(unmatched.pop(name), [shapes[member] for member in members])
        unmatched |= zip(members, pieces, strict=True)
    matched = {}
    for name, shape in shapes.items():
        if name in unmatched:
            tensor = unmatched.pop(name)
            if len(tensor.shape) == 1 and shape == (1, *tensor.shape):
                tensor = replace(tensor, shape=shape)  # Converters store one row as a vector.
            _check(tensor, shape)
            matched[parameter_names[name]] = tensor
        elif not (architecture.has_optional_biases and name.endswith(".bias")):
            raise ValueError(f"tensor '{name}' is missing")
    if unmatched:
        raise ValueError(f"tensor {quoted(next(iter(unmatched)))} has no place in this model")
    return matched


def stored_values(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that are learnt as well, such as Gemma 4's `layer_scalar`."""
    buffers = {name: x for name, x in model.named_buffers() if name.endswith(".layer_scalar")}
    return dict(model.named_parameters()) | buffers


def gguf_name(parameter_name: str, architecture: Architecture) -> tuple[str, str]:
    """The layer's prefix, if any, and the rest of the name of the parameter's own tensor."""
    if parameter_name in architecture.outer_names:
        return "", architecture.outer_names[parameter_name]
    layer, name = _split_layer(parameter_name, architecture)
    return f"blk.{layer}.", architecture.layer_names[name]


def stored_views(
    parameter_name: str, parameter: Tensor, architecture: Architecture
) -> Iterator[tuple[str, Tensor]]:
    """A dense parameter as the file has it: itself, or views that stand beside it by name."""
    _, name = _split_layer(parameter_name, architecture)
    if views := architecture.views.get(name):
        path, _, _ = parameter_name.rpartition(".")
        yield from ((f"{path}.{own}", view) for own, view in views(parameter.detach()).items())
    else:
        yield parameter_name, parameter


def _split_layer(parameter_name: str, architecture: Architecture) -> tuple[str, str]:
    layer, _, name = parameter_name.removeprefix(f"{architecture.layers}.").partition(".")
    return layer, name


def _merged_tensors(
    tensors: dict[str, StoredTensor], shapes: dict[str, Shape], architecture: Architecture
) -> dict[str, list[str]]:
    """The file's merged tensors whose members the model wants, and the file otherwise lacks."""
    merged = {}
    for name in tensors:
        for suffix, member_suffixes in architecture.merged.items():
            members = [name.removesuffix(suffix) + member for member in member_suffixes]
            if name.endswith(suffix) and all(m in shapes and m not in tensors for m in members):
                merged[name] = members
    return merged


def _split_rows(tensor: StoredTensor, shapes: list[Shape]) -> list[StoredTensor]:
    """The pieces keep the name that the file uses, for errors and for its list of rotations."""
    _check(tensor, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
    tensor_type, start, pieces = readable_type(tensor), tensor.start, []
    for shape in shapes:
        if shape[-1] % tensor_type.block_weights:
            raise ValueError(f"tensor '{tensor.name}' has a block that spans two of its parts")
        pieces.append(replace(tensor, shape=shape, start=start, nbytes=tensor_type.nbytes(shape)))
        start += pieces[-1].nbytes
    return pieces


def _split_stack(tensor: StoredTensor, shapes: list[Shape]) -> list[StoredTensor]:
    """Each expert has its rows of the first half, and then those of the second."""
    experts, rows, columns = shapes[0]
    _check(tensor, (experts, 2 * rows, columns))
    gap = readable_type(tensor).nbytes((rows, columns))
    first = replace(tensor, shape=shapes[0], nbytes=experts * gap, gap=gap)
    return [first, replace(first, start=first.start + gap)]


def _check(tensor: StoredTensor, shape: Shape) -> None:
    readable_type(tensor)
    if tensor.shape != shape:
        raise ValueError(
            f"tensor '{tensor.name}' has shape {list(tensor.shape)}, "
            f"but the file's configuration gives {list(shape)}"
        )

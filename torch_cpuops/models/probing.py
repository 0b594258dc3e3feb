"""Tools to find out what a module computes without disturbing it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..graph import noise
from .replacement import Replacement

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def twin(module: nn.Module) -> Any:
    """A module of the same class and settings, without the hooks, weights and replaced methods.

    Children that hold no weights are twinned too. The twin is in training mode, so dropout shows.
    """
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    for name, value in vars(module).items():
        if (
            name not in _MODULE_INTERNALS
            and name != "forward"
            and not isinstance(value, Replacement)
        ):
            vars(copy)[name] = value.copy() if type(value) in (list, dict, set) else value
    for name, parameter in module._parameters.items():
        if parameter is None:
            copy.register_parameter(name, None)
    for name, child in module._modules.items():
        if child is None or is_stateless(child):
            copy._modules[name] = None if child is None else twin(child)
    return copy


def stand_in(module: Any) -> Any:
    """A twin that runs: its projections are cheap functions, and its other weights random."""
    if hasattr(module, "out_features"):
        return _Projection(module.in_features, module.out_features)
    copy = twin(module).eval()
    for name, weight in module.named_parameters(recurse=False):
        copy.register_parameter(name, nn.Parameter(0.5 * noise(*weight.shape)))
    for name, buffer in module.named_buffers(recurse=False):
        copy.register_buffer(name, buffer)
    for name, child in module.named_children():
        copy._modules[name] = stand_in(child)
    return copy


class _Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.picks = torch.randint(inputs, (outputs,))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.picks]


def settings(module: nn.Module) -> dict[str, tuple[int, int]]:
    """A fingerprint of the attributes, which changes if `forward` records anything in them."""
    return {
        name: (id(value), len(value) if type(value) in (list, dict, set) else 0)
        for name, value in vars(module).items()
    }


def own_tensors(module: nn.Module) -> list[str]:
    """The names of the parameters and buffers that are the module's, not its children's."""
    tensors = {**module._parameters, **module._buffers}
    return [name for name, tensor in tensors.items() if tensor is not None]


def is_stateless(module: nn.Module) -> bool:
    # Quantized linear layers may keep their weights outside the parameters and buffers.
    return not any(own_tensors(part) or hasattr(part, "in_features") for part in module.modules())


def argument_names(module: nn.Module) -> list[str]:
    """The arguments of the class's `forward`; none if it takes `*args` or the like."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        return []
    return [parameter.name for parameter in parameters]

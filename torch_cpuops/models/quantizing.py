"""Packs every layer of a model that gains from it, and reports on the rest."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..packed import (
    TOO_NARROW,
    TRANSPOSED,
    Kind,
    PackedModule,
    accept_blocks,
    check_activations,
    check_model_format,
    kind_of_dense,
    kinds_for,
    planner_for,
    replace_layers,
    skip_patterns,
)
from .inventory import Inventory, PackingReport
from .patching import fuse, require_module


def quantize(
    model: nn.Module, format: str = "R8", *, skip: Sequence[str] = (), activations: str = "int8"
) -> PackingReport:
    """Replaces, in place, the layers that hold matrices with packed ones, and calls `fuse`.

    Layers that share a weight share the packed matrix. `format` is one that `packed.quantize`
    takes, or one of llama.cpp's mixtures: `"Q4_K_M"`, `"Q4_K_S"`, `"Q5_K_M"` or `"Q5_K_S"`. `skip`
    holds patterns of names to leave, such as `"lm_head"` or `"*.wo"`, and `activations` is as in
    `packed_linear`.

    With R8, tables and routed experts take Q8_0, and layers under 16 wide are left. Weights that
    were in `format` before a small change, as after a merge into dequantized layers, get 8 bits,
    rounded so that the change survives.

    Returns:
        A report, which prints as a table of what was packed and what was left, and why.

    Raises:
        ValueError: for a bad argument or a weight that is not finite, with nothing changed.
    """
    require_module(model)
    check_model_format(format)
    check_activations(activations)
    kinds, skip = kinds_for(format), skip_patterns(skip)
    check_each_matches(skip, model, kinds)
    before = Inventory(model)
    replaced, left = replace_layers(model, kinds, planner_for(model, format), skip, activations)
    for name in (name for name, reason in left.items() if reason in (TOO_NARROW, TRANSPOSED)):
        accept_blocks(model.get_submodule(name))
    if activations == "float":
        _keep_floats(model, skip)
    fuse(model)
    return before.report(model, format, replaced, left)


def _keep_floats(model: nn.Module, skip: Sequence[str]) -> None:
    """In the layers that were packed before, too."""
    for name, layer in model.named_modules():
        has_setting = isinstance(layer, PackedModule) and "activations" in layer.settings
        if has_setting and not any(fnmatchcase(name, pattern) for pattern in skip):
            layer.activations = "float"


def check_each_matches(skip: Sequence[str], model: nn.Module, kinds: Sequence[Kind]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = [
        name
        for name, module in modules.items()
        if isinstance(module, PackedModule) or kind_of_dense(module, kinds)
    ]
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in layers):
            remedy = f"; {pattern + '.*'!r} is all that it holds" if pattern in modules else ""
            raise ValueError(f"skip's {pattern!r} matches no layer that could be packed{remedy}")

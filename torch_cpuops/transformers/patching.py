"""The walk over a model that installs the replacements, and the one that removes them."""

from collections.abc import Iterable

from torch import nn

from .._core.checks import check_choice
from .._core.fusing import is_ours
from . import activations, delta_net, experts, gated_projection, linear, mlp, norms, packing, sdpa
from .probing import failure_means, laboratory
from .releases import TESTED, is_tested_release, loaded_release, warn_once
from .replacement import NotEquivalent, Replacement, install, installed, uninstall
from .report import Entry, Report

# Each gives a replacement, `None` for a module of another kind, or raises `NotEquivalent`.
_RECOGNISERS = (
    linear.recognise,
    delta_net.recognise,
    experts.recognise,
    norms.recognise,
    activations.recognise,
    mlp.recognise,
    gated_projection.recognise,
)
_KERNELS = (
    "gated_delta_rule",
    "silu_and_mul",
    "gelu_and_mul",
    "situ_glu",
    "gelu",
    "rms_norm",
    "widened_linear",
)


def patch(model: nn.Module, *, only: str | Iterable[str] | None = None) -> Report:
    """Runs this model's delta-net layers, gated MLPs, GELUs and RMSNorms on the CPU kernels.

    Only this instance changes, and its parameters, hooks and `state_dict` do not. Each module is
    first run on probe values, and is left alone unless it computes what the kernel does. Patching
    again is harmless, and picks up modules that were added since.

    `only` names the kernels to install, as the report does: `"rms_norm"`, `"silu_and_mul"` and so
    on. `"gated_delta_rule"` includes the convolution. What was patched before stays so.

    Returns:
        A report, which prints as a table of what was replaced and what was left, and why.
    """
    require_module(model)
    chosen = _chosen_kernels(only)
    entries: list[Entry] = []
    covered: set[nn.Module] = set()
    with laboratory():
        for name, module in model.named_modules():
            if module in covered or is_ours(type(module)):
                continue
            try:
                with failure_means("it could not be examined"):
                    replacement = installed(module) or _replace(module, chosen)
            except NotEquivalent as reason:
                entries.append(Entry(name, type(module).__name__, False, str(reason)))
                is_missed = "gated_delta_rule" in chosen and delta_net.is_named_so(type(module))
                if is_missed and not is_tested_release():
                    warn_once(f"{type(module).__name__} keeps its slow stock code: {reason}")
                continue
            if replacement is None or not replacement.is_reported:
                continue
            entries.append(Entry(name, type(module).__name__, True, replacement.description))
            for child in replacement.bypassed.values():
                covered.update(child.modules())
            if isinstance(replacement, delta_net.DeltaNet):
                _allow_packing(model, name)
    return Report(tuple(entries), _notes())


def unpatch(model: nn.Module) -> None:
    """Restores the stock code of `model`, which may be a whole model or any module in one."""
    require_module(model)
    for module in model.modules():
        uninstall(module)
        packing.uninstall(module)
        sdpa.uninstall(module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}"
            + ("; pass its .model" if hasattr(model, "model") else "")
        )


def _chosen_kernels(only: str | Iterable[str] | None) -> tuple[str, ...]:
    if only is None:
        return _KERNELS
    if not isinstance(only, Iterable):
        raise TypeError(f"only must hold names of kernels, got {type(only).__name__}")
    names = (only,) if isinstance(only, str) else tuple(only)
    for name in names:
        if name == "causal_conv1d":
            raise ValueError("only cannot name 'causal_conv1d': it comes with 'gated_delta_rule'")
        check_choice("each name in only", name, *_KERNELS)
    return names


def _replace(module: nn.Module, chosen: tuple[str, ...]) -> Replacement | None:
    for recognise in _RECOGNISERS:
        if (replacement := recognise(module)) is not None:
            if replacement.kernel not in chosen:
                raise NotEquivalent(f"{replacement.kernel} was not chosen")
            install(replacement)
            return replacement
    return None


def _allow_packing(model: nn.Module, layer_name: str) -> None:
    """Prepares the innermost text model around a delta-net layer."""
    while layer_name:
        layer_name = layer_name.rpartition(".")[0]
        if packing.takes_positions(parent := model.get_submodule(layer_name)):
            packing.install(parent)
            return


def _notes() -> tuple[str, ...]:
    if loaded_release() is None or is_tested_release():
        return ()
    return (
        f"transformers {loaded_release()} is untested (tested: {', '.join(TESTED)}): only modules "
        "that passed their probes were replaced.",
    )

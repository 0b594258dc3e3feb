"""The walk over a model that installs the replacements, and the one that removes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from .._core.checks import check_choice
from .._core.fusing import is_ours
from ..graph import NotEquivalent, failure_means, laboratory
from .recognisers import RECOGNISERS
from .replacement import Replacement, install, installed, uninstall
from .report import Entry, Report
from .shortcut import Shortcut

_KERNELS = (
    "gated_delta_rule",
    "silu_and_mul",
    "gelu_and_mul",
    "situ_glu",
    "gelu",
    "rms_norm",
    "widened_linear",
)


class Extension(NamedTuple):
    """What a library of models adds to `patch`, `fuse` and `unpatch`."""

    recognisers: Sequence[Callable[[nn.Module], Shortcut | None]]  # tried before our own
    # From the model, its report and the chosen kernels to notes for that report.
    after_patch: Callable[[nn.Module, Report, Sequence[str]], Sequence[str]]
    fuse: Callable[[nn.Module], None]
    unpatch: Callable[[nn.Module], None]  # called for each module


EXTENSIONS: list[Extension] = []


def patch(model: nn.Module, *, only: str | Iterable[str] | None = None) -> Report:
    """Runs this model's delta-net layers, gated MLPs, GELUs and RMSNorms on the CPU kernels.

    Only this instance changes, and its parameters, hooks and `state_dict` do not. Each module is
    first run on probe values, and is left alone unless it computes what the kernel does. Patching
    again is harmless, and picks up modules that were added or changed since.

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
                    replacement = _kept(module) or _replace(module, chosen)
            except NotEquivalent as reason:
                entries.append(Entry(name, type(module).__name__, False, str(reason)))
                continue
            if not isinstance(replacement, Shortcut):
                continue
            entries.append(Entry(name, type(module).__name__, True, replacement.description))
            for child in replacement.bypassed.values():
                covered.update(child.modules())
    report = Report(tuple(entries))
    notes = [note for each in EXTENSIONS for note in each.after_patch(model, report, chosen)]
    return Report(report.entries, tuple(notes))


def fuse(model: nn.Module) -> Report:
    """`patch`, and what only a packed model gains from.

    In transformers' models, layers with the same input take it in one call, attention runs on
    the kernels, and `generate` runs in a native plan.

    Returns:
        The report of `patch`.
    """
    report = patch(model)
    for extension in EXTENSIONS:
        extension.fuse(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Restores the stock code of `model`, which may be a whole model or any module in one."""
    require_module(model)
    for module in model.modules():
        uninstall(module)
        for extension in EXTENSIONS:
            extension.unpatch(module)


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


def _kept(module: nn.Module) -> Replacement | None:
    """A module whose code has changed since is examined again."""
    replacement = installed(module)
    if isinstance(replacement, Shortcut) and not replacement.has_probed_code(module):
        uninstall(module)
        return None
    return replacement


def _replace(module: nn.Module, chosen: tuple[str, ...]) -> Shortcut | None:
    theirs = [recognise for extension in EXTENSIONS for recognise in extension.recognisers]
    for recognise in (*theirs, *RECOGNISERS):
        if (replacement := recognise(module)) is not None:
            if replacement.kernel not in chosen:
                raise NotEquivalent(f"{replacement.kernel} was not chosen")
            install(replacement)
            return replacement
    return None

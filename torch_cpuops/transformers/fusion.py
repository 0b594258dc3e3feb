"""What `patch`, `fuse` and `unpatch` do for transformers' models, beyond what they do for any."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..models import EXTENSIONS, Extension, Report, SharedInputs, install, installed, is_overridden
from ..packed import PackedLinear
from .generation.generate import PlannedGenerate
from .layers import delta_net, experts, packed_sequences, sdpa
from .releases import is_tested_release, release_notes, warn_once


def _after_patch(model: nn.Module, report: Report, chosen: Sequence[str]) -> Sequence[str]:
    may_have_missed = "gated_delta_rule" in chosen and not is_tested_release()
    for entry in report.entries:
        module = model.get_submodule(entry.name)
        if isinstance(installed(module), delta_net.DeltaNet):
            packed_sequences.allow_around(model, entry.name)
        elif may_have_missed and delta_net.is_named_so(type(module)):
            warn_once(f"{entry.module_type} keeps its slow stock code: {entry.detail}")
    return release_notes()


def _fuse(model: nn.Module) -> None:
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for module in model.modules():
        sdpa.install(module)
        if installed(module):
            continue
        if isinstance(module, modeling.PreTrainedModel):  # whose heads have inputs of their own
            if _is_decoder(module) and not is_overridden(module, "generate"):
                install(PlannedGenerate(module))
        elif _may_share_inputs(module) and not is_overridden(module):
            install(SharedInputs(module))


def _is_decoder(model: Any) -> bool:
    """Dense ones too, as from an F16 file."""
    return hasattr(type(model), "generate") and not model.config.is_encoder_decoder


def _may_share_inputs(module: nn.Module) -> bool:
    widths = Counter(c.in_features for c in module.children() if isinstance(c, PackedLinear))
    home = getattr(type(module).forward, "__module__", None) or ""
    return max(widths.values(), default=0) > 1 and home.startswith("transformers.models.")


EXTENSIONS.append(
    Extension((delta_net.recognise, experts.recognise), _after_patch, _fuse, sdpa.uninstall)
)

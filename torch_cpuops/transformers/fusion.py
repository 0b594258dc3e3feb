"""What `patch`, `fuse` and `unpatch` do for transformers' models, beyond what they do for any."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..models import EXTENSIONS, Extension, Report, install, installed, is_overridden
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
        is_model = isinstance(module, modeling.PreTrainedModel) and not installed(module)
        if is_model and _is_decoder(module) and not is_overridden(module, "generate"):
            install(PlannedGenerate(module))


def _is_decoder(model: Any) -> bool:
    """Dense ones too, as from an F16 file."""
    return hasattr(type(model), "generate") and not model.config.is_encoder_decoder


EXTENSIONS.append(
    Extension((delta_net.recognise, experts.recognise), _after_patch, _fuse, sdpa.uninstall)
)

"""Cuts the calls and small ops that a packed model spends on each token.

Once the weights are packed, a token's matrix products are so quick that the code between them
counts. The mixers' replacements are of the kind that `patch` installs, so `unpatch` removes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.fusing import may_fuse
from ..activations import SiluAndMul
from ..models import (
    EXTENSIONS,
    Extension,
    GatedMLP,
    Report,
    install,
    installed,
    is_overridden,
    share_inputs,
)
from ..packed import PackedLinear, PackedMLP
from ..pq2 import PQ2MLP, PQ2Linear
from .families import is_stock
from .fused_attention import FusedAttention
from .fused_delta_net import FusedDeltaNet
from .generation.caches import growing_cache
from .generation.generate import PlannedGenerate, generate_with
from .generation.plan import Plan
from .layers import delta_net, experts, packed_sequences, sdpa
from .layers.delta_net import DeltaNet
from .releases import TESTED, is_safe, is_tested_release, loaded_release, warn_once
from .trials import agrees_with_stock


def _after_patch(model: nn.Module, report: Report, chosen: Sequence[str]) -> tuple[str, ...]:
    is_expected = "gated_delta_rule" in chosen and not is_tested_release()
    for entry in report.entries:
        module = model.get_submodule(entry.name)
        if isinstance(installed(module), DeltaNet):
            _allow_packing(model, entry.name)
        elif is_expected and delta_net.is_named_so(type(module)):
            warn_once(f"{entry.module_type} keeps its slow stock code: {entry.detail}")
    return _notes()


def _allow_packing(model: nn.Module, layer_name: str) -> None:
    """Prepares the innermost text model around a delta-net layer."""
    while layer_name:
        layer_name = layer_name.rpartition(".")[0]
        if packed_sequences.takes_positions(parent := model.get_submodule(layer_name)):
            packed_sequences.install(parent)
            return


def _notes() -> tuple[str, ...]:
    if loaded_release() is None or is_tested_release():
        return ()
    return (
        f"transformers {loaded_release()} is untested (tested: {', '.join(TESTED)}): only modules "
        "that passed their probes were replaced.",
    )


def _unpatch(module: nn.Module) -> None:
    packed_sequences.uninstall(module)
    sdpa.uninstall(module)


def _fuse(model: nn.Module) -> None:
    fused = []
    for text in [
        module
        for module in model.modules()
        if is_stock(module, "Model", "TextModel") and hasattr(module, "layers")
    ]:
        for layer in text.layers:  # type: ignore[union-attr]
            _fuse_mlp(layer, "mlp")
            _fuse_mlp(getattr(layer, "mlp", None), "shared_expert")
        trial = partial(agrees_with_stock, text.config, _fused_runner)
        if is_safe(trial, "a packed model's attention and delta-net layers are not fused"):
            fuse_mixers(text)
            fused.append(text)
    for lm in model.modules():
        if is_stock(lm, "ForCausalLM") and lm.model in fused and not is_overridden(lm, "generate"):
            trial = partial(agrees_with_stock, lm.config, _planned_runner)
            if is_safe(trial, "generate runs through the model's slower Python"):
                install(PlannedGenerate(lm))
    share_inputs(model)
    sdpa.install(model)


def _fuse_mlp(parent: Any, name: str) -> None:
    mlp: Any = getattr(parent, name, None)
    gated = None if mlp is None else installed(mlp)
    is_swiglu = isinstance(gated, GatedMLP) and gated.is_plain_swiglu()
    if not (is_swiglu and may_fuse(mlp, for_good=True)):
        return
    projections = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    for part, kind in ((PQ2Linear, PQ2MLP), (PackedLinear, PackedMLP)):
        if all(isinstance(projection, part) for projection in projections):
            setattr(parent, name, kind(*projections, SiluAndMul()).train(mlp.training))
            return


def _fused_runner(model: Any) -> Callable[[list[int], int], torch.Tensor]:
    from transformers import DynamicCache

    fuse_mixers(model.model)
    cache = DynamicCache(config=model.config)
    return lambda tokens, _: model(torch.tensor([tokens]), cache=cache).logits[0, -1]


def _planned_runner(model: Any) -> Callable[[list[int], int], torch.Tensor]:
    fuse_mixers(model.model)
    plan, cache, seen = Plan(model), growing_cache(model.config), []
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}

    def last_logits(tokens: list[int], _position: int) -> torch.Tensor:
        seen.extend(tokens)
        return generate_with(model, plan, torch.tensor([seen]), cache=cache, **options).logits[0]

    return last_logits


def fuse_mixers(text: Any) -> None:
    for layer in text.layers:
        attention: Any = getattr(layer, "self_attn", None)
        net: Any = getattr(layer, "linear_attn", None)
        if is_stock(attention, "Attention") and not is_overridden(attention):
            install(FusedAttention(attention))
        elif is_stock(net, "GatedDeltaNet") and isinstance(installed(net), DeltaNet):
            install(FusedDeltaNet(net))


EXTENSIONS.append(
    Extension((delta_net.recognise, experts.recognise), _after_patch, _fuse, _unpatch)
)

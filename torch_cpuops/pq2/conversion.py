"""Packs the ternary layers of a model whose checkpoint stores them as floats, or as BitNet's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from ..packed import PackedLinear, check_activations, replace_layers
from .bitnet import bitnet_kinds, from_bitnet
from .layers import PQ2Linear


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The names of the layers that were converted, and why each other linear layer was left."""

    converted: tuple[str, ...]
    left: dict[str, str]

    def __repr__(self) -> str:
        total = len(self.converted) + len(self.left)
        lines = [f"converted {len(self.converted)} of {total} linear layers"]
        return "\n".join(lines + [f"left {name}: {reason}" for name, reason in self.left.items()])


def convert(
    model: nn.Module, *, activations: str = "int8", skip: Sequence[str] = ()
) -> ConversionReport:
    """Replaces, in place, each `nn.Linear` that `quantize` accepts with a `PQ2Linear`.

    transformers' `BitLinear` and `AutoBitLinear` are replaced too. Their inputs are then rounded as
    `activations` says, in place of BitNet's one scale for each token.

    Nothing changes until every layer has been examined. A layer that appears under several names
    stays one layer. `skip` holds patterns of names to leave, such as `"*.wo"`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, bitnet_kinds()):
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )
    if isinstance(model, nn.Linear) and not isinstance(model, PackedLinear):
        raise ValueError(
            "model is one layer, which cannot replace itself: use PQ2Linear.from_linear"
        )
    check_activations(activations)
    packed_copy = partial(_packed_copy, activations=activations)
    converted, left = replace_layers(model, (nn.Linear, *bitnet_kinds()), packed_copy, skip)
    # The advice is for callers of `quantize`.
    reasons = {name: reason.partition(". Pass lossy")[0] for name, reason in left.items()}
    return ConversionReport(tuple(converted), reasons)


def _packed_copy(layer: nn.Linear, activations: str) -> nn.Module:
    if isinstance(layer, bitnet_kinds()):
        return from_bitnet(layer, activations)
    return PQ2Linear.from_linear(layer, activations=activations)

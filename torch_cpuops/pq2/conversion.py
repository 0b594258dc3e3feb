"""Packs the ternary layers of a model whose checkpoint stores them as floats, or as BitNet's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..packed import TERNARY, PackedLinear, Packer, check_activations, pack, replace_layers
from .bitnet import AutoBitLinearKind, BitLinearKind
from .blocks import quantize
from .layers import TernaryLinearKind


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
    if isinstance(model, nn.Linear) and not isinstance(model, PackedLinear):
        raise ValueError(
            "model is one layer, which cannot replace itself: use PQ2Linear.from_linear"
        )
    check_activations(activations)
    kinds = (BitLinearKind(), AutoBitLinearKind(), TernaryLinearKind())
    converted, left = replace_layers(model, kinds, _plan_ternary, skip, activations)
    # The advice is for callers of `quantize`.
    reasons = {name: reason.partition(". Pass lossy")[0] for name, reason in left.items()}
    return ConversionReport(tuple(converted), reasons)


def _plan_ternary(_name: str, matrix: Tensor, _is_table: bool) -> Packer:
    """Only packing it tells whether it is ternary, and the result is small enough to keep."""
    packed = pack(quantize(matrix), TERNARY)
    return lambda _: packed

"""Packs the ternary layers of a model whose checkpoint stores them as floats."""

from dataclasses import dataclass

from torch import nn

from .gemm import check_activations
from .linear import PQ2Linear, is_plain


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The names of the layers that were converted, and why each other linear layer was left."""

    converted: tuple[str, ...]
    left: dict[str, str]

    def __repr__(self) -> str:
        total = len(self.converted) + len(self.left)
        lines = [f"converted {len(self.converted)} of {total} linear layers"]
        return "\n".join(lines + [f"left {name}: {reason}" for name, reason in self.left.items()])


def convert(model: nn.Module, *, activations: str = "int8") -> ConversionReport:
    """Replaces, in place, each `nn.Linear` that `quantize` accepts with a `PQ2Linear`.

    Nothing changes until every layer has been examined. A layer that appears under several names
    stays one layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError(
            "model is one layer, which cannot replace itself: use PQ2Linear.from_linear"
        )
    check_activations(activations)

    names: dict[nn.Linear, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names.setdefault(module, []).append(name)

    packed: dict[str, PQ2Linear] = {}
    left: dict[str, str] = {}
    for linear, aliases in names.items():
        parents = [model.get_submodule(name.rpartition(".")[0]) for name in aliases]
        try:
            _check_replaceable(linear, parents)
            packed |= dict.fromkeys(aliases, PQ2Linear.from_linear(linear, activations=activations))
        except (TypeError, ValueError) as refusal:
            reason = str(refusal).partition(". Pass lossy")[0]  # advice for callers of `quantize`
            left |= dict.fromkeys(aliases, reason)
    for name, layer in packed.items():
        model.set_submodule(name, layer)
    return ConversionReport(tuple(packed), left)


def _check_replaceable(linear: nn.Linear, parents: list[nn.Module]) -> None:
    if type(linear) is not nn.Linear:
        raise ValueError(f"it is a {type(linear).__name__}, which may compute something else")
    if not is_plain(linear, nn.Linear):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    if linear.weight.is_meta:
        raise ValueError("its weights are on the meta device")
    if any(isinstance(parent, nn.TransformerEncoderLayer) for parent in parents):
        raise ValueError("its parent reads its weight directly")

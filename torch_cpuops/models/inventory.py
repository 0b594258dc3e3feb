"""What weights a model holds, for the report of `quantize`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ..packed import R8, Mixture, PackedModule, PackedTensor
from .report import Entry, Report, table_of

_MOST_NAMES = 4


@dataclass(frozen=True, repr=False)
class PackingReport(Report):
    """`left` has the layers that were refused, and `others` every other module with weights."""

    others: tuple[Entry, ...] = ()

    def __repr__(self) -> str:
        rows = (*self.replaced, *self.left, *self.others)
        return "\n".join([*(table_of(rows) if rows else ()), *self.notes])


class Inventory:
    """Taken before packing. It keeps no layer and no weight alive."""

    def __init__(self, model: nn.Module) -> None:
        modules = model.named_modules(remove_duplicate=False)
        self._types = {name: type(module).__name__ for name, module in modules}
        self._size = _size_of(model)

    def report(
        self, model: nn.Module, format: str, replaced: Sequence[str], left: dict[str, str]
    ) -> PackingReport:
        modules = dict(model.named_modules(remove_duplicate=False))
        details = partial(_detail, Mixture.of(model, format))
        entries = [Entry(n, self._types[n], True, details(n, modules[n])) for n in replaced]
        entries += [Entry(n, self._types[n], False, reason) for n, reason in left.items()]
        examined = {*replaced, *left}
        rest = {n: m for n, m in modules.items() if n not in examined and [*_own_weights(m)]}
        earlier = Counter(
            f"{type(module).__name__} in {_formats(module)}"
            for module in rest.values()
            if isinstance(module, PackedModule)
        )
        others = [
            Entry(name, type(module).__name__, False, _why_dense(module))
            for name, module in rest.items()
            if not isinstance(module, PackedModule)
        ]
        notes = [*_names_by_type(entry for entry in entries + others if not entry.replaced)]
        if earlier:
            notes.append("packed already: " + ", ".join(f"{n} {x}" for x, n in earlier.items()))
        return PackingReport(
            tuple(entries), (*notes, self._summary(_size_of(model))), tuple(others)
        )

    def _summary(self, after: "_Size") -> str:
        share = 1000 * after.packed // max(after.weights, 1) / 1000  # 100% only if it is all
        return (
            f"{share:.1%} of {after.weights:,} weights are packed: "
            f"{_megabytes(self._size.bytes)} MB before, {_megabytes(after.bytes)} MB after"
        )


class _Size(NamedTuple):
    weights: int
    packed: int
    bytes: int


def _size_of(model: nn.Module) -> _Size:
    """A matrix that layers share counts once."""
    weights = {id(w): w for module in model.modules() for w in _own_weights(module)}.values()
    packed = {id(w.packed_data): w for w in weights if isinstance(w, PackedTensor)}.values()
    dense = [weight for weight in weights if not isinstance(weight, PackedTensor)]
    count = sum(weight.numel() for weight in packed)
    size = sum(w.packed_data.nbytes for w in packed) + sum(w.numel() * w.itemsize for w in dense)
    size += sum(each.expanded_bytes() for each in model.modules() if isinstance(each, PackedModule))
    return _Size(count + sum(weight.numel() for weight in dense), count, size)


def _own_weights(module: nn.Module) -> Iterator[Tensor]:
    return (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e6 else 3}f}"


def _formats(layer: nn.Module) -> str:
    held = (w.contents.format for w in _own_weights(layer) if isinstance(w, PackedTensor))
    return " and ".join(sorted(set(held)))


def _detail(mixture: Mixture, name: str, layer: nn.Module) -> str:
    for own, weight in layer.named_parameters(name, recurse=False):
        if isinstance(weight, PackedTensor) and weight.contents.format == "Q8_0":
            asked = mixture.format_of(own, weight.matrix.in_features)
            if asked not in (R8, "Q8_0"):
                why = f"a small change, such as a merge, that {asked} would undo"
                return f"Q8_0: it was {asked} before {why}"
    return _formats(layer) or "runs its packed parts"


def _why_dense(module: nn.Module) -> str:
    if all(weight.dim() < 2 for weight in _own_weights(module)):
        return "it holds only vectors"
    return "no packed layer computes what it does"


def _names_by_type(entries: Iterable[Entry]) -> Iterator[str]:
    """A line for each type, in which the layers of a stack are one name."""
    groups: dict[str, list[str]] = {}
    for entry in entries:
        groups.setdefault(entry.module_type, []).append(entry.name or "the model itself")
    for kind, names in groups.items():
        if len(names) > _MOST_NAMES:
            names = [*dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names)]
        yield f"dense {kind}: {', '.join(names)}"

"""The weights that steps refer to, and what a recording computes from weights alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .islands import call
from .tape import Region, Value

_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": Tensor.flatten,
    "transposed": Tensor.t,
    "depthwise": lambda taps: taps[:, None],
}


@dataclass(frozen=True)
class Constant:
    """Stands in a step for a weight or a layer of the cache, until the step is bound."""

    index: int
    form: str = ""  # a key of `_FORMS`
    region: int | None = None  # None is the one that the steps are bound to

    def formed(self, x: Any) -> Any:
        return _FORMS[self.form](x) if self.form else x


class Constants:
    def __init__(self, regions: Sequence[Region], known: Mapping[Value, Any]) -> None:
        """`known` has at least the values that no node computes, or others that they equal."""
        self._regions, self._known = regions, dict(known)

    def of(self, constant: Constant, region: int) -> Any:
        region = region if constant.region is None else constant.region
        return constant.formed(self._computed(self._regions[region].values[constant.index]))

    def _computed(self, x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        if x not in self._known:
            assert x.node is not None
            with torch.no_grad():
                self._known.update(zip(x.node.outputs, call(x.node, self._computed), strict=True))
        return self._computed(self._known[x])

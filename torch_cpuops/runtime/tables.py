"""A program's inputs that depend on the positions alone, such as a rotary embedding's angles.

They come from the model's own modules. Those make a dozen small calls, so where the result allows
it, they run for many steps at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graph import Region, Stand, Table, at, mapped, shallow

_STEPS_AHEAD = 64
_FAR = 1 << 24  # beyond any context


class Tables:
    def __init__(
        self, model: nn.Module, regions: Sequence[Region], tables: Sequence[Table]
    ) -> None:
        self._tables = tables
        self._calls = {
            table.region: (model.get_submodule(regions[table.region].name), table.call)
            for table in tables
        }
        self.modules = [module for module, _ in self._calls.values()]
        self._ahead: dict[tuple[int, ...], Sequence[Tensor]] = {}
        # Whether a position's row is the same whatever other positions are asked for.
        self.are_fixed = not any(regions[number].reads_positions for number in self._calls)
        self.are_fixed = self.are_fixed or self._ignore_the_length()

    def __call__(self, positions: Tensor) -> list[Tensor]:
        """`[B, T, width]` for each table, from positions `[B, T]`."""
        return self._run(self._calls, positions)

    def of_step(self, positions: tuple[int, ...]) -> Sequence[Tensor]:
        """`[B, width]` for each table, from one position for each sequence."""
        if (found := self._ahead.get(positions)) is not None:
            return found
        now = torch.tensor(positions, device="cpu")[:, None]
        try:
            tables = self(now + torch.arange(_STEPS_AHEAD if self.are_fixed else 1, device="cpu"))
        except IndexError:  # A learned table ends.
            tables = self(now)
        steps = list(zip(*(table.unbind(1) for table in tables), strict=True)) or [()]
        if self.are_fixed:
            self._ahead = {tuple(p + i for p in positions): rows for i, rows in enumerate(steps)}
        return steps[0]

    def _run(self, calls: dict[int, tuple[nn.Module, Any]], positions: Tensor) -> list[Tensor]:
        def argument(x: Any) -> Any:
            if not isinstance(x, Stand):
                return x
            if x.dtype.is_floating_point:
                hidden = positions.new_zeros((), dtype=x.dtype)
                return hidden.expand(*positions.shape, *x.trailing)
            return positions.to(x.dtype).expand(*x.leading, *positions.shape)

        results = {}
        for number, (module, call) in calls.items():
            args, kwargs = mapped(call, argument)
            results[number] = module(*args, **kwargs)
        found = (at(results[table.region], table.path) for table in self._tables)
        return [each.reshape(*positions.shape, -1) for each in found]

    def _ignore_the_length(self) -> bool:
        """On copies, since such a module remembers the longest length that it has seen."""
        calls = {number: (shallow(module), call) for number, (module, call) in self._calls.items()}
        near, far = (torch.tensor([[1, 7, last]], device="cpu") for last in (8, _FAR))
        pairs = zip(self._run(calls, near), self._run(calls, far), strict=True)
        return all(torch.equal(a[:, :2], b[:, :2]) for a, b in pairs)

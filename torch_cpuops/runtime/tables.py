"""A program's inputs that depend on the positions alone, such as a rotary embedding's angles.

They come from the model's own modules. Those make a dozen small calls, so where the result allows
it, they run for many steps at once.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graph import FAR, Reading, Stand, Table, at, mapped, shallow

_STEPS_AHEAD, _LONG_CALL = 64, 1 << 14


class Tables:
    def __init__(self, model: nn.Module, reading: Reading, tables: Sequence[Table]) -> None:
        self._tables, self._is_wary, regions = tables, reading.is_wary, reading.regions
        self._calls = {
            table.region: (model.get_submodule(regions[table.region].name), table.call)
            for table in tables
        }
        self.modules = [module for module, _ in self._calls.values()]
        self._ahead: dict[tuple[int, ...], Sequence[Tensor]] = {}
        self._known: list[Tensor] = []  # from position 0 on
        # Up to which a position's row is the same whatever other positions are asked for.
        self.fixed_length = self._find_fixed_length()

    def __call__(self, positions: Tensor) -> list[Tensor]:
        """`[B, T, width]` for each table, from positions `[B, T]`."""
        return self._run(self._calls, positions)

    def of_step(self, positions: tuple[int, ...]) -> Sequence[Tensor]:
        """`[B, width]` for each table, from one position for each sequence."""
        if (found := self._ahead.get(positions)) is not None:
            return found
        now = torch.tensor(positions)[:, None]
        ahead = min(self.fixed_length - max(positions), _STEPS_AHEAD)
        try:
            tables = self(now + torch.arange(max(ahead, 1)))
        except IndexError:  # A learned table ends.
            tables = self(now)
        steps = list(zip(*(table.unbind(1) for table in tables), strict=True)) or [()]
        if ahead > 0:
            self._ahead = {tuple(p + i for p in positions): rows for i, rows in enumerate(steps)}
        return steps[0]

    def rows(self, positions: list[int]) -> list[Tensor]:
        """`[rows, width]` for each table, from any positions under `fixed_length`."""
        known, end = len(self._known[0]) if self._known else 0, max(positions) + 1
        if end > known:
            ahead = min(end + max(end // 8, _STEPS_AHEAD), self.fixed_length)
            try:
                new = self(torch.arange(known, ahead)[None])
            except IndexError:
                new = self(torch.arange(known, end)[None])
            self._known = [torch.cat([*self._known[i : i + 1], x[0]]) for i, x in enumerate(new)]
        index = torch.tensor(positions)
        return [table.index_select(0, index) for table in self._known]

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

    def _find_fixed_length(self) -> int:
        def row_of_one(*positions: int) -> list[Tensor] | None:
            """On copies, since a module may remember the longest length that it has seen."""
            calls = {n: (_with_own_buffers(each), call) for n, (each, call) in self._calls.items()}
            try:
                tables = self._run(calls, torch.tensor([positions]))
            except IndexError:
                return None
            return [table[:, positions.index(1)] for table in tables]

        def differs(*positions: int) -> bool:
            found = row_of_one(*positions)
            return found is not None and not all(map(torch.equal, found, expected))

        expected = row_of_one(1, 1) or []
        long = row_of_one(*[1] * _LONG_CALL) if self._is_wary else None
        if differs(0, 1) or (long and not all(map(torch.allclose, long, expected))):
            return 0
        if not differs(1, FAR):
            return FAR
        return bisect.bisect_left(range(FAR), True, key=lambda last: differs(1, last))


def _with_own_buffers(module: nn.Module) -> nn.Module:
    copy = shallow(module)
    copy._buffers.update({name: x.clone() for name, x in module.named_buffers(recurse=False)})
    copy._modules.update({name: _with_own_buffers(x) for name, x in module.named_children()})
    return copy

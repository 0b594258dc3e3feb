"""What `patch` did, as data and as a table."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One module: `detail` is what runs in its place, or why it was left alone."""

    name: str
    module_type: str
    replaced: bool
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """The modules that `patch` replaced, and those that it examined and left alone."""

    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()

    @property
    def replaced(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.replaced)

    @property
    def left(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if not entry.replaced)

    def __repr__(self) -> str:
        if not self.entries:
            return "\n".join(["This model has no module that cpuops speeds up.", *self.notes])
        return "\n".join([*table_of(self.replaced + self.left), *self.notes])


def table_of(entries: tuple[Entry, ...]) -> list[str]:
    counts = Counter(
        ("replaced" if entry.replaced else "left", entry.module_type, entry.detail)
        for entry in entries
    )
    rows = [("action", "count", "module", "with what, or why")]
    rows += [(action, str(n), kind, detail) for (action, kind, detail), n in counts.items()]
    width = max(len(row[2]) for row in rows)
    return [f"{action:8}  {n:>5}  {kind:{width}}  {detail}" for action, n, kind, detail in rows]

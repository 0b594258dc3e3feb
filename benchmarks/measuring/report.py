"""Tables of results, printed as Markdown and kept as JSON."""

from collections.abc import Iterable
from typing import Any

from torch_cpuops.commands.timing import Timing

Row = dict[str, Any]


class Ratio(float):
    def __str__(self) -> str:
        return f"{self:.2f}×"


class Share(float):
    def __str__(self) -> str:
        return f"{self:.0%}"


def speedup(ours: Timing, *peers: Timing) -> Ratio:
    """Over the fastest of the peers."""
    return Ratio(min(peer.median for peer in peers) / ours.median)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Print rows as they arrive, and return them in a form that JSON can hold."""
    kept: list[Row] = []
    for row in rows:
        if not kept:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        cells = ("" if value is None else str(value) for value in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        kept.append({k: _plain(v) for k, v in row.items()})
    return kept


def _plain(value: Any) -> Any:
    return {"median": value.median, "spread": value.spread} if isinstance(value, Timing) else value

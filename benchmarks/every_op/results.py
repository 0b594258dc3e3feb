"""The result file of each CPU class, and the manual's table that sets them side by side."""

import json
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Cell = Callable[[Results], str]

FOLDER = Path(__file__).parents[1] / "measured"
PAGE = Path(__file__).parents[2] / "docs/performance.md"


def path_for(results: Results) -> Path:
    return FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', results['machine']['class'].lower())}.json"


def save(results: Results, path: Path) -> None:
    """One row to a line, so that a new run reads well as a diff."""

    def line(row: dict[str, Any]) -> str:
        short = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.3g}"))
        return json.dumps(short, ensure_ascii=False)

    tables = (
        f"  {json.dumps(name)}: [\n   " + ",\n   ".join(map(line, rows)) + "\n  ]"
        for name, rows in results["tables"].items()
    )
    body = ",\n".join(tables)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f'{{\n "machine": {line(results["machine"])},\n "tables": {{\n{body}\n }}\n}}\n'
    path.write_text(text, encoding="utf-8")


def load_all() -> list[Results]:
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.json"))]


def rows_of(results: Results, tables: str, **wanted: str | Container) -> list[dict[str, Any]]:
    """The rows of those tables whose columns start with a string, or lie in a container."""

    def fits(value: Any, want: Any) -> bool:
        return value.startswith(want) if isinstance(want, str) else value in want

    rows = (row for table in tables.split() for row in results["tables"].get(table, []))
    return [row for row in rows if all(fits(row[key], want) for key, want in wanted.items())]


def _span(values: list[float], form: str) -> str:
    if not values:
        return "not measured"
    return " to ".join(dict.fromkeys(form.format(end(values)) for end in (min, max)))


def _figures(tables: str, column: str = "speed-up", **wanted: str | Container) -> Cell:
    form = "{:.0%}" if column.startswith("of ") else "{:.1f}×"
    return lambda results: _span([row[column] for row in rows_of(results, tables, **wanted)], form)


def _seconds(timing: dict[str, float]) -> str:
    seconds = timing["median"]
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def _time(table: str, **wanted: str | Container) -> Cell:
    def cell(results: Results) -> str:
        (row,) = rows_of(results, table, **wanted)
        return f"{_seconds(row['cpuops'])}, {row['speed-up']:.1f}×"

    return cell


def _machine(form: str) -> Cell:
    return lambda results: form.format_map(results["machine"] | results["tables"]["limits"][0])


_LONG = {f"{tokens} tokens, 16/{heads}" for tokens in (512, 2048) for heads in (16, 32, 48)}
_PRODUCTS = "gemm gemm_cliffs"

SUMMARY: dict[str, Cell] = {
    "hardware": _machine("{cpu}, {threads} threads"),
    "kernels, commit": _machine("`{isa}`, {commit}"),
    "torch, ONNX Runtime": _machine("{torch}, {onnxruntime}"),
    "peak GFLOPS, int8 GOPS, GB/s read": _machine("{FMA, GFLOPS}, {int8, GOPS}, {read, GB/s}"),
    "**`silu_and_mul`**, bfloat16, 128 rows": _time(
        "silu_and_mul", dtype="bf16", shape="128 × 14336"
    ),
    "bfloat16, 1 to 4096 rows": _figures("silu_and_mul", dtype="bf16"),
    "float32, 1 to 4096 rows": _figures("silu_and_mul", dtype="fp32"),
    "**`situ_glu`**, bfloat16, 128 rows": _time("situ_glu", dtype="bf16", shape="128 × 14336"),
    "both dtypes, 1 to 4096 rows": _figures("situ_glu"),
    "**`gated_delta_rule`**, 512 tokens, 16/32 heads": _time(
        "delta_prefill", shape="512 tokens, 16/32"
    ),
    "64 to 2048 tokens": _figures("delta_prefill"),
    "share of the FMA peak, from 512 tokens": _figures("delta_prefill", "of FMA peak", shape=_LONG),
    "one token in place, batch 1": _figures("delta_decode", shape="batch 1,"),
    "one token in place, batch 16": _figures("delta_decode", shape="batch 16,"),
    "forward and backward, 512 tokens": _time("delta_backward", tokens=[512]),
    "**`pq2_gemm`**, 17408 × 5120, 512 rows": _time("gemm", shape="17408", rows=[512]),
    "1 row": _figures(_PRODUCTS, rows=[1]),
    "2 to 64 rows": _figures(_PRODUCTS, rows=range(2, 65)),
    "128 and 512 rows": _figures(_PRODUCTS, rows=[128, 512]),
    "share of the int8 peak, 7 to 31 rows": _figures(_PRODUCTS, "of int8 peak", rows=range(7, 32)),
    "share of the read bandwidth, 1 row from memory": _figures(
        "gemm_streaming", "of read bandwidth"
    ),
    "**`packed_linear`**, Q4_0, 1 to 512 rows": _figures("packed", format="Q4_0"),
    "Q8_0, 1 to 512 rows": _figures("packed", format="Q8_0"),
}


def _summary(classes: list[Results]) -> list[list[str]]:
    heading = ["", *(results["machine"]["class"] for results in classes)]
    return [heading, *([label, *map(cell, classes)] for label, cell in SUMMARY.items())]


def _sets(classes: list[Results]) -> list[list[str]]:
    results = max(classes, key=lambda results: sum(map(len, rows_of(results, "sets"))))
    rows = rows_of(results, "sets")
    names = list(rows[0])[2:]
    return [
        [results["machine"]["class"], "rows", *(f"`{name}`" for name in names)],
        *([f"`{r['op']}`", str(r["rows"]), *(_seconds(r[name]) for name in names)] for r in rows),
    ]


def _formats(classes: list[Results]) -> list[list[str]]:
    measured = {r["machine"]["class"]: rows for r in classes if (rows := rows_of(r, "formats"))}
    columns = {"of read bandwidth": "1 row, of read bandwidth", "of int8 peak": "256 rows, of peak"}
    heading = ["", *(f"{name}: {label}" for name in measured for label in columns.values())]
    return [
        heading,
        *(
            [rows[0]["format"], *(f"{row[column]:.0%}" for row in rows for column in columns)]
            for rows in zip(*measured.values(), strict=True)
        ),
    ]


def page_with_tables(classes: list[Results]) -> str:
    page = PAGE.read_text(encoding="utf-8")
    for name, make in {"summary": _summary, "formats": _formats, "sets": _sets}.items():
        heading, *body = make(classes)
        lines = (f"| {' | '.join(line)} |\n" for line in (heading, ["---"] * len(heading), *body))
        start = page.index(mark := f"<!-- make bench: {name} -->") + len(mark)
        page = f"{page[:start]}\n\n{''.join(lines)}\n{page[page.index('<!-- end -->', start) :]}"
    return page

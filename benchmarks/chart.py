"""Draws the README's chart from the results."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

# The table, the row of it and the label of each bar.
BARS = [
    ("silu_and_mul", {"dtype": "bf16", "shape": "128 × 14336"}, "silu_and_mul, 128 rows"),
    ("situ_glu", {"dtype": "bf16", "shape": "128 × 14336"}, "situ_glu, 128 rows"),
    ("delta_prefill", {"shape": "512 tokens, 16/32"}, "gated_delta_rule, 512 tokens"),
    ("delta_decode", {"shape": "batch 1, 16/32"}, "gated_delta_rule_update, 1 token"),
    ("gemm", {"shape": "17408 × 5120", "rows": 512}, "pq2_gemm, 512 rows"),
    ("gemm", {"shape": "17408 × 5120", "rows": 1}, "pq2_gemm, 1 row"),
]
PEERS = ("ONNX Runtime", "torch.compile", "eager")


def can_draw(results: dict[str, Any]) -> bool:
    return all(table in results["tables"] for table, _, _ in BARS)


def draw(results: dict[str, Any], path: Path) -> None:
    plt.rcParams.update({"svg.hashsalt": "cpuops", "svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
    for table, key, label in reversed(BARS):
        row = next(row for row in results["tables"][table] if key.items() <= row.items())
        peer = min((p for p in PEERS if p in row), key=lambda p, row=row: row[p]["median"])
        ratio = row[peer]["median"] / row["cpuops"]["median"]
        bar = axes.barh(label, ratio, color="#2a6fb0", height=0.65)
        axes.bar_label(bar, [f"{ratio:.1f}× {peer}"], padding=4)
    machine = results["machine"]
    axes.axvline(1, color="#888888", linewidth=1, linestyle=":")
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"speed-up over the fastest peer ({machine['cpu']}, {machine['isa']}, "
        f"{machine['threads']} threads)"
    )
    figure.savefig(path, metadata={"Date": None})

"""Draws the README's chart, with a bar for each op and CPU class."""

from pathlib import Path

import matplotlib.pyplot as plt

from .results import Results, rows_of

# The label of each group of bars, with its table and the row of it.
BARS = {
    "silu_and_mul, 128 rows": ("silu_and_mul", {"dtype": "bf16", "shape": "128 × 14336"}),
    "situ_glu, 128 rows": ("situ_glu", {"dtype": "bf16", "shape": "128 × 14336"}),
    "gated_delta_rule, 512 tokens": ("delta_prefill", {"shape": "512 tokens, 16/32"}),
    "gated_delta_rule_update, 1 token": ("delta_decode", {"shape": "batch 1, 16/32"}),
    "pq2_gemm, 512 rows": ("gemm", {"shape": "17408 × 5120", "rows": [512]}),
    "pq2_gemm, 1 row": ("gemm", {"shape": "17408 × 5120", "rows": [1]}),
}
PEERS = ("ONNX Runtime", "torch.compile", "eager")


def draw(classes: list[Results], path: Path) -> None:
    plt.rcParams.update({"svg.hashsalt": "cpuops", "svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 1 + 1.3 * len(classes)), layout="constrained")
    height = 0.8 / len(classes)
    for index, results in enumerate(classes):
        rows = [rows_of(results, table, **wanted)[0] for table, wanted in BARS.values()]
        peers = [min((row[p]["median"], p) for p in PEERS if p in row)[1] for row in rows]
        ratios = [row["speed-up"] for row in rows]
        places = [place - 0.4 + (index + 0.5) * height for place in range(len(BARS))]
        label = "{class}, {isa}, {threads} threads".format_map(results["machine"])
        bars = axes.barh(places, ratios, height, label=label)
        axes.bar_label(
            bars, [f"{r:.1f}× {p}" for r, p in zip(ratios, peers, strict=True)], padding=4
        )
    axes.set_yticks(range(len(BARS)), BARS)
    axes.invert_yaxis()
    axes.axvline(1, color="#888888", linewidth=1, linestyle=":")
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed-up over the fastest peer")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})

"""Draws the README's chart of speed against error, with a panel for each model."""

from pathlib import Path

import matplotlib.pyplot as plt

from ...measuring.report import Row
from ...models.quantized import DYNAMIC
from .contenders import FLOAT, OURS
from .peers import PEERS

# The row of each panel. None has padding.
INPUTS = {
    "MiniLM-L6": "8 × 128 tokens",
    "BERT-base": "1 × 128 tokens",
    "ViT-base": "1 image",
    "Whisper-base": "1 clip",
}
MARKS = {
    OURS: ("torch-cpuops", "*", 190),
    **{name: (name, mark, 45) for name, mark in zip(PEERS, "sD^v", strict=True)},
    DYNAMIC: (f"PyTorch's {DYNAMIC}", "o", 45),
}


def draw(errors: list[Row], speeds: list[Row], machine: str, path: Path) -> None:
    plt.rcParams.update({"svg.hashsalt": "cpuops", "svg.fonttype": "none", "font.size": 9})
    rows = [row for row in speeds if row["inputs"] == INPUTS[row["model"]]]
    figure, panels = plt.subplots(
        1,
        len(rows),
        figsize=(9, 3.4),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axes, row, error in zip(panels[0], rows, errors, strict=True):
        for index, (name, (label, mark, size)) in enumerate(MARKS.items()):
            if row[name]:
                ratio = row[FLOAT]["median"] / row[name]["median"]
                axes.scatter(error[name], ratio, size, f"C{index}", mark, label=label)
        axes.set_title("{model}, {inputs}".format_map(row), fontsize=9)
        axes.set_xscale("log")
        axes.set_xticks([0.01, 0.03, 0.1, 0.3, 1], ["1%", "3%", "10%", "30%", "100%"])
        axes.axhline(1, color="#888888", linewidth=1, linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
    first = panels[0, 0]
    first.set_ylim(0, 1.1 * first.get_ylim()[1])
    first.set_ylabel("speed-up over PyTorch in float32")
    figure.supxlabel(f"error against float32 (int8; {machine})", fontsize=9)
    legend = first.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(MARKS), frameon=False, fontsize=8)
    figure.savefig(path, metadata={"Date": None})

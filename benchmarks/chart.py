"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# `shared` is left out, since it would flatten the others.
LOADS = ("single", "deep", "prefill", "batch")
COLORS = {"16-bit": "#4477aa", "Q8_0": "#66ccee", "Q4_0": "#ccbb44"}


def main() -> None:
    page = (DOCS / "performance.md").read_text("utf-8")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "octavo", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for offset, (weights, color) in enumerate(COLORS.items()):
        row = next(line for line in page.splitlines() if line.startswith(f"| {weights} |"))
        ratios = [float(ratio) for ratio in re.findall(r"\(([\d.]+)x\)", row)][: len(LOADS)]
        centers = [index + (offset - 1) * 0.28 for index in range(len(LOADS))]
        axes.bar_label(axes.bar(centers, ratios, 0.26, color=color, label=weights), fmt="%.1fx")
    axes.axhline(1, color="#555555", linewidth=1, linestyle="--", label="llama.cpp")
    axes.set_xticks(range(len(LOADS)), LOADS)
    axes.set_ylabel("Octavo's rate over llama.cpp's")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, loc="upper left")
    figure.savefig(DOCS / "performance.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()

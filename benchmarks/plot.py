"""Draw docs/performance.svg from the first table of ratios in docs/performance.md: python -m benchmarks.plot"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {"135M, Q8_0": "#0f6e66", "1.2B, Q4_K_M": "#d9a05b"}


def main() -> None:
    rows = re.findall(
        r"^\| \*\*(.+?)\*\*.*?\*\*([\d.]+)\*\*.*?\*\*([\d.]+)\*\*", (DOCS / "performance.md").read_text(), re.M
    )
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "treadle"})
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, (model, colour) in enumerate(MODELS.items()):
        ratios = [float(row[1 + column]) for row in rows]
        places = [index + 0.4 * column - 0.2 for index in range(len(rows))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, color=colour, label=model)
        axes.bar_label(bars, [row[1 + column] for row in rows], padding=3)
    axes.set(xscale="log", xlim=(1, 60), xlabel="Treadle's speed, as a multiple of llama-server's")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

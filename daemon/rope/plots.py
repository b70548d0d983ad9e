"""Draws the tuner's perplexity curves from its report, for a terminal or as an image.

A trial measures perplexity under one RoPE setting. A family is a series of trials in which only the base, or only the
scale, varies. "Near" and "far" are the perplexities of the context's first and last quarters.
"""

from math import log, sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.workers.evaluation.rope_tuner import FAMILIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BAR_COLUMNS = 36
FORMULA_NAMES = ("own", "linear", "ntk", "gradient", "yarn")  # the trials that come before the search
Json = dict[str, Any]


def text_plot(report: Json) -> str:
    """A table for each family, with a bar for each trial. The worse a trial is than the best, the longer its bar."""
    best = report["best"]
    worst_excess = max(_excess(trial, best) for trial in report["trials"]) or 1
    lines = []
    for family in FAMILIES:
        trials = _trials_of(report, family)
        if len(trials) <= 1:
            continue
        lines.append(f"{family:>12} {'near':>10} {'far':>10}")
        for trial in trials:
            numbers = f"{trial[_varied_setting(family)]:12.7g} {trial['near']:10.2f} {trial['far']:10.2f}"
            bar = "#" * (1 + round(BAR_COLUMNS * _excess(trial, best) / worst_excess))
            if trial == best:
                bar += " best"
            elif trial["name"] != family:
                bar += f" {trial['name']}"
            lines.append(f"{numbers}  {bar}")
        lines.append("")
    return "\n".join(lines)


def save_plot(report: Json, path: Path) -> None:
    """Writes an SVG or PNG of perplexity against the base, against the scale, and against position."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    base_axes, scale_axes, position_axes = figure.subplots(1, 3, sharey=True)
    for index, family in enumerate(FAMILIES):
        _draw_family(base_axes if family == "base" else scale_axes, report, family, colour=f"C{index}")
    base_axes.set(xscale="log", xlabel="freq_base", yscale="log", ylabel="perplexity")
    scale_axes.set(xlabel="freq_scale")
    _draw_positions(position_axes, report)
    base_axes.yaxis.set_major_formatter(LogFormatter())
    for axes in (base_axes, scale_axes, position_axes):
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.suptitle(f"Perplexity over {report['ctx']:,} tokens")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)


def _varied_setting(family: str) -> str:
    return "freq_base" if family == "base" else "freq_scale"


def _trials_of(report: Json, family: str) -> list[Json]:
    """A family's trials, in order of the setting that it varies."""
    trials = [trial for trial in report["trials"] if family in trial["families"]]
    return sorted(trials, key=lambda trial: trial[_varied_setting(family)])


def _excess(trial: Json, best: Json) -> float:
    """How much worse a trial is than the best, on a scale on which small differences still show beside huge ones."""
    ratio = trial["near"] * trial["far"] / (best["near"] * best["far"])
    return sqrt(max(0.0, log(ratio)))


def _draw_family(axes: "Axes", report: Json, family: str, colour: str) -> None:
    trials = _trials_of(report, family)
    settings = [trial[_varied_setting(family)] for trial in trials]
    for end, style in (("far", "o-"), ("near", ".:")):
        axes.plot(settings, [trial[end] for trial in trials], style, color=colour, label=f"{family}, {end} end")


def _draw_positions(axes: "Axes", report: Json) -> None:
    """Draws perplexity along the context, for each formula and for the best trial."""

    def draw(trial: Json, **style: Any) -> None:
        points = len(trial["curve"])
        middles = [(index + 0.5) * report["ctx"] / points for index in range(points)]
        axes.plot(middles, trial["curve"], **style)

    best = report["best"]
    for trial in report["trials"][: len(FORMULA_NAMES)]:
        if trial["name"] in FORMULA_NAMES and trial != best:
            draw(trial, label=trial["name"], linewidth=1)
    draw(best, label=f"best ({best['name']})", color="black", linewidth=2)
    axes.set(xlabel="position in the context")

"""A report's plots, as SVG whose colours are the page's variables. No text from a server goes into them."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

from treadle.daemon.loadtest.settings import Json
from treadle.daemon.loadtest.tables import TIME_NAMES

COLOURS = 6
# Drawn in stand-in colours, which are then replaced.
_INK, _GRID, _SERIES = "#010200", "#010201", [f"#01020{index + 2}" for index in range(COLOURS)]
_VARIABLES = {_INK: "--dim", _GRID: "--line"} | {colour: f"--s{index}" for index, colour in enumerate(_SERIES)}
_MARKERS = "osD^vP"
_LIMITS = {"first_token_ms": "first", "per_token_ms": "token", "gap_ms": "gap", "total_ms": "total"}


@dataclass(frozen=True)
class Series:
    server: int
    neighbours: str | None
    runs: list[Json]  # in order of load


def series_of(report: Json) -> list[Series]:
    keys = dict.fromkeys((run["server"], run["neighbours"]) for run in report["runs"])
    runs = sorted(report["runs"], key=lambda run: run["rate"] or run["users"] or 0)
    return [Series(*key, [run for run in runs if (run["server"], run["neighbours"]) == key]) for key in keys]


def plots(report: Json) -> Iterator[tuple[str, str]]:
    """Captions and pictures."""
    series, is_sweep = series_of(report), report["mode"] == "sweep"
    limits = (report["objective"] or {}).get("limits_ms", {})
    for key, name in TIME_NAMES.items():
        lines = [
            (index, [(x, run[key]) for run in each.runs if run[key] and (x := run["output_tokens_per_second"])])
            for index, each in enumerate(series)
        ]
        if any(points for _, points in lines):
            yield f"{name} against throughput", _svg(lines, "output tokens/s", limits.get(_LIMITS[key]), is_sweep)
    for key in () if is_sweep else ("first_token_ms", "per_token_ms"):
        lines = [
            (index, [(part["seconds"], part[key]) for part in run["timeline"] if part[key]])
            for index, each in enumerate(series)
            for run in each.runs
        ]
        if any(points for _, points in lines):
            yield f"{TIME_NAMES[key]} through the run", _svg(lines, "sent at, s", limits.get(_LIMITS[key]), True)


def _svg(lines: list[tuple[int, list[tuple[float, Json]]]], across: str, limit: float | None, is_joined: bool) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 10, "font.family": "sans-serif"}):
        figure = Figure(figsize=(5.4, 3.2))
        axes = figure.add_axes((0.15, 0.16, 0.82, 0.8), facecolor="none")
        for index, points in lines:
            colour, xs = _SERIES[index % COLOURS], [x for x, _ in points]
            for at, dashes, fill in (("p50", "-", colour), ("p95", "--", "none")):
                (line,) = axes.plot(xs, [times[at] for _, times in points], color=colour, mfc=fill, ms=5, lw=1.3)
                line.set(marker=_MARKERS[index % COLOURS], linestyle=dashes if is_joined else "none", clip_on=False)
        if limit is not None:
            axes.axhline(limit, color=_INK, linestyle=":", linewidth=1.5)
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.set_xlabel(across, color=_INK)
        axes.set_ylabel("ms", color=_INK)
        axes.tick_params(colors=_INK, length=0, pad=5)
        axes.grid(color=_GRID)
        axes.set_frame_on(False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    return re.sub("|".join(_VARIABLES), lambda found: f"var({_VARIABLES[found[0]]})", svg)

"""Draws a report's plots, as SVG whose colours are the page's CSS variables. No text from a server goes into them."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from treadle.daemon.loadtest.reporting.tables import LATENCY_TITLES, load_level
from treadle.daemon.loadtest.settings import Json

SERIES_COLOURS = 6
_MARKERS = "osD^vP"  # one for each colour
# Matplotlib takes only real colours. So it draws in these stand-ins, which the CSS variables then replace.
_INK = "#010200"
_GRID = "#010201"
_SERIES = [f"#01020{index + 2}" for index in range(SERIES_COLOURS)]
_CSS_VARIABLES = {_INK: "--dim", _GRID: "--line"} | {colour: f"--s{index}" for index, colour in enumerate(_SERIES)}
_LIMIT_NAMES = {"first_token_ms": "first", "per_token_ms": "token", "gap_ms": "gap", "total_ms": "total"}


@dataclass(frozen=True)
class PlotSeries:
    """The runs that share a colour: those of one server, with one value of `neighbours`."""

    server_index: int
    neighbours: str | None  # under --penalty-cost, whether the other requests are "plain" or "penalised"
    runs: list[Json]  # in order of load


class CaptionedPlot(NamedTuple):
    """A picture for the page."""

    caption: str
    svg: str


class _Curve(NamedTuple):
    """A latency's distribution at each of some values of x."""

    series_index: int
    x_values: list[float]
    distributions: list[Json]


def plot_series(report: Json) -> list[PlotSeries]:
    """A report's series, in the order in which each first ran."""
    runs_by_key: dict[tuple[int, str | None], list[Json]] = {}
    for run in report["runs"]:
        runs_by_key.setdefault((run["server"], run["neighbours"]), []).append(run)
    return [
        PlotSeries(server_index, neighbours, sorted(runs, key=load_level))
        for (server_index, neighbours), runs in runs_by_key.items()
    ]


def report_plots(report: Json) -> Iterator[CaptionedPlot]:
    """Plot each latency against throughput. Except for a sweep, also plot first-token and per-token time over a run."""
    all_series = plot_series(report)
    is_sweep = report["mode"] == "sweep"
    limits_ms = report["objective"]["limits_ms"] if report["objective"] else {}
    for latency, title in LATENCY_TITLES.items():
        curves = [_throughput_curve(index, series, latency) for index, series in enumerate(all_series)]
        if any(curve.x_values for curve in curves):
            svg = _draw_svg(curves, "output tokens/s", limits_ms.get(_LIMIT_NAMES[latency]), joins_points=is_sweep)
            yield CaptionedPlot(f"{title} against throughput", svg)
    if is_sweep:
        return
    for latency in ("first_token_ms", "per_token_ms"):
        curves = [
            _timeline_curve(index, run, latency) for index, series in enumerate(all_series) for run in series.runs
        ]
        if any(curve.x_values for curve in curves):
            svg = _draw_svg(curves, "sent at, s", limits_ms.get(_LIMIT_NAMES[latency]), joins_points=True)
            yield CaptionedPlot(f"{LATENCY_TITLES[latency]} through the run", svg)


def _throughput_curve(series_index: int, series: PlotSeries, latency: str) -> _Curve:
    runs = [run for run in series.runs if run[latency] and run["output_tokens_per_second"]]
    return _Curve(series_index, [run["output_tokens_per_second"] for run in runs], [run[latency] for run in runs])


def _timeline_curve(series_index: int, run: Json, latency: str) -> _Curve:
    slices = [part for part in run["timeline"] if part[latency]]
    return _Curve(series_index, [part["seconds"] for part in slices], [part[latency] for part in slices])


def _draw_svg(curves: list[_Curve], x_label: str, limit_ms: float | None, joins_points: bool) -> str:
    """One plot, as an <svg> element. The objective's limit is a dotted line."""
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 10, "font.family": "sans-serif"}):
        figure = Figure(figsize=(5.4, 3.2))
        axes = figure.add_axes((0.15, 0.16, 0.82, 0.8), facecolor="none")
        for curve in curves:
            _draw_curve(axes, curve, joins_points)
        if limit_ms is not None:
            axes.axhline(limit_ms, color=_INK, linestyle=":", linewidth=1.5)
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.set_xlabel(x_label, color=_INK)
        axes.set_ylabel("ms", color=_INK)
        axes.tick_params(colors=_INK, length=0, pad=5)
        axes.grid(color=_GRID)
        axes.set_frame_on(False)
        document = io.StringIO()
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(document, format="svg", transparent=True, metadata=no_metadata)
    element = "<svg" + document.getvalue().partition("<svg")[2]
    return re.sub("|".join(_CSS_VARIABLES), lambda colour: f"var({_CSS_VARIABLES[colour[0]]})", element)


def _draw_curve(axes: Axes, curve: _Curve, joins_points: bool) -> None:
    """Draws p50 with filled marks and p95 with hollow ones."""
    colour = _SERIES[curve.series_index % SERIES_COLOURS]
    for percentile, line_style, fill in (("p50", "-", colour), ("p95", "--", "none")):
        axes.plot(
            curve.x_values,
            [distribution[percentile] for distribution in curve.distributions],
            color=colour,
            marker=_MARKERS[curve.series_index % SERIES_COLOURS],
            markerfacecolor=fill,
            markersize=5,
            linestyle=line_style if joins_points else "none",
            linewidth=1.3,
            clip_on=False,
        )

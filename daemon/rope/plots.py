"""The tuner's curves, drawn from its report for a terminal or as an image."""

from math import log, sqrt
from pathlib import Path
from typing import Any

from treadle.workers.evaluation.rope_tuner import FAMILIES

BAR_COLUMNS = 36
Report = dict[str, Any]


def _setting(family: str) -> str:
    return "freq_base" if family == "base" else "freq_scale"


def _curve(report: Report, family: str) -> list[Report]:
    return sorted(
        (each for each in report["trials"] if family in each["families"]), key=lambda each: each[_setting(family)]
    )


def in_terminal(report: Report) -> str:
    """Each family's curve lies on its side. A bar's length follows how many times worse than the best it is."""

    def excess(trial: Report) -> float:
        best = report["best"]
        return sqrt(max(0.0, log(trial["near"] * trial["far"] / (best["near"] * best["far"]))))

    longest, lines = max(map(excess, report["trials"])) or 1, []
    for family in FAMILIES:
        if len(curve := _curve(report, family)) > 1:
            lines.append(f"{family:>12} {'near':>10} {'far':>10}")
            for trial in curve:
                note = "best" if trial == report["best"] else "" if trial["name"] == family else trial["name"]
                bar = "#" * (1 + round(BAR_COLUMNS * excess(trial) / longest))
                lines.append(
                    f"{trial[_setting(family)]:12.7g} {trial['near']:10.2f} {trial['far']:10.2f}  {bar} {note}".rstrip()
                )
            lines.append("")
    return "\n".join(lines)


def save_plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    bases, scales, positions = figure.subplots(1, 3, sharey=True)
    for index, family in enumerate(FAMILIES):
        axes, curve = bases if family == "base" else scales, _curve(report, family)
        for end, style in (("far", "o-"), ("near", ".:")):
            points = [each[_setting(family)] for each in curve], [each[end] for each in curve]
            axes.plot(*points, style, color=f"C{index}", label=f"{family}, {end} end")
    bases.set(xscale="log", xlabel="freq_base", yscale="log", ylabel="perplexity")
    scales.set(xlabel="freq_scale")

    named = [each for each in report["trials"][:5] if each["name"] in ("own", "linear", "ntk", "gradient", "yarn")]
    for trial in [*(each for each in named if each != report["best"]), report["best"]]:
        count, is_best = len(trial["curve"]), trial == report["best"]
        middles = [(index + 0.5) * report["ctx"] / count for index in range(count)]
        look = {"color": "black", "linewidth": 2} if is_best else {"linewidth": 1}
        positions.plot(middles, trial["curve"], label=f"best ({trial['name']})" if is_best else trial["name"], **look)
    positions.set(xlabel="position in the context")
    bases.yaxis.set_major_formatter(LogFormatter())
    for axes in (bases, scales, positions):
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.suptitle(f"Perplexity over {report['ctx']:,} tokens")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)

"""Puts a report into sentences and tables, which the terminal and the web page both show."""

from collections import Counter
from dataclasses import dataclass

from treadle.daemon.loadtest.bottleneck import describe_bottleneck
from treadle.daemon.loadtest.figures import is_unreachable
from treadle.daemon.loadtest.reporting.summaries import PERCENTILES
from treadle.daemon.loadtest.settings import Json

LATENCY_TITLES = {"first_token_ms": "First token", "per_token_ms": "Per token", "gap_ms": "Gap", "total_ms": "Total"}
HEADLINE_TITLES = {"output_tokens_per_second": "Output tokens/s", "requests_per_second": "Requests/s"} | {
    f"{latency}_{percentile}": f"{title} {percentile}, ms"
    for latency, title in LATENCY_TITLES.items()
    for percentile in PERCENTILES
}
BRIEF_HEADINGS = ["Requests", "Errors", "Tokens/s", "First p95", "Token p95"]
NO_VALUE = "-"


@dataclass(frozen=True)
class ReportTable:
    """A table whose cells are already text."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold numbers


def format_number(value: float | None) -> str:
    """A figure with up to two decimals: fewer, the larger it is."""
    if value is None:
        return NO_VALUE
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:,.2f}"


def server_name(report: Json, server_index: int) -> str:
    """A server's number and URL, with its model if that is known."""
    server = report["servers"][server_index]
    name = f"{server_index + 1}: {server['url']}"
    return f"{name} ({server['model']})" if server["model"] else name


def setup_lines(report: Json) -> list[str]:
    """What was tested: the workload, the objective and the servers."""
    workload = report["workload"]
    parts = [f"Workload {workload['name']}"]
    for side in ("prompt", "output"):
        if span := workload[f"{side}_tokens"]:
            least, most = span
            parts.append(f"{least} {side} tokens" if least == most else f"{least}-{most} {side} tokens")
    if think_seconds := workload.get("think_seconds"):
        parts.append(f"think time {think_seconds:g} s")
    parts.append(f"seed {workload['seed']}")
    lines = [", ".join(parts)]
    if objective := report["objective"]:
        limits = ", ".join(f"{name} <= {limit:,g} ms" for name, limit in objective["limits_ms"].items())
        lines.append(f"Objective: {100 * objective['share']:g}% of requests succeed with {limits}")
    return lines + [f"Server {server_name(report, index)}" for index in range(len(report["servers"]))]


def report_tables(report: Json) -> list[ReportTable]:
    """The tables that suit a report: one run in detail, or a row for each of several, with their summaries."""
    runs = report["runs"]
    tables = []
    if len(runs) == 1:
        tables += [_totals_table(runs[0]), _latency_table(runs[0])]
        if len(runs[0]["groups"]) > 1:
            tables.append(_groups_table(runs[0]))
    elif runs:
        tables.append(_runs_table(report))
        if report["mode"] == "rounds":
            tables.append(_rounds_table(report))
    for number, server in enumerate(report["servers"], 1):
        cost = server["penalty_cost"]
        if cost and any(cost["ratio"].values()):
            columns = {name.replace("_", " ").capitalize(): spreads for name, spreads in cost.items()}
            tables.append(_spreads_table(f"Plain users of server {number}: median (least - most)", columns))
    if any(run["errors_by_cause"] for run in runs):
        tables.append(_errors_table(runs))
    return tables


def verdicts(report: Json) -> list[str]:
    """The conclusions, as sentences: whether each server met the objective, at what load, and what penalties cost."""
    lines = []
    if report["interrupted"]:
        lines.append("Interrupted: these figures are of the part that ran.")
    urls = [server["url"] for server in report["servers"]]
    for index, server in enumerate(report["servers"]):
        name = server["url"] if urls.count(server["url"]) == 1 else f"Server {server_name(report, index)}"
        if capacity := server["capacity"]:
            went_down = any(run["server"] == index and is_unreachable(run) for run in report["runs"])
            line = f"{name} {_describe_capacity(capacity, was_cut_short=report['interrupted'] or went_down)}."
            line += _describe_errors(_runs_at_missed_load(report, index))
            lines.append(f"{line} It went down before the search was over." if went_down else line)
        elif server["met"]:
            lines.append(f"{name} met the objective.")
        elif server["met"] is not None:
            runs = [run for run in report["runs"] if run["server"] == index]
            lines.append(f"{name} missed the objective.{_describe_errors(runs)}")
        runs = _runs_at_missed_load(report, index) if capacity else []
        runs = runs or [run for run in report["runs"] if run["server"] == index]
        if runs and (bottleneck := runs[-1].get("bottleneck")):
            lines.append(f"{name}: {describe_bottleneck(bottleneck)}")
        cost = server["penalty_cost"]
        ratio = cost["ratio"]["per_token_ms_p50"] if cost else None
        if ratio:
            lines.append(f"{name}: penalised users change plain ones' per-token time by {_describe_change(ratio)}.")
    return lines


def _runs_at_missed_load(report: Json, server_index: int) -> list[Json]:
    """A server's runs at the lowest load at which its sweep missed the objective."""
    missed = report["servers"][server_index]["capacity"]["missed"]
    return [run for run in report["runs"] if run["server"] == server_index and (run["rate"] or run["users"]) == missed]


def _describe_errors(runs: list[Json]) -> str:
    """The sentences that follow a miss if requests failed in its runs, so that it is not put down to speed alone."""
    counts: Counter[str] = Counter()
    for run in runs:
        counts.update({cause: errors["count"] for cause, errors in run["errors_by_cause"].items()})
    if not counts:
        return ""
    total = sum(run["requests"] for run in runs)
    causes = ", ".join(f"{count:,} with {cause.replace('http_', 'HTTP ')}" for cause, count in counts.most_common())
    text = f" There, {counts.total():,} of {total:,} requests failed: {causes}."
    if "http_429" in counts:
        text += " A 429 comes from a limit on the key or on the queue, such as max-concurrent or --max-queue."
    return text


def _describe_capacity(capacity: Json, was_cut_short: bool) -> str:
    met = capacity["met"]
    missed = capacity["missed"]
    unit = capacity["unit"]
    if unit == "users" and (met or missed) == 1:
        unit = "user"
    if met is None:
        return "finished no step" if missed is None else f"misses the objective even at {missed:,g} {unit}"
    if missed is not None:
        ending = f"and misses it at {missed:,g}"
    elif was_cut_short:
        ending = "where the sweep stopped"
    else:
        ending = "which is the sweep's limit"
    return f"meets the objective at {met:,g} {unit}, {ending}"


def _describe_change(ratio: Json) -> str:
    """The spread of a ratio, as percentages up or down."""
    change = f"{ratio['median'] - 1:+.1%}"
    if ratio["min"] < ratio["max"]:
        change += f" ({ratio['min'] - 1:+.1%} to {ratio['max'] - 1:+.1%} over the rounds)"
    return change


def _totals_table(run: Json) -> ReportTable:
    rows = []

    def add_row(name: str, count: int, rate: float | None = None) -> None:
        rows.append([name, f"{count:,}", "" if rate is None else format_number(rate)])

    add_row("Requests", run["requests"])
    add_row("  completed", run["completed"], run["requests_per_second"])
    if goodput := run["goodput"]:
        add_row(f"  within the objective ({_good_share(goodput)})", goodput["requests"], goodput["requests_per_second"])
        for reason, count in goodput["missed_by"].items():
            add_row(f"  missed it by {reason}", count)
    for outcome in ("errors", "left", "cancelled"):
        if run[outcome]:
            add_row(f"  {outcome}", run[outcome])
    add_row("Prompt tokens", run["prompt_tokens"], run["prompt_tokens_per_second"])
    if run["cached_tokens"]:
        add_row("  cached", run["cached_tokens"])
    add_row("Output tokens", run["output_tokens"], run["output_tokens_per_second"])
    return ReportTable(f"{run['load']} for {run['seconds']:,.1f} s", ["", "Count", "A second"], rows)


def _latency_table(run: Json) -> ReportTable:
    statistics = [*PERCENTILES, "mean", "max"]
    rows = [
        [title, *(_statistic_cell(run[latency], statistic) for statistic in statistics)]
        for latency, title in LATENCY_TITLES.items()
    ]
    return ReportTable("Times, ms", ["", *statistics], rows)


def _groups_table(run: Json) -> ReportTable:
    rows = [[name, *_brief_cells(figures)] for name, figures in run["groups"].items()]
    return ReportTable("Kinds of request (times in ms)", ["", *BRIEF_HEADINGS], rows)


def _runs_table(report: Json) -> ReportTable:
    headings = ["Server: load", *BRIEF_HEADINGS]
    if report["objective"]:
        headings += ["Good", "Good/s"]
    rows = []
    for run in sorted(report["runs"], key=lambda run: (run["server"], load_level(run))):
        name = f"{run['server'] + 1}: {run['neighbours'] or run['load']}"
        if run["interrupted"]:
            name += " (cut)"
        row = [name, *_brief_cells(run)]
        if goodput := run["goodput"]:
            row += [_good_share(goodput), format_number(goodput["requests_per_second"])]
        rows.append(row)
    return ReportTable("Runs (times in ms)", headings, rows)


def load_level(run: Json) -> float:
    """A run's rate or number of users, by which runs are sorted. A replay at its own times has 0."""
    level: float = run["rate"] or run["users"] or 0
    return level


def _rounds_table(report: Json) -> ReportTable:
    columns = {}
    for number, server in enumerate(report["servers"], 1):
        columns[f"Server {number}"] = server["summary"]
        if number > 1:
            columns[f"{number} / 1"] = server["summary"]["ratio_to_first"]
    return _spreads_table("Median of the rounds (least - most)", columns)


def _spreads_table(title: str, columns: dict[str, Json]) -> ReportTable:
    """A row for each headline figure. `columns` has each column's spreads, by its heading."""
    rows = [
        [row_title, *(_spread_cell(spreads.get(name)) for spreads in columns.values())]
        for name, row_title in HEADLINE_TITLES.items()
    ]
    return ReportTable(title, ["", *columns], rows)


def _errors_table(runs: list[Json]) -> ReportTable:
    rows = [
        [run["label"], cause, f"{errors['count']:,}", errors["example"]]
        for run in runs
        for cause, errors in run["errors_by_cause"].items()
    ]
    return ReportTable("Errors", ["Run", "Cause", "Count", "Example"], rows, text_columns=(0, 1, 3))


def _brief_cells(figures: Json) -> list[str]:
    """The cells under BRIEF_HEADINGS."""
    return [
        f"{figures['requests']:,}",
        f"{figures['errors']:,}",
        format_number(figures["output_tokens_per_second"]),
        _statistic_cell(figures["first_token_ms"], "p95"),
        _statistic_cell(figures["per_token_ms"], "p95"),
    ]


def _spread_cell(spread: Json | None) -> str:
    if spread is None:
        return NO_VALUE
    cell = format_number(spread["median"])
    if spread["min"] < spread["max"]:
        cell += f" ({format_number(spread['min'])} - {format_number(spread['max'])})"
    return cell


def _statistic_cell(distribution: Json | None, statistic: str) -> str:
    return format_number(distribution[statistic]) if distribution else NO_VALUE


def _good_share(goodput: Json) -> str:
    return NO_VALUE if goodput["share"] is None else f"{goodput['share']:.1%}"

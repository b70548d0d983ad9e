"""A report in words and tables, which the terminal and the page both show."""

from dataclasses import dataclass

from treadle.daemon.loadtest.figures import is_unreachable
from treadle.daemon.loadtest.settings import Json

TIME_NAMES = {"first_token_ms": "First token", "per_token_ms": "Per token", "gap_ms": "Gap", "total_ms": "Total"}
HEADLINES = {"output_tokens_per_second": "Output tokens/s", "requests_per_second": "Requests/s"} | {
    f"{key}_{at}": f"{name} {at}, ms" for key, name in TIME_NAMES.items() for at in ("p50", "p95", "p99")
}
NONE = "-"
GONE = ". It went down before the search was over"


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold numbers


def number(value: float | None) -> str:
    return NONE if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def setting(report: Json) -> list[str]:
    workload, objective = report["workload"], report["objective"]
    lengths = "".join(
        f", {'-'.join(map(str, dict.fromkeys(span)))} {name} tokens"
        for name in ("prompt", "output")
        if (span := workload[f"{name}_tokens"])
    )
    lines = [f"Workload {workload['name']}{lengths}, seed {workload['seed']}"]
    if objective:
        limits = ", ".join(f"{name} <= {limit:,g} ms" for name, limit in objective["limits_ms"].items())
        lines.append(f"Objective: {100 * objective['share']:g}% of requests succeed with {limits}")
    return lines + [f"Server {server_name(report, index)}" for index in range(len(report["servers"]))]


def server_name(report: Json, index: int) -> str:
    server = report["servers"][index]
    return f"{index + 1}: {server['url']}" + (f" ({server['model']})" if server["model"] else "")


def tables(report: Json) -> list[Table]:
    runs, found = report["runs"], []
    if len(runs) == 1:
        found += [_totals(runs[0]), _times(runs[0]), *[_groups(runs[0])] * (len(runs[0]["groups"]) > 1)]
    elif runs:
        found.append(_runs(report))
    if report["mode"] == "rounds" and len(runs) > 1:
        columns = {}
        for index, server in enumerate(report["servers"], 1):
            columns[f"Server {index}"] = server["summary"]
            columns |= {f"{index} / 1": server["summary"]["ratio_to_first"]} if index > 1 else {}
        found.append(_spreads("Median of the rounds (least - most)", columns))
    for index, server in enumerate(report["servers"], 1):
        if (cost := server["penalty_cost"]) and any(cost["ratio"].values()):
            columns = {name.replace("_", " ").capitalize(): each for name, each in cost.items()}
            found.append(_spreads(f"Plain users of server {index}: median (least - most)", columns))
    errors = [
        [run["label"], cause, f"{each['count']:,}", each["example"]]
        for run in runs
        for cause, each in run["errors_by_cause"].items()
    ]
    return found + [Table("Errors", ["Run", "Cause", "Count", "Example"], errors, (0, 1, 3))] * bool(errors)


def verdicts(report: Json) -> list[str]:
    lines = ["Interrupted: these figures are of the part that ran."] * report["interrupted"]
    urls = [server["url"] for server in report["servers"]]
    for index, server in enumerate(report["servers"]):
        name = server["url"] if urls.count(server["url"]) == 1 else f"Server {server_name(report, index)}"
        if capacity := server["capacity"]:
            is_gone = any(run["server"] == index and is_unreachable(run) for run in report["runs"])
            lines.append(f"{name} {_capacity(capacity, report['interrupted'] or is_gone)}{GONE * is_gone}.")
        elif server["met"] is not None:
            lines.append(f"{name} {'met' if server['met'] else 'missed'} the objective.")
        if ratio := (server["penalty_cost"] or {}).get("ratio", {}).get("per_token_ms_p50"):
            lines.append(f"{name}: penalised users change plain ones' per-token time by {_change(ratio)}.")
    return lines


def _capacity(capacity: Json, is_cut: bool) -> str:
    met, missed = capacity["met"], capacity["missed"]
    unit = "user" if capacity["unit"] == "users" and (met or missed) == 1 else capacity["unit"]
    if met is None:
        return "finished no step" if missed is None else f"misses the objective even at {missed:,g} {unit}"
    end = "where the sweep stopped" if is_cut else "which is the sweep's limit"
    return f"meets the objective at {met:,g} {unit}, " + (end if missed is None else f"and misses it at {missed:,g}")


def _change(ratio: Json) -> str:
    between = f" ({ratio['min'] - 1:+.1%} to {ratio['max'] - 1:+.1%} over the rounds)"
    return f"{ratio['median'] - 1:+.1%}{between if ratio['min'] < ratio['max'] else ''}"


def _totals(run: Json) -> Table:
    def row(name: str, count: int, rate: float | None) -> list[str]:
        return [name, f"{count:,}", number(rate) if rate is not None else ""]

    rows = [row("Requests", run["requests"], None), row("  completed", run["completed"], run["requests_per_second"])]
    if good := run["goodput"]:
        rows.append(row(f"  within the objective ({_share(run)})", good["requests"], good["requests_per_second"]))
        rows += [row(f"  missed it by {name}", count, None) for name, count in good["missed_by"].items()]
    rows += [row(f"  {name}", run[name], None) for name in ("errors", "left", "cancelled") if run[name]]
    rows.append(row("Prompt tokens", run["prompt_tokens"], run["prompt_tokens_per_second"]))
    rows += [row("  cached", run["cached_tokens"], None)] * bool(run["cached_tokens"])
    rows.append(row("Output tokens", run["output_tokens"], run["output_tokens_per_second"]))
    return Table(f"{run['load']} for {run['seconds']:,.1f} s", ["", "Count", "A second"], rows)


def _times(run: Json) -> Table:
    columns = ["p50", "p95", "p99", "mean", "max"]
    rows = [[name, *(_at(run, key, at) for at in columns)] for key, name in TIME_NAMES.items()]
    return Table("Times, ms", ["", *columns], rows)


BRIEF_HEAD = ["Requests", "Errors", "Tokens/s", "First p95", "Token p95"]


def _brief(figures: Json) -> list[str]:
    times = [_at(figures, key, "p95") for key in ("first_token_ms", "per_token_ms")]
    return [f"{figures['requests']:,}", f"{figures['errors']:,}", number(figures["output_tokens_per_second"]), *times]


def _groups(run: Json) -> Table:
    rows = [[name, *_brief(each)] for name, each in run["groups"].items()]
    return Table("Kinds of request (times in ms)", ["", *BRIEF_HEAD], rows)


def _runs(report: Json) -> Table:
    has_goodput = report["objective"] is not None
    runs = sorted(report["runs"], key=lambda run: (run["server"], run["rate"] or run["users"] or 0))
    rows = [
        [
            f"{run['server'] + 1}: {run['neighbours'] or run['load']}{' (cut)' * run['interrupted']}",
            *_brief(run),
            *([_share(run), number(run["goodput"]["requests_per_second"])] if has_goodput else []),
        ]
        for run in runs
    ]
    return Table("Runs (times in ms)", ["Server: load", *BRIEF_HEAD, *["Good", "Good/s"] * has_goodput], rows)


def _spreads(title: str, columns: dict[str, Json]) -> Table:
    def cell(each: Json | None) -> str:
        if each is None:
            return NONE
        between = f" ({number(each['min'])} - {number(each['max'])})" if each["min"] < each["max"] else ""
        return number(each["median"]) + between

    rows = [[name, *(cell(column.get(key)) for column in columns.values())] for key, name in HEADLINES.items()]
    return Table(title, ["", *columns], rows)


def _at(figures: Json, key: str, at: str) -> str:
    return number(figures[key] and figures[key][at])


def _share(run: Json) -> str:
    return NONE if not run["goodput"] or run["goodput"]["share"] is None else f"{run['goodput']['share']:.1%}"

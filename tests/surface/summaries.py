"""Reduces the recorder's outcomes to lines of text that hold on any machine: names and statuses, but no wording."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.behaviour.outcomes import leaves

Outcomes = dict[str, Any]


def flags(help_pages: Outcomes) -> Iterator[str]:
    """Each command, and the spellings of each of its flags."""
    for command, lines in help_pages.items():
        yield command
        for line in lines:
            if spellings := re.match(r"(?:\* )?((?:--?[a-z][\w,-]* )+)", line):
                yield f"    {spellings[1].strip()}"


def reply_keys(replies: Outcomes) -> Iterator[str]:
    """Calls with the same status and keys, then those. The server with keys shows only who gets which status."""
    calls_by_shape = defaultdict(list)
    statuses_by_call = defaultdict(list)
    for name, outcome in replies.items():
        server, _, call = name.partition(": ")
        if server == "keys":
            call, _, caller = call.removesuffix(")").partition(" (")
            statuses_by_call[call].append(f"{caller} {outcome['status']}")
        else:
            calls_by_shape[outcome["status"], _keys_by_parent(outcome["body"])].append(call)
    for (status, keys), calls in calls_by_shape.items():
        yield from (f"{call} -> {status}" for call in calls)
        yield from (f"    {line}" for line in keys)
    yield "With keys:"
    yield from (f"    {call}: {', '.join(statuses)}" for call, statuses in statuses_by_call.items())


def _keys_by_parent(body: Any) -> tuple[str, ...]:
    children = defaultdict(set)
    for path, _ in leaves(body):
        path = re.sub(r"\[\d+\]", "[]", path).removesuffix(".wording")
        path = re.sub(r"(logprobs\.top_logprobs)\[\].*", r"\1", path, flags=re.DOTALL)  # its keys are tokens' texts
        parent, _, key = path.rpartition(".")
        if key:
            children[parent].add(key.replace("[]", ""))
    return tuple(f"{parent or '.'}: {' '.join(sorted(keys))}" for parent, keys in sorted(children.items()))


def field_statuses(outcomes: Outcomes) -> Iterator[str]:
    """Fields that treat values alike, then the values that get each status. `error.param` shows if it is another."""
    values_by_field: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes.values():
        if "field" in outcome:
            values_by_field[outcome["route"], outcome["field"]][_verdict(outcome)].append(outcome["value"])
    fields_by_treatment = defaultdict(list)
    for (route, field), verdicts in values_by_field.items():
        treatment = tuple(f"    {verdict}: {' '.join(values)}" for verdict, values in sorted(verdicts.items()))
        fields_by_treatment[route, treatment].append(field)
    for (route, treatment), fields in sorted(fields_by_treatment.items(), key=lambda item: (item[0][0], item[1])):
        yield f"{route} {' '.join(fields)}"
        yield from treatment


def _verdict(outcome: dict[str, Any]) -> str:
    if outcome["status"] == 200:
        return "200"
    param = outcome["body"]["error"]["param"]
    return str(outcome["status"]) if param == outcome["field"] else f"{outcome['status']} naming {param or 'no field'}"


def precedence(servers: Outcomes) -> Iterator[str]:
    """What each server showed, wherever they differ. The first line says which sources each was given."""
    yield " | ".join(name.removeprefix("precedence: ") for name in servers)
    shown = [dict(leaves(_settings_shown(server))) for server in servers.values()]
    for path in sorted(set().union(*shown)):
        values = [json.dumps(settings.get(path)) for settings in shown]
        if len(set(values)) > 1:
            yield f"{path}: {' | '.join(values)}"


def _settings_shown(server: dict[str, Any]) -> dict[str, Any]:
    props = dict(server["props"]["body"])
    defaults = props.pop("default_generation_settings")["params"]
    del props["chat_template"]
    return {
        "default": {name: str(value) if isinstance(value, list) else value for name, value in defaults.items()},
        "props": props | {"model_path": props["model_path"].rpartition("/")[2]},
        "status with key": server["keys"],
        "prompt": server["template"]["body"]["prompt"],
        "console status": server["console"]["status"],
        "pages of each worker": str([worker["total_pages"] for worker in server["workers"]["body"]]),
        "allowed origins": str([name for name, headers in server.items() if name.startswith("http") and headers]),
    }


def refusals(outcomes: Outcomes) -> Iterator[str]:
    """Each command's exit status, and the flags, variables and files that its complaint names."""
    for name, outcome in outcomes.items():
        yield f"{name.removeprefix('refused: ')} -> {outcome['exit_status']} {' '.join(outcome['names'])}".strip()


def metric_names(outcomes: Outcomes) -> Iterator[str]:
    """Each metric's name, type and labels, and then the keys of the log's lines."""
    for name, family in outcomes.items():
        if name.startswith("metric: "):
            labels = {label for sample in family["samples"] for label in re.findall(r'(\w+)="', sample)}
            yield " ".join([name.removeprefix("metric: "), family["type"], *sorted(labels)])
    log_lines: Iterable[dict[str, Any]] = (line for name, line in outcomes.items() if name.startswith("log: "))
    yield from sorted({f"log: {' '.join(sorted(line))}" for line in log_lines})

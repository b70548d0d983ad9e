"""The `settings` section: which source of a setting wins, how values are read, and which are refused.

Starting a server is the slow part, so each server is given many settings at once.
"""

import json
import shlex
from functools import partial
from itertools import takewhile
from typing import Any

from benchmarks.behaviour.bodies import CHAT, COMPLETION, prompt_for
from benchmarks.behaviour.client import Client, HttpCall
from benchmarks.behaviour.command import Invocation, StartError, Treadle, run_jobs
from benchmarks.behaviour.outcomes import command_outcome, reply_outcome, without_varying
from benchmarks.behaviour.sections.setting_cases import ACCEPTED, LAYERED, REFUSED, REPORTS, SOURCES

LLAMA_NAMES = {"batch-size": "BATCH", "parallel": "N_PARALLEL", "reasoning-format": "THINK"}
_SHORT = {"max_tokens": 4, "seed": 1}
# Between them, these calls show nearly every setting of a server.
PROBES = {
    "props": HttpCall("/props"),
    "workers": HttpCall("/workers"),
    "slots": HttpCall("/slots"),
    "console": HttpCall("/console/about"),
    "template": HttpCall("/apply-template", prompt_for(CHAT)),
    "completion": HttpCall(COMPLETION, _SHORT | {"prompt": "Hello", "n_probs": 1}),
    "chat": HttpCall(CHAT, _SHORT | prompt_for(CHAT) | {"logit_bias": [["<think>", 100]]}),
    "embedding": HttpCall("/v1/embeddings", {"input": "Hello", "dimensions": 2}),
    "kobold": HttpCall("/api/v1/config/max_length"),
}
KEYS = ("key-1", "key-2", "key-3", "key-4")
ORIGINS = ("http://localhost", *(f"http://site{number}.example" for number in range(1, 5)))


def record(treadle: Treadle) -> dict[str, Any]:
    jobs = {f"accepted: {name}": partial(_observe_server, treadle, case) for name, case in ACCEPTED.items()}
    jobs |= {f"report: {_describe(case)}": partial(_observe_report, treadle, case) for case in REPORTS}
    return record_precedence(treadle) | record_refusals(treadle) | run_jobs(jobs)


def record_refusals(treadle: Treadle) -> dict[str, Any]:
    """Give `serve` one bad setting after another."""
    return run_jobs({f"refused: {_describe(case)}": partial(_observe_refusal, treadle, case) for case in REFUSED})


def record_precedence(treadle: Treadle) -> dict[str, Any]:
    """Give every setting a different value in all four sources, and then take the highest source away, in turn."""
    jobs = {}
    for highest in range(len(SOURCES)):
        sources = SOURCES[highest:]
        jobs[f"precedence: {', '.join(sources)}"] = partial(_observe_server, treadle, _layered(sources))
    return run_jobs(jobs)


def _layered(sources: tuple[str, ...]) -> Invocation:
    flags, variables, config_lines = ["--in-process", "--config", "treadle.toml"], {}, []
    for name, values in LAYERED.items():
        given = {source: value for source, value in zip(SOURCES, values, strict=True) if source in sources}
        variable = name.upper().replace("-", "_")
        for source, value in given.items():
            text = value if isinstance(value, str) else json.dumps(value)
            if source == "flag" and isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            elif source == "flag":
                flags += [f"--{name}", text]
            elif source == "TREADLE_*":
                variables[f"TREADLE_{variable}"] = text
            elif source == "file":
                config_lines.append(f"{name} = {json.dumps(value)}")
            else:
                variables[f"LLAMA_ARG_{LLAMA_NAMES.get(name, variable)}"] = text
    return Invocation(shlex.join(flags), variables, {"treadle.toml": "\n".join(config_lines)})


def _observe_server(treadle: Treadle, invocation: Invocation) -> dict[str, Any]:
    try:
        with treadle.serve(invocation) as server:
            send = server.client.send
            observed: dict[str, Any] = {"log": _startup_lines(server.log())}
            observed["keys"] = {key: send(HttpCall("/props", headers={"X-Api-Key": key})).status for key in KEYS}
            admin = {"X-Api-Key": next((key for key in KEYS if _is_admin(server.client, key)), "")}
            for name, call in PROBES.items():
                observed[name] = reply_outcome(send(HttpCall(call.path, call.body, headers=admin)), ran_alone=True)
            for origin in ORIGINS:
                preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                reply = send(HttpCall(CHAT, method="OPTIONS", headers=preflight))
                observed[origin] = {name: value for name, value in reply.headers.items() if name.startswith("access-")}
            return observed
    except StartError as error:
        return {"did not start": str(error).partition("\n")[2]}


def _is_admin(client: Client, key: str) -> bool:
    return client.send(HttpCall("/workers", headers={"X-Api-Key": key})).status == 200


def _startup_lines(log: str) -> list[str]:
    """What the server said of its settings before it was ready."""
    lines = takewhile(lambda line: "Serving on" not in line, log.splitlines())
    return [f"(JSON) {json.loads(line)['message']}" if line.startswith("{") else line for line in lines]


def _observe_refusal(treadle: Treadle, invocation: Invocation) -> dict[str, Any]:
    """The model does not exist, so settings that are accepted end in status 1, and no server is left to stop."""
    config = "--config treadle.toml" if "treadle.toml" in invocation.files else ""
    arguments = f"serve -m missing.gguf --in-process --port 0 {config} {invocation.arguments}"
    return command_outcome(treadle.run(Invocation(arguments, invocation.variables, invocation.files)))


def _observe_report(treadle: Treadle, invocation: Invocation) -> dict[str, Any]:
    result = treadle.run(invocation)
    if result.stdout.startswith("{"):
        return command_outcome(result) | {"output": without_varying(json.loads(result.stdout), ran_alone=True)}
    return command_outcome(result) | {"output": result.stdout.splitlines()}


def _describe(invocation: Invocation) -> str:
    variables = [f"{name}={value}" for name, value in invocation.variables.items()]
    files = [f"{name}: {text[:60]!r}" for name, text in invocation.files.items()]
    return " ".join(filter(None, [*variables, invocation.arguments, *files]))

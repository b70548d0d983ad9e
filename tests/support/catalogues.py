"""Config files with several models, and what tests ask of a daemon that serves one."""

import json
from pathlib import Path

from tests.support.server import Server

GREEDY = {"prompt": [5, 6, 7, 8], "n_predict": 12, "temperature": 0, "ignore_eos": True, "return_tokens": True}


def write_config(path: Path, models: dict[str, dict], **top) -> Path:
    """Write a config file in one move, as a careful editor does."""

    def lines(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    tables = (line for name, table in models.items() for line in (f"[models.{json.dumps(name)}]", *lines(table)))
    path.with_suffix(".new").write_text("\n".join([*lines(top), *tables]))
    return path.with_suffix(".new").replace(path)


def tokens_from(server: Server, name: str | None, **fields) -> list[int]:
    return server.ask("/completion", GREEDY | {"model": name} | fields)["tokens"]


def statuses(server: Server) -> dict[str, dict]:
    return {model["id"]: model["status"] for model in server.get("/v1/models").json["data"]}


def loaded_names(server: Server) -> set[str]:
    return {name for name, status in statuses(server).items() if status["value"] == "loaded"}

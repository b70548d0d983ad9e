"""The flags for keys, TLS and the log."""

import csv
from typing import Annotated, Any

import typer

from treadle.daemon.cli.flags.groups import Fields
from treadle.daemon.tenants.key_file import KEY_RULE, PLACEHOLDER_COMPLAINT, is_key, is_placeholder

LOG_FORMATS = ("plain", "json")
LOG_LEVELS = ("debug", "info", "warning", "error")


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Keys, TLS and the log")


def keys_group(
    api_key: Annotated[
        list[str] | None, _flag("--api-key", "KEY", "A key that clients must send. Repeat it, or use commas.")
    ] = None,
    admin_key: Annotated[
        list[str] | None, _flag("--admin-key", "KEY", "A key that also opens /metrics, /workers and /slots.")
    ] = None,
    api_key_file: Annotated[
        str | None, _flag("--api-key-file", "PATH", "Keys, one a line or as TOML with limits. Reloaded on a change.")
    ] = None,
    ssl_cert_file: Annotated[str | None, _flag("--ssl-cert-file", "PATH", "Serve HTTPS with this PEM chain.")] = None,
    ssl_key_file: Annotated[str | None, _flag("--ssl-key-file", "PATH", "Its private key.")] = None,
) -> Fields:
    paths = {"--api-key-file": api_key_file, "--ssl-cert-file": ssl_cert_file, "--ssl-key-file": ssl_key_file}
    for flag, path in paths.items():
        if path == "":  # most likely from an unset shell variable, which must not leave the server open
            raise typer.BadParameter("it is empty. Give a path, or remove this setting", param_hint=flag)
    if bool(ssl_cert_file) != bool(ssl_key_file):
        raise typer.BadParameter("TLS needs both --ssl-cert-file and --ssl-key-file, which may name the same file")
    return {
        "api_keys": _keys(api_key, "--api-key"),
        "admin_keys": _keys(admin_key, "--admin-key"),
        "key_file": api_key_file,
        "tls_files": ssl_cert_file and (ssl_cert_file, ssl_key_file),
    }


def _keys(given: list[str] | None, flag: str) -> tuple[str, ...]:
    """As in llama-server, double quotes keep a comma inside a key."""
    try:
        rows = [next(csv.reader([text.strip()], skipinitialspace=True, strict=True)) for text in given or ()]
    except csv.Error:
        raise typer.BadParameter("it has a line break, or a quote that is not closed", param_hint=flag) from None
    keys = tuple(key for row in rows for key in map(str.strip, row) if key)
    if given and not (keys and all(map(is_key, keys))):
        raise typer.BadParameter(f"{KEY_RULE}. Give one, or remove this setting", param_hint=flag)
    if any(map(is_placeholder, keys)):
        raise typer.BadParameter(PLACEHOLDER_COMPLAINT, param_hint=flag)
    return keys


def log_group(
    log_format: Annotated[str, _flag("--log-format", "plain|json", "How lines are written to stderr.")] = "plain",
    log_level: Annotated[str, _flag("--log-level", "LEVEL", "debug, info, warning or error.")] = "info",
    log_prompts: Annotated[bool, _flag("--log-prompts", None, "Log the text of users' prompts.")] = False,
) -> Fields:
    if log_format not in LOG_FORMATS:
        raise typer.BadParameter(f"give plain or json, not {log_format!r}", param_hint="--log-format")
    if (level := log_level.lower()) not in LOG_LEVELS:
        raise typer.BadParameter(f"it is one of {', '.join(LOG_LEVELS)}, not {log_level!r}", param_hint="--log-level")
    if log_prompts and level not in LOG_LEVELS[:2]:
        raise typer.BadParameter(f"prompts are logged as info, which --log-level {level} hides")
    return {"logs_json": log_format == "json", "log_level": level, "logs_prompts": log_prompts}

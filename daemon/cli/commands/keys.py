"""`treadle keys`: add, list and revoke the keys in a key file. A running daemon follows within a second."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from treadle.daemon.tenants.key_file import KeyPolicy

KeyFile = Annotated[
    Path, typer.Option("--api-key-file", envvar="TREADLE_API_KEY_FILE", metavar="PATH", help="The daemon's key file.")
]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The person or program that holds the key.")]


def keys_commands() -> typer.Typer:
    commands = typer.Typer(name="keys", help="Add, list and revoke API keys.", no_args_is_help=False)
    commands.command("add")(add)
    commands.command("list")(list_keys)
    commands.command("revoke")(revoke)
    return commands


def add(
    name: Name,
    key_file: KeyFile,
    admin: Annotated[bool, typer.Option("--admin", help="Open the admin routes to it.")] = False,
    expires: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="Its last day, in UTC.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A model that it may use. Repeat it.")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(min=1, metavar="N", help="Its quota for a day.")] = None,
    tokens_per_month: Annotated[int | None, typer.Option(min=1, metavar="N", help="Its quota for a month.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(min=1, metavar="N", help="Its rate limit.")] = None,
    max_concurrent: Annotated[int | None, typer.Option(min=1, metavar="N", help="Its requests at once.")] = None,
) -> None:
    """Make a key, and print it. The file gets only its hash, so it cannot be shown again."""
    from treadle.daemon.tenants.key_editing import add_key

    fields = {
        "admin": admin,
        "expires": expires and expires.date(),
        "models": model,
        "tokens-per-day": tokens_per_day,
        "tokens-per-month": tokens_per_month,
        "tokens-per-minute": tokens_per_minute,
        "max-concurrent": max_concurrent,
    }
    print(add_key(key_file, name, {field: value for field, value in fields.items() if value}))
    print(f"That is the key of {name}. It cannot be shown again.", file=sys.stderr)


def list_keys(key_file: KeyFile) -> None:
    """Show each key's name and limits, and never the key."""
    from treadle.daemon.system.text_files import read_text
    from treadle.daemon.tenants.key_file import parse_keys

    policies = list(parse_keys(read_text(str(key_file)), str(key_file), may_be_empty=True).values())
    for policy in dict.fromkeys(policy for policy in policies if policy.name):
        print(f"{policy.name}: {', '.join(_rights(policy)) or 'no limits'}")
    if unnamed := sum(not policy.name for policy in policies):
        print(f"{unnamed} in a plain list, with no names. Adding a key names them key-1 and so on.")


def revoke(name: Name, key_file: KeyFile) -> None:
    """Remove a key. Its requests that are running may finish."""
    from treadle.daemon.tenants.key_editing import revoke_key

    keys_left = revoke_key(key_file, name)
    print(f"Revoked the key of {name}.")
    if not keys_left:
        print(f"{key_file} now holds no key, so no daemon will start with it.", file=sys.stderr)


def _rights(policy: "KeyPolicy") -> list[str]:
    limits = {
        "tokens a day": policy.tokens_per_day,
        "tokens a month": policy.tokens_per_month,
        "tokens a minute": policy.tokens_per_minute,
        "requests at once": policy.max_concurrent,
    }
    rights = ["admin"] if policy.is_admin else []
    if policy.expires_at:
        rights.append(f"{'expired' if policy.has_expired else 'expires'} {policy.expires_at:%Y-%m-%d %H:%M %Z}")
    if policy.models is not None:
        rights.append(f"models {' '.join(sorted(policy.models)) or 'none'}")
    return rights + [f"{limit:,} {unit}" for unit, limit in limits.items() if limit]

"""`treadle pull`, `treadle list` and `treadle rm`: the models that Treadle keeps on this machine's disk."""

import json
import time
from typing import Annotated

import typer

from treadle.daemon.cli.flags.typer_options import JsonFlag, as_usage_errors, with_flags
from treadle.workers.protocol.errors import TreadleError

JSON_VERSION = 1  # keys may be added within a version, and are never changed or removed


def pull(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="REPO[:QUANT] on Hugging Face, or a checkpoint's FOLDER[:QUANT]."),
    ] = None,
    config: Annotated[
        str | None, typer.Option("--config", metavar="PATH", help="Pull every model that this config file names.")
    ] = None,
) -> None:
    """Download and convert models now, so that `treadle serve` need not."""
    from treadle.daemon.cli.serve_command import read_catalogue
    from treadle.daemon.registry.version import fetch_files
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.daemon.terminal.progress import progress_display
    from treadle.workers.files.gguf.model_file import open_gguf
    from treadle.workers.files.sources.resolve import split_local_name
    from treadle.workers.memory.size_text import format_size

    if not models and not config:
        raise typer.BadParameter("name a model, or give --config")
    wanted = {}
    for name in models or ():
        is_local = name.startswith((".", "/", "~")) or split_local_name(name)[0].exists()
        wanted[name] = ServeSettings(model=name) if is_local else ServeSettings(hf_repo=name)
    if config:
        with as_usage_errors():
            wanted |= {model.name: model.settings for model in read_catalogue(config).definitions}

    has_failed = False
    for name, settings in wanted.items():
        with progress_display() as display:
            try:
                file = open_gguf(split_local_name(fetch_files(settings, display.progress).model or "")[0])
            except TreadleError as error:
                display.say(f"treadle: {name}: {error}")
                has_failed = True
                continue
        print(f"{name}: {format_size(file.size_bytes)} in {file.path}", flush=True)
    if has_failed:
        raise typer.Exit(1)


@with_flags
def list_stored(as_json: JsonFlag = False) -> None:
    """List the models that Treadle has downloaded or converted, with their sizes."""
    from treadle.workers.files.sources.stored_models import stored_models
    from treadle.workers.memory.size_text import format_size

    models = stored_models()
    if as_json:
        entries = [
            {"name": model.name, "kind": model.kind, "bytes": model.size_bytes, "path": str(model.path)}
            for model in models
        ]
        print(json.dumps({"version": JSON_VERSION, "models": entries}, indent=2))
        return
    if not models:
        print("Treadle has stored no model. `treadle pull REPO[:QUANT]` fetches one.")
        return
    width = max(len(model.name) for model in models)
    print(f"{'NAME':<{width}}  {'KIND':<10}  {'SIZE':>10}  STORED")
    for model in models:
        day = time.strftime("%Y-%m-%d", time.localtime(model.modified_at))
        print(f"{model.name:<{width}}  {model.kind:<10}  {format_size(model.size_bytes):>10}  {day}")


def remove_stored(
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help="As `treadle list` shows it. Without :QUANT, it is every quantisation."),
    ],
) -> None:
    """Delete models that Treadle has downloaded or converted. It deletes no file that anything else put there."""
    from treadle.workers.files.sources.stored_models import stored_models
    from treadle.workers.memory.size_text import format_size

    models = stored_models()
    for name in names:
        if not any(model.matches(name) for model in models):
            raise TreadleError(f"Treadle has stored nothing as {name!r}, so nothing was removed: see `treadle list`")
        # A local checkpoint's conversion goes by its folder's last name, which others may share.
        local = [
            model for model in models if model.matches(name) and model.kind == "conversion" and "/" not in model.name
        ]
        if len({model.path.parent for model in local}) > 1:
            paths = ", ".join(str(model.path) for model in local)
            raise TreadleError(
                f"{name!r} fits conversions of several folders, so nothing was removed. Name one: {paths}"
            )
    for model in models:
        if any(map(model.matches, names)):
            print(f"Removed {model.name} ({model.kind}), which freed {format_size(model.remove())}", flush=True)

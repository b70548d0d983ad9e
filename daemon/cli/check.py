"""`treadle serve --check`: every fault that a start would meet and that can be found without loading weights."""

import os
from dataclasses import replace
from pathlib import Path

from treadle.daemon.cli.commands.plan import PlanFlags, planning
from treadle.daemon.generation.traces import CallTracer
from treadle.daemon.http.listener import resolve
from treadle.daemon.preprocessing.defaults import with_model_defaults
from treadle.daemon.preprocessing.grammar_check import check_grammar
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.server.credentials import Credentials
from treadle.daemon.settings.catalogue import Catalogue, ModelDefinition
from treadle.daemon.settings.errors import checked_step, collecting_faults, print_note
from treadle.daemon.settings.loading import check_settings, gather_settings
from treadle.daemon.settings.serve import ServeSettings, read_spec
from treadle.daemon.settings.sources.command_line import FlagReader
from treadle.daemon.usage.database import read_usage
from treadle.workers.protocol.errors import TreadleError


def find_faults(command_line: FlagReader) -> list[str]:
    """The faults, each as one message. A faulty setting is left out, so that those after it are checked too."""
    with collecting_faults() as faults:
        given = gather_settings(command_line, os.environ)
        settings = check_settings(given, check_grammar)
        _check_daemon(settings)
        for definition in Catalogue(given, settings, check_grammar).definitions:
            with checked_step(f"the model {definition.name}: "):
                _check_model(definition, settings.models_ram_bytes)
    return faults


def _check_daemon(settings: ServeSettings) -> None:
    """The port is not tried, since the daemon that is to be replaced may hold it."""
    with checked_step():
        Credentials(replace(settings, tls_files=None))
    with checked_step():
        Credentials(replace(settings, api_key_file=None))
    with checked_step():
        settings.access.exposure(resolve(settings.host), settings.needs_key)
    with checked_step():
        if settings.usage_file:
            _check_usage_file(Path(settings.usage_file))
    with checked_step():
        if settings.traces_endpoint:
            CallTracer.sending_to(settings.traces_endpoint).close()


def _check_usage_file(path: Path) -> None:
    read_usage(path, ("day",), since="9999")
    path = path.absolute()
    folder = next(folder for folder in path.parents if os.path.lexists(folder))  # SQLite makes its journal there.
    if not all(os.access(part, os.W_OK) for part in (folder, path) if os.path.lexists(part)) or not folder.is_dir():
        raise TreadleError(f"the usage file {path} cannot be written: give --usage-file, or --no-keep-usage")


def _check_model(definition: ModelDefinition, ram_bytes: int | None) -> None:
    with planning(definition.settings, PlanFlags(), ram_bytes) as (settings, file, report):
        with checked_step(f"the model {definition.name}: "):
            model = ServedModel.load(file, read_spec(settings, file), definition.names, settings.chat_template)
            with_model_defaults(settings.request_defaults, model)
            for warning in model.template_faults() if settings.chat_template else ():
                if "is broken at line" in warning:  # Any other fault may come only from the one trial message.
                    raise TreadleError(warning.removeprefix("WARNING: "))
                print_note(warning.removeprefix("WARNING: "))
        is_for_other_nodes = settings.ray_address and settings.stage_count > 1  # Only they know their memory.
        if report["problem"] and not is_for_other_nodes:
            raise TreadleError(report["problem"])

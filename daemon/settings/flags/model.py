"""Flags that name a model, and change what its file says."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.daemon.cli.flags.groups import Fields
from treadle.daemon.cli.flags.memory import HfRepo, Model, check_one_model
from treadle.workers.protocol.errors import InputError

if TYPE_CHECKING:
    from treadle.workers.files.gguf.overrides import Overrides

OverrideKv = Annotated[
    list[str] | None,
    typer.Option(
        "--override-kv",
        metavar="KEY=TYPE:VALUE",
        help="Replace a metadata key. The types are int, float, bool and str. Repeat it, or use commas.",
    ),
]


def model_group(
    model: Model = None,
    hf_repo: HfRepo = None,
    hf_file: Annotated[
        str | None, typer.Option("-hff", "--hf-file", metavar="NAME", help="One file of that repository.")
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Use only what was downloaded before.")] = False,
    override_kv: OverrideKv = None,
) -> Fields:
    check_one_model(model, hf_repo)
    if hf_file:
        if not hf_repo:
            raise typer.BadParameter("it needs -hf", param_hint="--hf-file")
        hf_repo = f"{hf_repo.partition(':')[0]}:{hf_file}"
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads it once, when it is imported
    return {"model": model, "hf_repo": hf_repo, "overrides": parse_overrides(override_kv)}


def parse_overrides(texts: list[str] | None) -> "Overrides":
    from treadle.workers.files.gguf.overrides import read_overrides

    try:
        return read_overrides(texts or ())
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--override-kv") from None

"""The flags that name a model, and change what its file says."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError
from treadle.workers.protocol.errors import InputError

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings
    from treadle.workers.files.gguf.overrides import Overrides

ModelPathFlag = Annotated[
    str | None, FlagInfo("-m --model", metavar="PATH", help="A GGUF file, or a folder of safetensors.")
]
HfRepoFlag = Annotated[
    str | None, FlagInfo("-hf -hfr --hf-repo", metavar="REPO[:QUANT]", help="A model on Hugging Face.")
]
OverrideKvFlag = Annotated[
    list[str] | None,
    FlagInfo(
        metavar="KEY=TYPE:VALUE",
        help="Replace a metadata key. The types are int, float, bool and str. Repeat it, or use commas.",
    ),
]


@dataclass(frozen=True)
class ModelFlags:
    """Which model to load."""

    model: ModelPathFlag = None
    hf_repo: HfRepoFlag = None
    hf_file: Annotated[str | None, FlagInfo("-hff --hf-file", metavar="NAME", help="One file of that repository.")] = (
        None
    )
    offline: Annotated[bool, FlagInfo("--offline", help="Use only what was downloaded before.")] = False
    override_kv: OverrideKvFlag = None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        """--offline takes effect here, for this process and its children."""
        check_one_model(self.model, self.hf_repo)
        hf_repo = self.hf_repo
        if self.hf_file:
            if not hf_repo:
                raise InvalidSettingError("it needs -hf", "--hf-file")
            repository = hf_repo.partition(":")[0]
            hf_repo = f"{repository}:{self.hf_file}"
        if self.offline:
            os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads it once, when it is imported
        return replace(settings, model=self.model, hf_repo=hf_repo, overrides=read_override_flags(self.override_kv))


def check_one_model(model: str | None, hf_repo: str | None) -> None:
    if (model is None) == (hf_repo is None):
        raise InvalidSettingError("name one model, with either -m PATH or -hf REPO")


def read_override_flags(texts: list[str] | None) -> "Overrides":
    """The values of --override-kv."""
    from treadle.workers.files.gguf.overrides import parse_overrides

    try:
        return parse_overrides(texts or ())
    except InputError as error:
        raise InvalidSettingError(str(error), "--override-kv") from None

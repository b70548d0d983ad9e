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


@dataclass(frozen=True)
class ModelFlags:
    """Which model to load. Every command that takes a model has this group."""

    model: Annotated[
        str | None,
        FlagInfo("-m --model", metavar="PATH", help="A GGUF file, or a folder of safetensors.", is_inherited=False),
    ] = None
    hf_repo: Annotated[
        str | None,
        FlagInfo("-hf -hfr --hf-repo", metavar="REPO[:QUANT]", help="A model on Hugging Face.", is_inherited=False),
    ] = None
    hf_file: Annotated[
        str | None, FlagInfo("-hff --hf-file", metavar="NAME", help="One file of that repository.", is_inherited=False)
    ] = None
    offline: Annotated[bool, FlagInfo("--offline", help="Use only what was downloaded before.")] = False
    override_kv: Annotated[
        list[str] | None,
        FlagInfo(
            metavar="KEY=TYPE:VALUE",
            help="Replace a metadata key. The types are int, float, bool and str. Repeat it, or use commas.",
        ),
    ] = None

    @property
    def names_model(self) -> bool:
        return self.model is not None or self.hf_repo is not None

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        """Check the flags and fill them in. --offline also takes effect here, for this process and its children."""
        names_both = self.model is not None and self.hf_repo is not None
        if names_both or not (self.names_model or settings.has_catalogue):
            raise InvalidSettingError("name one model, with either -m PATH or -hf REPO")
        hf_repo = self.hf_repo
        if self.hf_file:
            if not hf_repo:
                raise InvalidSettingError("it needs -hf", "--hf-file")
            repository = hf_repo.partition(":")[0]
            hf_repo = f"{repository}:{self.hf_file}"
        if self.offline:
            os.environ["HF_HUB_OFFLINE"] = "1"  # huggingface_hub reads it once, when it is imported
        return replace(settings, model=self.model, hf_repo=hf_repo, overrides=_read_override_flags(self.override_kv))

    def check_optional(self) -> None:
        """Refuse the flags that qualify a model if none is named. This is for a command that can do without one."""
        qualifiers = {"--hf-file": self.hf_file, "--offline": self.offline, "--override-kv": self.override_kv}
        for flag, value in qualifiers.items():
            if value and not self.names_model:
                raise InvalidSettingError(f"{flag} needs a model file: give -m or -hf")

    def serve_arguments(self) -> list[str]:
        """The same flags as arguments for `treadle serve`, which checks them."""
        arguments = ["--offline"] if self.offline else []
        for flag, value in (("-m", self.model), ("-hf", self.hf_repo), ("-hff", self.hf_file)):
            if value is not None:
                arguments += [flag, value]
        for override in self.override_kv or ():
            arguments += ["--override-kv", override]
        return arguments


def _read_override_flags(texts: list[str] | None) -> "Overrides":
    """The values of --override-kv."""
    from treadle.workers.files.gguf.overrides import parse_overrides

    try:
        return parse_overrides(texts or ())
    except InputError as error:
        raise InvalidSettingError(str(error), "--override-kv") from None

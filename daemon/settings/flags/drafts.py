"""The flags for speculative decoding."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError, print_note
from treadle.daemon.settings.flags.memory import parse_cache_type

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

# Those of llama-server's values of --spec-type that are supported.
NGRAM_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
DRAFT_TYPES = ("none", "draft-simple", "draft-mtp", *NGRAM_TYPES)

_draft_flag = partial(FlagInfo, panel="Speculative decoding")


@dataclass(frozen=True)
class DraftFlags:
    """Where drafts come from, and how long they may be."""

    speculation: Annotated[
        bool, _draft_flag(help="Draft tokens, and check them in one step. It changes no answer.")
    ] = True
    model_draft: Annotated[
        str | None,
        _draft_flag(
            "-md --model-draft --spec-draft-model",
            metavar="PATH",
            help="A small model with the same vocabulary, or an MTP head.",
            is_inherited=False,
        ),
    ] = None
    hf_repo_draft: Annotated[
        str | None,
        _draft_flag(
            "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
            metavar="REPO[:QUANT]",
            help="The same, on Hugging Face.",
            is_inherited=False,
        ),
    ] = None
    spec_type: Annotated[
        list[str] | None,
        _draft_flag(metavar="LIST", help="Other drafts to use: draft-mtp, ngram-mod or none.", show_default="all"),
    ] = None
    spec_draft_n_max: Annotated[
        int | None,
        _draft_flag(
            "--spec-draft-n-max --draft --draft-n --draft-max",
            metavar="N",
            min=0,
            help="The most tokens in a draft.",
            show_default="as many as pay, up to 15",
        ),
    ] = None
    cache_type_k_draft: Annotated[
        str,
        _draft_flag("-ctkd --cache-type-k-draft --spec-draft-type-k", metavar="TYPE", help="-ctk for the draft."),
    ] = "f16"
    cache_type_v_draft: Annotated[
        str,
        _draft_flag("-ctvd --cache-type-v-draft --spec-draft-type-v", metavar="TYPE", help="-ctv for the draft."),
    ] = "f16"

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        from treadle.workers.models.drafts.options import DraftOptions

        if self.model_draft and self.hf_repo_draft:
            raise InvalidSettingError("name one draft, with either -md PATH or -hfd REPO")
        names_draft = bool(self.model_draft or self.hf_repo_draft)
        types = _parse_types(self.spec_type, names_draft)
        options = DraftOptions(
            uses_own_head="draft-mtp" in types,
            uses_ngrams=not types.isdisjoint(NGRAM_TYPES),
            max_tokens=self.spec_draft_n_max,
            key_type=_draft_cache_type(self.cache_type_k_draft, "--cache-type-k-draft", names_draft),
            value_type=_draft_cache_type(self.cache_type_v_draft, "--cache-type-v-draft", names_draft),
        )
        if not self.speculation or self.spec_draft_n_max == 0:
            if names_draft:
                print_note("-md and -hfd have no effect, since speculation is off.")
            return replace(settings, speculation=False)
        return replace(
            settings,
            speculation=names_draft or options.uses_own_head or options.uses_ngrams,
            draft_model=self.model_draft or None,
            draft_hf_repo=self.hf_repo_draft or None,
            drafts=options,
        )


def _parse_types(lists: list[str] | None, names_draft: bool) -> set[str]:
    """The supported kinds of draft in --spec-type, or all of them if it names none."""
    types = {name.strip() for names in lists or () for name in names.split(",")}
    for name in sorted(types.difference(DRAFT_TYPES)):
        print_note(f"--spec-type {name} has no effect: the supported kinds are {', '.join(DRAFT_TYPES)}.")
    if "draft-simple" in types and not names_draft:
        print_note("--spec-type draft-simple has no effect without -md or -hfd.")
    return types.intersection(DRAFT_TYPES) or set(DRAFT_TYPES)


def _draft_cache_type(name: str, flag: str, names_draft: bool) -> str:
    """A type that is not supported stops the start only if a draft is named. Most models have no other."""
    try:
        return parse_cache_type(name, flag)
    except InvalidSettingError as error:
        if names_draft:
            raise
        print_note(f"{flag} has no effect: {error.complaint}.")
        return "f16"

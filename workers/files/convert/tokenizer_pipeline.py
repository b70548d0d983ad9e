"""What a checkpoint's tokenizer does around its merges, as GGUF's keys: normalising, splitting, adding BOS and EOS.

Each function raises `UnsupportedStepError` for a step that would change a token and that we lack.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.workers.files.gguf import own_keys
from treadle.workers.text.pretokenizers import DIGIT, GPT2_WORDS, PRETOKENIZERS

Json = Mapping[str, Any]

_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPENDS_SPACE = {"type": "Prepend", "prepend": "▁"}


class UnsupportedStepError(Exception):
    """Its message names a part of tokenizer.json."""


def is_byte_level(fast: Json) -> bool:
    """`fast`, here and below, is the contents of tokenizer.json."""
    return any(step["type"] == "ByteLevel" for step in _steps(fast.get("pre_tokenizer")))


def prepends_space(fast: Json) -> bool:
    """Whether the normalizer puts a space in front of each text between two added tokens."""
    return _PREPENDS_SPACE in _steps(fast.get("normalizer"))


def byte_level_keys(fast: Json) -> dict[str, Any]:
    """Names the pre-tokenizer that cuts text as this file does. A guess would quietly worsen every answer."""
    patterns = [pattern for step in _steps(fast["pre_tokenizer"]) for pattern in _patterns(step)]
    alike = [family for family in PRETOKENIZERS if list(family.patterns) == patterns]
    if not alike:
        raise UnsupportedStepError("a pre_tokenizer with no name in GGUF")
    whole_words = bool(fast["model"].get("ignore_merges"))
    family = next((family for family in alike if family.whole_words == whole_words), alike[0])
    keys = {"tokenizer.ggml.pre": family.names[0], **_normalizer_keys(fast, known=())}
    if family.whole_words != whole_words:
        keys[own_keys.IGNORE_MERGES] = whole_words
    return keys


def sentencepiece_keys(fast: Json) -> dict[str, Any]:
    """How spaces are marked, and where one is put in front of a text."""
    if fast["model"].get("ignore_merges"):
        raise UnsupportedStepError("ignore_merges in a SentencePiece vocabulary")
    normalizers = list(_steps(fast.get("normalizer")))
    keys = _normalizer_keys(fast, known=(_MARKS_SPACES, _PREPENDS_SPACE))
    keys["tokenizer.ggml.add_space_prefix"] = prepends_space(fast)
    for step in _steps(fast.get("pre_tokenizer")):
        # Gemma's tokenizer splits at spaces when none is left.
        is_idle = step["type"] == "Split" and step["pattern"] == {"String": " "} and _MARKS_SPACES in normalizers
        if step["type"] == "Metaspace" and step["replacement"] == "▁" and not prepends_space(fast):
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            keys |= metaspace_keys(scheme, step.get("split", True))
        elif not is_idle or step.get("invert"):
            raise UnsupportedStepError(f"the pre_tokenizer {step['type']!r:.80}")
    return keys


def metaspace_keys(scheme: str, split: bool) -> dict[str, Any]:
    return {
        "tokenizer.ggml.add_space_prefix": scheme != "never",
        own_keys.METASPACE_SCHEME: scheme,
        own_keys.METASPACE_SPLIT: split,
    }


def framing_ids(fast: Json) -> tuple[int | None, int | None]:
    """The token that is put before a text, and the one that is put after it."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(fast.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "SpecialToken" in item:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
                else:
                    side = after
        elif step["type"] != "ByteLevel":  # which changes only offsets
            raise UnsupportedStepError(f"the post_processor {step['type']!r:.80}")
    if len(before) > 1 or len(after) > 1:
        raise UnsupportedStepError("a post_processor that adds several tokens at one end of a text")
    return (before[0] if before else None), (after[0] if after else None)


def _normalizer_keys(fast: Json, known: tuple[Json, ...]) -> dict[str, Any]:
    keys = {}
    for step in _steps(fast.get("normalizer")):
        if step["type"] == "NFC":
            keys[own_keys.NFC] = True
        elif step not in known:
            raise UnsupportedStepError(f"the normalizer {step['type']!r:.80}")
    return keys


def _patterns(step: Json) -> list[str | None]:
    """The regular expressions by which a pre-tokenizer's step cuts text. None stands for any other way."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [GPT2_WORDS] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [DIGIT]
    if step["type"] == "Split" and (step["behavior"] == "Isolated" or _keeps_matches(step)):
        return [step["pattern"].get("Regex")]
    return [None]


def _keeps_matches(split: Json) -> bool:
    """Phi-4's way to write a split. It drops what the pattern does not match, and the known patterns match all."""
    return split["behavior"] == "Removed" and bool(split.get("invert"))


def _steps(stage: Json | None) -> Iterator[Json]:
    """The steps of a stage of tokenizer.json, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from _steps(step)
    elif stage:
        yield stage

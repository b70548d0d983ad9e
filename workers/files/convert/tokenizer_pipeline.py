"""Converts tokenizer.json's steps other than merging to GGUF's keys: normalising, splitting, adding BOS and EOS.

Each function raises `UnsupportedStepError` for a step that would change a token and that Treadle lacks.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.workers.files.gguf import own_keys
from treadle.workers.text.pretokenizers import DIGIT, GPT2_WORDS, PRETOKENIZERS

TokenizerJson = Mapping[str, Any]  # one of the tokenizer's JSON files, or an object within it

_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPENDS_SPACE = {"type": "Prepend", "prepend": "▁"}


class UnsupportedStepError(Exception):
    """The tokenizer has a step that cannot be converted. The message names it."""


def is_byte_level(tokenizer_json: TokenizerJson) -> bool:
    """Whether the vocabulary is byte-level BPE."""
    return any(step["type"] == "ByteLevel" for step in _steps(tokenizer_json.get("pre_tokenizer")))


def prepends_space(tokenizer_json: TokenizerJson) -> bool:
    """Whether the normalizer puts a space in front of each text between two added tokens."""
    return _PREPENDS_SPACE in _steps(tokenizer_json.get("normalizer"))


def byte_level_keys(tokenizer_json: TokenizerJson) -> dict[str, Any]:
    """The keys that name the pre-tokenizer which cuts text just as this file does.

    A near match is refused, since it would quietly worsen every answer.
    """
    patterns = [pattern for step in _steps(tokenizer_json["pre_tokenizer"]) for pattern in _split_patterns(step)]
    matching = [family for family in PRETOKENIZERS if list(family.patterns) == patterns]
    if not matching:
        raise UnsupportedStepError("a pre_tokenizer with no name in GGUF")
    ignore_merges = bool(tokenizer_json["model"].get("ignore_merges"))
    family = next((family for family in matching if family.ignore_merges == ignore_merges), matching[0])
    keys = {"tokenizer.ggml.pre": family.names[0], **_normalizer_keys(tokenizer_json, known=())}
    if family.ignore_merges != ignore_merges:
        keys[own_keys.IGNORE_MERGES] = ignore_merges
    return keys


def sentencepiece_keys(tokenizer_json: TokenizerJson) -> dict[str, Any]:
    """The keys for how spaces are marked, and where one is put in front of a text."""
    if tokenizer_json["model"].get("ignore_merges"):
        raise UnsupportedStepError("ignore_merges in a SentencePiece vocabulary")
    normalizers = list(_steps(tokenizer_json.get("normalizer")))
    keys = _normalizer_keys(tokenizer_json, known=(_MARKS_SPACES, _PREPENDS_SPACE))
    keys["tokenizer.ggml.add_space_prefix"] = prepends_space(tokenizer_json)
    for step in _steps(tokenizer_json.get("pre_tokenizer")):
        # Gemma's tokenizer splits at spaces, but its normalizer has already replaced them all.
        has_no_effect = step["type"] == "Split" and step["pattern"] == {"String": " "} and _MARKS_SPACES in normalizers
        if step["type"] == "Metaspace" and step["replacement"] == "▁" and not prepends_space(tokenizer_json):
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            keys |= metaspace_keys(scheme, step.get("split", True))
        elif not has_no_effect or step.get("invert"):
            raise UnsupportedStepError(f"the pre_tokenizer {step['type']!r:.80}")
    return keys


def metaspace_keys(scheme: str, split: bool) -> dict[str, Any]:
    """The keys for tokenizers' Metaspace step, which marks spaces and may put one in front of a text."""
    return {
        "tokenizer.ggml.add_space_prefix": scheme != "never",
        own_keys.METASPACE_SCHEME: scheme,
        own_keys.METASPACE_SPLIT: split,
    }


def added_bos_and_eos(tokenizer_json: TokenizerJson) -> tuple[int | None, int | None]:
    """The token that is put before a text, and the one that is put after it. Either may be None."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(tokenizer_json.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "SpecialToken" in item:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
                else:  # the text itself
                    side = after
        elif step["type"] != "ByteLevel":  # which changes only offsets
            raise UnsupportedStepError(f"the post_processor {step['type']!r:.80}")
    if len(before) > 1 or len(after) > 1:
        raise UnsupportedStepError("a post_processor that adds several tokens at one end of a text")
    return (before[0] if before else None), (after[0] if after else None)


def _normalizer_keys(tokenizer_json: TokenizerJson, known: tuple[TokenizerJson, ...]) -> dict[str, Any]:
    """The key for NFC, if it is used. Any other normalizer must be `known` to the caller."""
    keys = {}
    for step in _steps(tokenizer_json.get("normalizer")):
        if step["type"] == "NFC":
            keys[own_keys.NFC] = True
        elif step not in known:
            raise UnsupportedStepError(f"the normalizer {step['type']!r:.80}")
    return keys


def _split_patterns(step: TokenizerJson) -> list[str | None]:
    """The regular expressions by which a pre-tokenizer's step cuts text. None stands for any other way."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [GPT2_WORDS] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [DIGIT]
    if step["type"] == "Split" and (step["behavior"] == "Isolated" or _keeps_matches(step)):
        return [step["pattern"].get("Regex")]
    return [None]


def _keeps_matches(split: TokenizerJson) -> bool:
    """Whether a split is written as Phi-4's is, to drop what its pattern does not match.

    That is the same as "Isolated", since the known patterns match all of a text.
    """
    return split["behavior"] == "Removed" and bool(split.get("invert"))


def _steps(stage: TokenizerJson | None) -> Iterator[TokenizerJson]:
    """The steps of a stage of tokenizer.json, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or ():
            yield from _steps(step)
    elif stage:
        yield stage

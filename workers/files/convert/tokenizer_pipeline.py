"""Converts tokenizer.json's steps other than merging to GGUF's keys: normalising, splitting, adding BOS and EOS.

Each function raises `UnsupportedStepError` for a step that would change a token and that Treadle lacks.
"""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.workers.files.gguf import own_keys
from treadle.workers.text.pretokenizers import DIGIT, GPT2_WORDS, PRETOKENIZERS

TokenizerJson = Mapping[str, Any]  # one of the tokenizer's JSON files, or an object within it

_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPENDS_SPACE = {"type": "Prepend", "prepend": "▁"}
_SQUEEZES_SPACES = [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": space} for space in " ▁"]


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


def wordpiece_keys(tokenizer_json: TokenizerJson, settings: TokenizerJson) -> dict[str, Any]:
    """The keys for BERT's normalizer. As in transformers, a BertTokenizer's `settings` win over tokenizer.json."""
    model = tokenizer_json["model"]
    for name, usual in (("continuing_subword_prefix", "##"), ("max_input_chars_per_word", 100)):
        if model.get(name, usual) != usual:
            raise UnsupportedStepError(f"{name} = {model[name]!r:.80}")
    for stage, usual in (("normalizer", "BertNormalizer"), ("pre_tokenizer", "BertPreTokenizer")):
        if (types := [step["type"] for step in _steps(tokenizer_json.get(stage))]) != [usual]:
            raise UnsupportedStepError(f"the {stage} {types!r:.80} in a WordPiece vocabulary")
    [normalizer] = _steps(tokenizer_json["normalizer"])
    if not normalizer.get("clean_text", True):
        raise UnsupportedStepError("clean_text = false")
    stated = settings if str(settings.get("tokenizer_class", "BertTokenizer")).startswith("BertTokenizer") else {}
    lowercases = bool(stated.get("do_lower_case", normalizer["lowercase"]))
    strips_accents = stated.get("strip_accents", normalizer.get("strip_accents"))
    return {
        "tokenizer.ggml.normalizer.lowercase": lowercases,
        "tokenizer.ggml.normalizer.strip_accents": lowercases if strips_accents is None else bool(strips_accents),
        own_keys.ISOLATES_HAN: bool(stated.get("tokenize_chinese_chars", normalizer["handle_chinese_chars"])),
    }


def unigram_keys(tokenizer_json: TokenizerJson) -> dict[str, Any]:
    """The keys for how a Unigram vocabulary normalises characters, and marks spaces."""
    if tokenizer_json["model"].get("byte_fallback"):
        raise UnsupportedStepError("byte_fallback in a Unigram vocabulary")
    keys: dict[str, Any] = {"tokenizer.ggml.remove_extra_whitespaces": False}
    for stage in ("normalizer", "pre_tokenizer"):
        for step in _steps(tokenizer_json.get(stage)):
            if step["type"] == "Precompiled":
                if step["precompiled_charsmap"]:
                    keys["tokenizer.ggml.precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
            elif step["type"] in ("WhitespaceSplit", "Strip") or step in _SQUEEZES_SPACES:
                keys["tokenizer.ggml.remove_extra_whitespaces"] = True
            elif step["type"] == "Metaspace" and step["replacement"] == "▁" and step.get("split", True):
                adds_space = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
                keys["tokenizer.ggml.add_space_prefix"] = adds_space
            else:
                raise UnsupportedStepError(f"the {stage} {step['type']!r:.80}")
    if "tokenizer.ggml.add_space_prefix" not in keys:
        raise UnsupportedStepError("no Metaspace step in a Unigram vocabulary")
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
        elif step["type"] in ("BertProcessing", "RobertaProcessing"):
            before.append(step["cls"][1])
            after.append(step["sep"][1])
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

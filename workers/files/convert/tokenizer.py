"""Converts a checkpoint's tokenizer files to GGUF's keys: the vocabulary, the special tokens and the chat templates."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from treadle.workers.files.convert.checkpoint import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    NAMED_TEMPLATES_PATTERN,
    read_settings,
)
from treadle.workers.files.convert.sentencepiece import read_sentencepiece
from treadle.workers.files.convert.tokenizer_pipeline import (
    TokenizerJson,
    UnsupportedStepError,
    added_bos_and_eos,
    byte_level_keys,
    is_byte_level,
    metaspace_keys,
    prepends_space,
    sentencepiece_keys,
    unigram_keys,
    wordpiece_keys,
)
from treadle.workers.files.gguf import own_keys
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.vocabulary import SEPARATOR_KEY, TokenType

# Added tokens that are markup, though checkpoints often do not call them special.
_MARKUP_PATTERN = r"<[|\uff5c].*[|\uff5c]>|<unused\d+>|<(pad|mask|2mass)>|\[@BOS@]"


class _VocabularyEntry(NamedTuple):
    """One token, as the GGUF file will state it."""

    text: str
    score: float
    token_type: int
    strips: int = 0  # the bits of `own_keys.TOKEN_STRIPS`


def tokenizer_metadata(folder: Path, vocabulary_size: int) -> dict[str, Any]:
    """All the tokenizer's keys, for an embedding of `vocabulary_size` rows."""
    try:
        return _tokenizer_metadata(folder, vocabulary_size)
    except UnsupportedStepError as error:
        raise ModelError(f"{folder}: the tokenizer has {error}, which cannot be converted; use a GGUF copy") from None


def _tokenizer_metadata(folder: Path, vocabulary_size: int) -> dict[str, Any]:
    tokenizer_json = read_settings(folder / "tokenizer.json")
    settings = _read_tokenizer_settings(folder)
    entries, keys = _read_tokenizer_json(tokenizer_json, settings) if tokenizer_json else _read_tokenizer_model(folder)
    is_sentencepiece = keys["tokenizer.ggml.model"] == "llama"
    keys |= _settings_keys(folder, settings, is_sentencepiece, has_json=bool(tokenizer_json))
    added = _added_tokens(folder, tokenizer_json, settings)
    if prepends_space(tokenizer_json) and own_keys.METASPACE_SCHEME not in keys:
        _refuse_normalized(added)
    _apply_added_tokens(entries, added)
    _apply_special_tokens(entries, _special_texts(settings))

    # The embedding often has more rows than there are tokens, and GGUF wants a token for each row.
    rows = [
        entries.get(token_id) or _VocabularyEntry(f"[PAD{token_id}]", 0.0, TokenType.UNUSED)
        for token_id in range(vocabulary_size)
    ]
    if is_sentencepiece:
        rows = [_with_plain_spaces(row) for row in rows]
    keys |= _special_id_keys(folder, settings, rows)
    if keys["tokenizer.ggml.model"] == "bert":
        rows = [_with_word_start_marked(row) for row in rows]
        keys |= _cls_and_sep_keys(tokenizer_json)
    keys |= _vocabulary_keys(rows, has_scores=keys["tokenizer.ggml.model"] in ("llama", "t5"))
    keys |= _add_bos_and_eos_keys(tokenizer_json, settings, keys)
    return keys | _template_keys(folder, settings)


def _with_plain_spaces(row: _VocabularyEntry) -> _VocabularyEntry:
    """Write a user-defined token's "▁" as a space.

    Such tokens are matched before the text's spaces become "▁". Some of Gemma's hold spaces.
    """
    if row.token_type == TokenType.USER_DEFINED:
        return row._replace(text=row.text.replace("▁", " "))
    return row


def _with_word_start_marked(row: _VocabularyEntry) -> _VocabularyEntry:
    """WordPiece puts "##" before a token that continues a word. GGUF puts "▁" before one that does not."""
    if row.token_type in (TokenType.CONTROL, TokenType.UNKNOWN):
        return row
    return row._replace(text=row.text[2:] if row.text.startswith("##") else f"▁{row.text}")


def _cls_and_sep_keys(tokenizer_json: TokenizerJson) -> dict[str, Any]:
    """The keys for the two tokens that WordPiece puts around every text."""
    cls_id, sep_id = added_bos_and_eos(tokenizer_json)
    if cls_id is None or sep_id is None:
        raise UnsupportedStepError("a WordPiece vocabulary whose post_processor does not add [CLS] and [SEP]")
    return {"tokenizer.ggml.bos_token_id": cls_id, "tokenizer.ggml.eos_token_id": sep_id, SEPARATOR_KEY: sep_id}


def _vocabulary_keys(rows: list[_VocabularyEntry], has_scores: bool) -> dict[str, Any]:
    """The keys that have an item for each token."""
    keys: dict[str, Any] = {}
    if has_scores:
        keys["tokenizer.ggml.scores"] = [row.score for row in rows]
    keys["tokenizer.ggml.tokens"] = [row.text for row in rows]
    keys["tokenizer.ggml.token_type"] = [int(row.token_type) for row in rows]
    # Without this key, a SentencePiece model whose name holds "phi3" would be taken to strip as Phi-3 does.
    if has_scores or any(row.strips for row in rows):
        keys[own_keys.TOKEN_STRIPS] = [row.strips for row in rows]
    return keys


def _read_tokenizer_settings(folder: Path) -> TokenizerJson:
    """tokenizer_config.json merged with special_tokens_map.json.

    As in transformers, special_tokens_map.json wins only in checkpoints from before `added_tokens_decoder`.
    """
    config = read_settings(folder / "tokenizer_config.json")
    special = read_settings(folder / "special_tokens_map.json")
    return special | config if "added_tokens_decoder" in config else config | special


def _read_tokenizer_model(folder: Path) -> tuple[dict[int, _VocabularyEntry], dict[str, Any]]:
    """Read SentencePiece's tokenizer.model. Return its tokens by id, and its GGUF keys."""
    if not (folder / "tokenizer.model").exists():
        raise ModelError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    original = read_sentencepiece(folder / "tokenizer.model")
    entries = {
        token_id: _VocabularyEntry(token.text, token.score, token.token_type)
        for token_id, token in enumerate(original.tokens)
    }
    return entries, {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": original.adds_space_prefix}


def _read_tokenizer_json(
    tokenizer_json: TokenizerJson, settings: TokenizerJson
) -> tuple[dict[int, _VocabularyEntry], dict[str, Any]]:
    """Read tokenizer.json. Return its tokens by id, and its GGUF keys."""
    model = tokenizer_json["model"]
    model_type = model.get("type") or _unstated_model_type(model)
    if model_type == "WordPiece":
        entries = {token_id: _VocabularyEntry(text, 0.0, TokenType.NORMAL) for text, token_id in model["vocab"].items()}
        return entries, {"tokenizer.ggml.model": "bert", **wordpiece_keys(tokenizer_json, settings)}
    if model_type == "Unigram":
        entries = {
            token_id: _VocabularyEntry(text, float(score), TokenType.NORMAL)
            for token_id, (text, score) in enumerate(model["vocab"])
        }
        entries[model["unk_id"]] = entries[model["unk_id"]]._replace(token_type=TokenType.UNKNOWN)
        return entries, {"tokenizer.ggml.model": "t5", **unigram_keys(tokenizer_json)}
    if model_type != "BPE" or not (is_byte_level(tokenizer_json) or model.get("byte_fallback")):
        known = "byte-level BPE, SentencePiece BPE, WordPiece and Unigram"
        raise UnsupportedStepError(f"a model of another kind (only {known} are known)")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise UnsupportedStepError(f"{name} = {model[name]!r:.80}")

    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    merges = [" ".join(pair) for pair in pairs]
    if is_byte_level(tokenizer_json):
        entries = {token_id: _VocabularyEntry(text, 0.0, TokenType.NORMAL) for text, token_id in model["vocab"].items()}
        return entries, {
            "tokenizer.ggml.model": "gpt2",
            **byte_level_keys(tokenizer_json),
            "tokenizer.ggml.merges": merges,
        }

    # Other programs go by SentencePiece's scores, which tokenizer.json lacks. Its merges are in the order of those
    # scores, so a token's first merge serves as well.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
    entries = {}
    for text, token_id in model["vocab"].items():
        if text == model["unk_token"]:
            token_type = TokenType.UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", text):
            token_type = TokenType.BYTE
        else:
            token_type = TokenType.NORMAL
        score = -float(ranks.get(text, len(pairs)))
        entries[token_id] = _VocabularyEntry(text, score, token_type)
    return entries, {"tokenizer.ggml.model": "llama", **sentencepiece_keys(tokenizer_json), own_keys.MERGES: merges}


def _unstated_model_type(model: TokenizerJson) -> str:
    """The oldest files leave the type out, and their other keys tell it."""
    if "unk_id" in model:
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "BPE"


def _settings_keys(folder: Path, settings: TokenizerJson, is_sentencepiece: bool, has_json: bool) -> dict[str, Any]:
    """What tokenizer_config.json changes in how text is split. That depends on the class which transformers picks."""
    tokenizer_class = str(settings.get("tokenizer_class")).removesuffix("Fast")
    adds_space = settings.get("add_prefix_space")
    if settings.get("split_special_tokens"):
        raise UnsupportedStepError("split_special_tokens = true")
    if not is_sentencepiece:
        if adds_space and tokenizer_class in ("GPT2Tokenizer", "Qwen2Tokenizer"):
            raise UnsupportedStepError("add_prefix_space = true in a byte-level vocabulary")
        return {}
    # Mistral and Phi-3 name this class too, but for them transformers goes by tokenizer.json.
    if tokenizer_class == "LlamaTokenizer" and read_settings(folder / CONFIG_FILE).get("model_type") == "llama":
        scheme = "always" if settings.get("legacy") else "first"
        return metaspace_keys("never" if adds_space is False else scheme, split=False)
    if not has_json and isinstance(adds_space, bool):
        return {"tokenizer.ggml.add_space_prefix": adds_space}
    return {}


def _added_tokens(folder: Path, tokenizer_json: TokenizerJson, settings: TokenizerJson) -> dict[int, TokenizerJson]:
    """The added tokens by id, from the three files that may list them. A later file wins."""
    return {
        **{token_id: {"content": text} for text, token_id in read_settings(folder / "added_tokens.json").items()},
        **{token["id"]: token for token in tokenizer_json.get("added_tokens") or ()},
        **{int(token_id): token for token_id, token in (settings.get("added_tokens_decoder") or {}).items()},
    }


def _refuse_normalized(added: dict[int, TokenizerJson]) -> None:
    """Refuse added tokens that are normalized.

    A normalizer that prepends a space prepends one to these tokens too, so they would match only after a space.
    """
    for token in added.values():
        if token.get("normalized"):
            raise UnsupportedStepError(f"normalized = true for the token {token['content']!r:.80}")


def _special_texts(settings: TokenizerJson) -> list[str]:
    """The tokens that the settings name in any role, in the order in which transformers adds them."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [settings.get(key) for key in (*roles, *settings) if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or ()
        tokens += listed.values() if isinstance(listed, dict) else listed
    return list(dict.fromkeys(text for text in map(_text_of, tokens) if text and isinstance(text, str)))


def _text_of(token: Any) -> Any:
    """The text of a token that the settings give either as a string or as an object."""
    return token["content"] if isinstance(token, dict) else token


def _apply_added_tokens(entries: dict[int, _VocabularyEntry], added: dict[int, TokenizerJson]) -> None:
    """Mark the tokens that are matched whole, before any merging."""
    for token_id, token in added.items():
        text = token["content"]
        if token.get("single_word"):
            raise UnsupportedStepError(f"single_word = true for the token {text!r:.80}")
        entry = entries.get(token_id) or _VocabularyEntry("", 0.0, TokenType.UNUSED)
        if entry.text != text or entry.token_type not in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE):
            is_control = token.get("special") or re.fullmatch(_MARKUP_PATTERN, text)
            entry = _VocabularyEntry(text, entry.score, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
        left = own_keys.STRIPS_LEFT if token.get("lstrip") else 0
        right = own_keys.STRIPS_RIGHT if token.get("rstrip") else 0
        entries[token_id] = entry._replace(strips=left | right)


def _apply_special_tokens(entries: dict[int, _VocabularyEntry], texts: list[str]) -> None:
    """Mark the tokens that have a role, which are matched whole too. A token not in `entries` gets the next id."""
    ids = {entry.text: token_id for token_id, entry in entries.items()}
    for text in texts:
        if text not in ids:
            entries[max(entries) + 1] = _VocabularyEntry(text, 0.0, TokenType.CONTROL)
        elif entries[ids[text]].token_type == TokenType.NORMAL:
            entries[ids[text]] = entries[ids[text]]._replace(token_type=TokenType.USER_DEFINED)


def _special_id_keys(folder: Path, settings: TokenizerJson, rows: list[_VocabularyEntry]) -> dict[str, Any]:
    """The keys that name BOS, EOS and the other tokens with a role."""
    config = read_settings(folder / CONFIG_FILE)
    configs = [read_settings(folder / GENERATION_CONFIG_FILE), config, config.get("text_config") or {}]
    texts = [row.text for row in rows]

    def ids_of(role: str) -> list[int]:
        """The ids for a role: the tokenizer's own token, and then the ids of the first configuration that gives any."""
        text = _text_of(settings.get(f"{role}_token"))
        key = f"{role}_token_id"
        stated: Any = next((source[key] for source in configs if source.get(key) is not None), [])
        ids = [texts.index(text)] if text in texts else []
        ids += stated if isinstance(stated, list) else [stated]
        return [token_id for token_id in dict.fromkeys(ids) if type(token_id) is int and 0 <= token_id < len(rows)]

    keys: dict[str, Any] = {}
    for role, name in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if ids := ids_of(role):
            keys[f"tokenizer.ggml.{name}_token_id"] = ids[0]

    # GGUF has keys for two more end tokens, EOT and EOM. Readers treat those as control tokens, which plain text never
    # becomes. So only control tokens go there, and the other end tokens go under Treadle's own key.
    more_ends = ids_of("eos")[1:]
    markup = [token_id for token_id in more_ends if rows[token_id].token_type == TokenType.CONTROL][:2]
    keys |= {
        f"tokenizer.ggml.{name}_token_id": token_id for name, token_id in zip(("eot", "eom"), markup, strict=False)
    }
    keys[own_keys.END_TOKEN_IDS] = [token_id for token_id in more_ends if token_id not in markup]
    return keys


def _add_bos_and_eos_keys(
    tokenizer_json: TokenizerJson, settings: TokenizerJson, keys: TokenizerJson
) -> dict[str, Any]:
    """The keys for whether BOS and EOS are added to a text. As in transformers, any tokenizer.json decides alone."""
    if not tokenizer_json:
        return {
            "tokenizer.ggml.add_bos_token": bool(settings.get("add_bos_token", True)),
            "tokenizer.ggml.add_eos_token": bool(settings.get("add_eos_token")),
        }
    added_keys: dict[str, Any] = {}
    own_key_by_role = {"bos": own_keys.ADDED_BOS_ID, "eos": own_keys.ADDED_EOS_ID}
    for (role, own_key), token_id in zip(own_key_by_role.items(), added_bos_and_eos(tokenizer_json), strict=True):
        added_keys[f"tokenizer.ggml.add_{role}_token"] = token_id is not None
        if token_id not in (None, keys.get(f"tokenizer.ggml.{role}_token_id")):
            added_keys[own_key] = token_id
    return added_keys


def _template_keys(folder: Path, settings: TokenizerJson) -> dict[str, Any]:
    """The default chat template, and those with a name, such as tool_use. Files win over tokenizer_config.json."""
    processor = read_settings(folder / "chat_template.json")
    listed = settings.get("chat_template") or processor.get("chat_template")
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    templates = {"default": listed} if isinstance(listed, str) else dict(listed or {})
    if (folder / "chat_template.jinja").exists():
        templates = {"default": (folder / "chat_template.jinja").read_text("utf-8")}
    templates |= {path.stem: path.read_text("utf-8") for path in sorted(folder.glob(NAMED_TEMPLATES_PATTERN))}

    keys: dict[str, Any] = {}
    if default := templates.pop("default", None):
        keys["tokenizer.chat_template"] = default
    keys |= {f"tokenizer.chat_template.{name}": source for name, source in templates.items()}
    return keys | {"tokenizer.chat_templates": list(templates)}

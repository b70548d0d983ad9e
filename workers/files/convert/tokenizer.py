"""A checkpoint's tokenizer files as GGUF's keys: the vocabulary, the special tokens and the chat templates."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from treadle.workers.files.convert.checkpoint import CONFIG, GENERATION_CONFIG, NAMED_TEMPLATES, read_settings
from treadle.workers.files.convert.sentencepiece import read_sentencepiece
from treadle.workers.files.convert.tokenizer_pipeline import (
    Json,
    UnsupportedStepError,
    byte_level_keys,
    framing_ids,
    is_byte_level,
    metaspace_keys,
    prepends_space,
    sentencepiece_keys,
)
from treadle.workers.files.gguf import own_keys
from treadle.workers.protocol.errors import ModelError
from treadle.workers.text.vocabulary import Kind

# Added tokens that are markup, though checkpoints often do not call them special.
_MARKUP = r"<[|\uff5c].*[|\uff5c]>|<unused\d+>|<(pad|mask|2mass)>|\[@BOS@]"


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int
    strips: int = 0  # the bits of `own_keys.TOKEN_STRIPS`


def tokenizer_metadata(folder: Path, vocabulary_size: int) -> dict[str, Any]:
    try:
        return _tokenizer_metadata(folder, vocabulary_size)
    except UnsupportedStepError as error:
        raise ModelError(f"{folder}: the tokenizer has {error}, which cannot be converted; use a GGUF copy") from None


def _tokenizer_metadata(folder: Path, vocabulary_size: int) -> dict[str, Any]:
    fast, settings = read_settings(folder / "tokenizer.json"), _read_tokenizer_settings(folder)
    pieces, keys = _read_tokenizer_json(fast) if fast else _read_tokenizer_model(folder)
    is_sentencepiece = keys["tokenizer.ggml.model"] == "llama"
    keys |= _settings_keys(folder, settings, is_sentencepiece, has_json=bool(fast))
    added = _added_tokens(folder, fast, settings)
    if prepends_space(fast) and own_keys.METASPACE_SCHEME not in keys:
        _refuse_normalized(added)
    _add_tokens(pieces, added)
    _add_named_tokens(pieces, _special_texts(settings))

    # The embedding often has more rows than there are tokens, and GGUF wants a token for each row.
    rows = [pieces.get(id) or _Piece(f"[PAD{id}]", 0.0, Kind.UNUSED) for id in range(vocabulary_size)]
    if is_sentencepiece:  # User-defined tokens are matched before spaces are marked, and Gemma's hold spaces.
        rows = [row._replace(text=row.text.replace("▁", " ")) if row.kind == Kind.USER_DEFINED else row for row in rows]
        keys["tokenizer.ggml.scores"] = [row.score for row in rows]
    keys["tokenizer.ggml.tokens"] = [row.text for row in rows]
    keys["tokenizer.ggml.token_type"] = [int(row.kind) for row in rows]
    # Without this key, a SentencePiece model whose name holds "phi3" would be taken to strip as Phi-3 does.
    if is_sentencepiece or any(row.strips for row in rows):
        keys[own_keys.TOKEN_STRIPS] = [row.strips for row in rows]

    keys |= _special_id_keys(folder, settings, rows)
    keys |= _framing_keys(fast, settings, keys)
    return keys | _template_keys(folder, settings)


def _read_tokenizer_settings(folder: Path) -> Json:
    """As in transformers, special_tokens_map.json wins only in checkpoints from before `added_tokens_decoder`."""
    config = read_settings(folder / "tokenizer_config.json")
    special = read_settings(folder / "special_tokens_map.json")
    return special | config if "added_tokens_decoder" in config else config | special


def _read_tokenizer_model(folder: Path) -> tuple[dict[int, _Piece], dict[str, Any]]:
    if not (folder / "tokenizer.model").exists():
        raise ModelError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    original = read_sentencepiece(folder / "tokenizer.model")
    pieces = {id: _Piece(*piece) for id, piece in enumerate(original.pieces)}
    return pieces, {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": original.adds_space}


def _read_tokenizer_json(fast: Json) -> tuple[dict[int, _Piece], dict[str, Any]]:
    model = fast["model"]
    if model.get("type", "BPE") != "BPE" or not (is_byte_level(fast) or model.get("byte_fallback")):
        raise UnsupportedStepError("a model of another kind (only byte-level BPE and SentencePiece BPE are known)")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise UnsupportedStepError(f"{name} = {model[name]!r:.80}")

    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    merges = [" ".join(pair) for pair in pairs]
    if is_byte_level(fast):
        pieces = {id: _Piece(text, 0.0, Kind.NORMAL) for text, id in model["vocab"].items()}
        return pieces, {"tokenizer.ggml.model": "gpt2", **byte_level_keys(fast), "tokenizer.ggml.merges": merges}

    # Other programs go by scores. The merges were listed in the order of the lost ones, so their ranks serve as well.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
    pieces = {}
    for text, id in model["vocab"].items():
        kind = Kind.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Kind.NORMAL
        score = -float(ranks.get(text, len(pairs)))
        pieces[id] = _Piece(text, score, Kind.UNKNOWN if text == model["unk_token"] else kind)
    return pieces, {"tokenizer.ggml.model": "llama", **sentencepiece_keys(fast), own_keys.MERGES: merges}


def _settings_keys(folder: Path, settings: Json, is_sentencepiece: bool, has_json: bool) -> dict[str, Any]:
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
    if tokenizer_class == "LlamaTokenizer" and read_settings(folder / CONFIG).get("model_type") == "llama":
        scheme = "always" if settings.get("legacy") else "first"
        return metaspace_keys("never" if adds_space is False else scheme, split=False)
    if not has_json and isinstance(adds_space, bool):
        return {"tokenizer.ggml.add_space_prefix": adds_space}
    return {}


def _added_tokens(folder: Path, fast: Json, settings: Json) -> dict[int, Json]:
    return {
        **{id: {"content": text} for text, id in read_settings(folder / "added_tokens.json").items()},
        **{token["id"]: token for token in fast.get("added_tokens") or ()},
        **{int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()},
    }


def _refuse_normalized(added: dict[int, Json]) -> None:
    """A normalizer that prepends a space does so to these tokens too, which then match only after a space."""
    for token in added.values():
        if token.get("normalized"):
            raise UnsupportedStepError(f"normalized = true for the token {token['content']!r:.80}")


def _special_texts(settings: Json) -> list[str]:
    """The tokens that the settings name in any role, in the order in which transformers adds them."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [settings.get(key) for key in (*roles, *settings) if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or ()
        tokens += listed.values() if isinstance(listed, dict) else listed
    return list(dict.fromkeys(text for text in map(_text_of, tokens) if text and isinstance(text, str)))


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _add_tokens(pieces: dict[int, _Piece], added: dict[int, Json]) -> None:
    """Mark the tokens that are matched whole, before any merging."""
    for id, token in added.items():
        text = token["content"]
        if token.get("single_word"):
            raise UnsupportedStepError(f"single_word = true for the token {text!r:.80}")
        piece = pieces.get(id) or _Piece("", 0.0, Kind.UNUSED)
        if piece.text != text or piece.kind not in (Kind.UNKNOWN, Kind.CONTROL, Kind.BYTE):
            is_control = token.get("special") or re.fullmatch(_MARKUP, text)
            piece = _Piece(text, piece.score, Kind.CONTROL if is_control else Kind.USER_DEFINED)
        left = own_keys.STRIPS_LEFT if token.get("lstrip") else 0
        right = own_keys.STRIPS_RIGHT if token.get("rstrip") else 0
        pieces[id] = piece._replace(strips=left | right)


def _add_named_tokens(pieces: dict[int, _Piece], texts: list[str]) -> None:
    """A token that has a role is matched whole too, and gets the next id if the vocabulary lacks it."""
    ids = {piece.text: id for id, piece in pieces.items()}
    for text in texts:
        if text not in ids:
            pieces[max(pieces) + 1] = _Piece(text, 0.0, Kind.CONTROL)
        elif pieces[ids[text]].kind == Kind.NORMAL:
            pieces[ids[text]] = pieces[ids[text]]._replace(kind=Kind.USER_DEFINED)


def _special_id_keys(folder: Path, settings: Json, rows: list[_Piece]) -> dict[str, Any]:
    config = read_settings(folder / CONFIG)
    configs = [read_settings(folder / GENERATION_CONFIG), config, config.get("text_config") or {}]
    texts = [row.text for row in rows]

    def ids_of(role: str) -> list[int]:
        """The tokenizer's own token, and then those of the first configuration that gives any."""
        text = _text_of(settings.get(f"{role}_token"))
        key = f"{role}_token_id"
        stated: Any = next((source[key] for source in configs if source.get(key) is not None), [])
        ids = [texts.index(text)] if text in texts else []
        ids += stated if isinstance(stated, list) else [stated]
        return [id for id in dict.fromkeys(ids) if type(id) is int and 0 <= id < len(rows)]

    keys: dict[str, Any] = {}
    for role, name in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if ids := ids_of(role):
            keys[f"tokenizer.ggml.{name}_token_id"] = ids[0]

    # GGUF has keys for two more end tokens, and readers take those for markup, which plain text never becomes.
    more_ends = ids_of("eos")[1:]
    markup = [id for id in more_ends if rows[id].kind == Kind.CONTROL][:2]
    keys |= {f"tokenizer.ggml.{name}_token_id": id for name, id in zip(("eot", "eom"), markup, strict=False)}
    keys[own_keys.END_TOKEN_IDS] = [id for id in more_ends if id not in markup]
    return keys


def _framing_keys(fast: Json, settings: Json, keys: Json) -> dict[str, Any]:
    """Whether BOS and EOS are added to a text. Where there is a tokenizer.json it alone decides, as in transformers."""
    if not fast:
        return {
            "tokenizer.ggml.add_bos_token": bool(settings.get("add_bos_token", True)),
            "tokenizer.ggml.add_eos_token": bool(settings.get("add_eos_token")),
        }
    framing: dict[str, Any] = {}
    own = {"bos": own_keys.ADDED_BOS_ID, "eos": own_keys.ADDED_EOS_ID}
    for (role, own_key), id in zip(own.items(), framing_ids(fast), strict=True):
        framing[f"tokenizer.ggml.add_{role}_token"] = id is not None
        if id not in (None, keys.get(f"tokenizer.ggml.{role}_token_id")):
            framing[own_key] = id
    return framing


def _template_keys(folder: Path, settings: Json) -> dict[str, Any]:
    """The default chat template, and those with a name, such as tool_use. Files win over tokenizer_config.json."""
    processor = read_settings(folder / "chat_template.json")
    listed = settings.get("chat_template") or processor.get("chat_template")
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    templates = {"default": listed} if isinstance(listed, str) else dict(listed or {})
    if (folder / "chat_template.jinja").exists():
        templates = {"default": (folder / "chat_template.jinja").read_text("utf-8")}
    templates |= {path.stem: path.read_text("utf-8") for path in sorted(folder.glob(NAMED_TEMPLATES))}

    keys: dict[str, Any] = {}
    if default := templates.pop("default", None):
        keys["tokenizer.chat_template"] = default
    keys |= {f"tokenizer.chat_template.{name}": source for name, source in templates.items()}
    return keys | {"tokenizer.chat_templates": list(templates)}

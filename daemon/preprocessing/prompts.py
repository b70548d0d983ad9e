"""Tokenises prompts, and refuses those that do not fit the context."""

from collections.abc import Sequence
from math import ceil

from treadle.daemon.fields.errors import ContextOverflowError, FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_lists import unknown_token_error
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.text.vocabulary import UnknownTokenError

MAX_CHARACTERS = 1 << 20  # Tokenising takes over a hundred bytes of memory for each character.
CHARACTERS_PER_TOKEN = 16  # Far more than in any real text. A large context raises the limit by this rate.
MAX_TEXT_PARTS = 1 << 16  # strings among one prompt's token ids. Each is a call to the tokenizer


def encode_prompt(field: str, parts: PromptParts, model: ServedModel, *, is_answered: bool = True) -> tuple[int, ...]:
    """The tokens of a prompt that fits the context. It must leave room for an answer, if it `is_answered`.

    Here and below, `field` is the request field that an error names.
    """
    _check_parts_could_fit(field, parts, model)
    tokens = encode_parts(field, parts, model, add_special=True)
    return checked_prompt(field, tokens, model, is_answered=is_answered)


def encode_embedding_input(
    field: str, parts: PromptParts, model: ServedModel, *, may_cut: bool = False
) -> tuple[int, ...]:
    """The tokens of a text to embed. They may fill the context, since nothing follows them.

    With `may_cut`, a longer text loses its end, but keeps its EOS.
    """
    if not may_cut and not model.spec.is_encoder:  # WordPiece and Unigram can make one token of a text of any length.
        _check_parts_could_fit(field, parts, model)
    tokenizer = model.tokenizer
    tokens = encode_parts(field, parts, model, add_special=not model.spec.is_encoder)
    if not model.spec.is_encoder:
        if parts and isinstance(parts[-1], str):  # A model that pools the last token was trained with its EOS there.
            tokenizer.append_eos(tokens)
    elif _texts_of(parts):  # As in transformers, they are added even to a text that spells them out.
        ending = [] if tokenizer.added_eos_id is None else [tokenizer.added_eos_id]
        tokens = [*tokenizer.prefix_tokens, *tokens, *ending]
    if may_cut and len(tokens) > model.request_tokens:
        ending = tokens[-1:] if tokens[-1] == tokenizer.added_eos_id else []
        tokens[model.request_tokens - len(ending) :] = ending
    return checked_prompt(field, tokens, model, is_answered=False)


def encode_parts(
    field: str, parts: Sequence[str | int], model: ServedModel, *, add_special: bool, parse_special: bool = True
) -> list[int]:
    """The tokens of text and ids of any length.

    With `add_special`, parts that open with text get BOS before them all and EOS after them all, as the model asks.
    """
    _check_part_count(field, len(parts), model)
    texts = _texts_of(parts)
    if len(texts) > MAX_TEXT_PARTS:
        raise FieldError(field, f"may hold at most {MAX_TEXT_PARTS} texts among its token ids, not {len(texts)}")
    check_size(field, sum(map(len, texts)), model)

    tokenizer = model.tokenizer
    vocabulary_size = tokenizer.vocabulary.size
    tokens: list[int] = []
    for part in parts:
        if isinstance(part, str):
            checkpoint()
            tokens += tokenizer.encode(part, add_special=False, parse_special=parse_special)
        elif 0 <= part < vocabulary_size:
            tokens.append(part)
        else:
            raise unknown_token_error(field, part, tokenizer.vocabulary)
    if add_special and parts and isinstance(parts[0], str):
        tokenizer.prepend_bos(tokens)
        tokenizer.append_eos(tokens)
    return tokens


def decode_tokens(field: str, tokens: Sequence[int], model: ServedModel) -> str:
    _check_part_count(field, len(tokens), model)
    try:
        return model.tokenizer.decode(tokens)
    except UnknownTokenError as error:
        raise unknown_token_error(field, error.token_id, model.tokenizer.vocabulary) from None


def check_size(field: str, characters: int, model: ServedModel, *, is_prompt: bool = False) -> None:
    """Refuse text that would take too much memory to tokenise.

    No real prompt of that size fits the context, so a prompt gets the error on which clients shorten their chats.
    """
    most = _max_characters(model)
    if characters > most and is_prompt:
        raise _context_error(field, ceil(characters / CHARACTERS_PER_TOKEN), model, is_lower_bound=True)
    if characters > most:
        raise FieldError(field, f"may hold at most {most} characters, not {characters}")


def check_could_fit(field: str, characters: int, model: ServedModel) -> None:
    """Refuse text that cannot fit the context even in the longest tokens, without the seconds of tokenising it."""
    _check_least_tokens(field, characters // model.longest_piece_bytes, model)


def checked_prompt(field: str, tokens: list[int], model: ServedModel, *, is_answered: bool = True) -> tuple[int, ...]:
    """The tokens, if there are any and they fit the context, with room for an answer if the prompt `is_answered`."""
    if not tokens:
        raise FieldError(field, "must not be empty")
    needed_tokens = len(tokens) + (1 if is_answered else 0)
    if needed_tokens > model.request_tokens:
        raise _context_error(field, len(tokens), model)
    return tuple(tokens)


def _max_characters(model: ServedModel) -> int:
    return max(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * model.request_tokens)


def _texts_of(parts: Sequence[str | int]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def _check_part_count(field: str, count: int, model: ServedModel) -> None:
    """Refuse a list that would take too long to read. A token id counts as one character does."""
    most = _max_characters(model)
    if count > most:
        raise FieldError(field, f"may hold at most {most} token ids, not {count}")


def _check_parts_could_fit(field: str, parts: PromptParts, model: ServedModel) -> None:
    """Refuse a prompt by its size. Its parts are counted before any is read, since there may be millions."""
    _check_least_tokens(field, len(parts) - parts.count(""), model)
    _check_part_count(field, len(parts), model)
    check_could_fit(field, sum(map(len, _texts_of(parts))), model)


def _check_least_tokens(field: str, least_tokens: int, model: ServedModel) -> None:
    if least_tokens > model.request_tokens:
        raise _context_error(field, least_tokens, model, is_lower_bound=True)


def _context_error(field: str, tokens: int, model: ServedModel, is_lower_bound: bool = False) -> FieldError:
    """The error for a prompt that is too long, by which clients know to shorten a chat or try a larger model.

    Its wording is part of the API. LiteLLM looks for "exceeds the available context size", LangChain for
    "context_length_exceeded", pydantic-ai for "maximum context length", and llama-server's clients for "too large".
    """
    context = model.request_tokens
    size = f"at least {tokens}" if is_lower_bound else tokens
    with_answer = ", which with an answer" if tokens == context else ", which"
    complaint = (
        f"is too large: it would take {size} tokens{with_answer} exceeds the available context size. "
        f"The maximum context length is {context} tokens (context_length_exceeded)"
    )
    return ContextOverflowError(
        field, complaint, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=context
    )

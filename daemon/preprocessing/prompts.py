"""Tokenises prompts, and refuses those that do not fit the context."""

from collections.abc import Sequence

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_lists import unknown_token_error
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.text.vocabulary import UnknownTokenError

MAX_CHARACTERS = 1 << 20  # Tokenising takes over a hundred bytes of memory for each.
CHARACTERS_PER_TOKEN = 16  # Far more than in any real text. A large context raises the limit by this rate.


def encode_prompt(field: str, parts: PromptParts, model: ServedModel) -> tuple[int, ...]:
    """The tokens of a prompt that leaves room for an answer. Here and below, `field` is the name to refuse it by."""
    check_could_fit(field, _count_characters(parts), model)
    return checked_prompt(field, encode_parts(field, parts, model, add_special=True), model)


def encode_embedding_input(field: str, parts: PromptParts, model: ServedModel) -> tuple[int, ...]:
    """The tokens of a text to embed. They may fill the context, since nothing follows them."""
    if all(part == "" for part in parts):
        raise FieldError(field, "must not be empty")
    tokens = encode_parts(field, parts, model, add_special=True)
    # A model that pools the last token was trained with its EOS there.
    eos = model.tokenizer.added_eos_id
    if isinstance(parts[-1], str) and eos is not None and tokens[-1:] != [eos]:
        tokens.append(eos)
    if not 0 < len(tokens) <= model.request_tokens:
        raise FieldError(field, f"would take {len(tokens)} tokens, and the context holds 1 to {model.request_tokens}")
    return tuple(tokens)


def encode_parts(
    field: str, parts: Sequence[str | int], model: ServedModel, *, add_special: bool, parse_special: bool = True
) -> list[int]:
    """The tokens of text and ids of any length. With `add_special`, BOS is added if the parts open with text."""
    check_size(field, _count_characters(parts), model)
    vocabulary = model.tokenizer.vocabulary
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            checkpoint()
            tokens += model.tokenizer.encode(part, add_special=add_special and index == 0, parse_special=parse_special)
        elif 0 <= part < vocabulary.size:
            tokens.append(part)
        else:
            raise unknown_token_error(field, part, vocabulary)
    return tokens


def decode_tokens(field: str, tokens: Sequence[int], model: ServedModel) -> str:
    try:
        return model.tokenizer.decode(tokens)
    except UnknownTokenError as error:
        raise unknown_token_error(field, error.token_id, model.tokenizer.vocabulary) from None


def check_size(field: str, characters: int, model: ServedModel) -> None:
    """Refuse text that would take too much memory to tokenise."""
    most = max(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * model.request_tokens)
    if characters > most:
        raise FieldError(field, f"may hold at most {most} characters, not {characters}")


def check_could_fit(field: str, characters: int, model: ServedModel) -> None:
    """Refuse text that cannot fit the context even in the longest tokens, without the seconds of tokenising it."""
    least_tokens = characters // model.longest_piece_bytes
    if least_tokens >= model.request_tokens:
        raise _context_error(field, least_tokens, model, is_lower_bound=True)


def checked_prompt(field: str, tokens: list[int], model: ServedModel) -> tuple[int, ...]:
    """The tokens, if there are any and they leave room for an answer."""
    if not tokens:
        raise FieldError(field, "must not be empty")
    if len(tokens) >= model.request_tokens:
        raise _context_error(field, len(tokens), model)
    return tuple(tokens)


def _count_characters(parts: Sequence[str | int]) -> int:
    return sum(len(part) for part in parts if isinstance(part, str))


def _context_error(field: str, tokens: int, model: ServedModel, is_lower_bound: bool = False) -> FieldError:
    """The error for a prompt that is too long. By llama-server's type and counts, clients know to shorten a chat."""
    context = model.request_tokens
    size = f"at least {tokens}" if is_lower_bound else tokens
    complaint = f"would take {size} tokens, which leaves no room for an answer in a context of {context}"
    return FieldError(field, complaint, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=context)

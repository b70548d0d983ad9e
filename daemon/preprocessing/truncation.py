"""KoboldCpp's `memory`: text that stays in front of a prompt whose oldest tokens are dropped to make room."""

from treadle.daemon.fields.model import Field, integer, text
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError
from treadle.daemon.preprocessing.prompts import Parts, encode_parts, encode_prompt
from treadle.daemon.preprocessing.served_model import ServedModel

LAST_TOKENS = 4  # of the prompt, which are kept even at the memory's expense

MEMORY_FIELDS = (Field("memory", text, ""), Field("max_context_length", integer(), 0))


def encode_with_memory(values: Json, prompt: Parts, field: str, model: ServedModel) -> tuple[int, ...]:
    """Only a client that sends a memory expects trimming. Any other prompt must fit."""
    if not values["memory"]:
        return encode_prompt(prompt, model, field)
    room = prompt_room(context_tokens(values, model), values["max_tokens"])
    return trimmed(values["memory"], prompt, room, model)


def context_tokens(values: Json, model: ServedModel) -> int:
    asked: int = values["max_context_length"]
    return min(asked, model.request_tokens) if asked > 0 else model.request_tokens


def prompt_room(context: int, max_tokens: int) -> int:
    """What an answer leaves of the context. It gets at most three quarters, and one if its length is open."""
    return context - max(1, context // 4 if max_tokens < 0 else min(max_tokens, context * 3 // 4))


def trimmed(memory: str, prompt: Parts, room: int, model: ServedModel) -> tuple[int, ...]:
    """At least one token and at most `room`: BOS, the memory, and as much of the prompt's end as fits."""
    vocabulary = model.tokenizer.vocabulary
    pinned = [*model.tokenizer.opening, *encode_parts("memory", [memory], model, add_special=False, parse_special=True)]
    # As one text, so that the seam is tokenised as the model is used to.
    joined = [memory + prompt[0], *prompt[1:]] if prompt and isinstance(prompt[0], str) else [memory, *prompt]
    tokens = encode_parts("prompt", joined, model, add_special=True, parse_special=True)
    opening = tokens[:1] if tokens[:1] == [vocabulary.bos] else []
    if room <= len(opening):
        raise FieldError("max_context_length", "leaves no room for a prompt")
    if not tokens:  # a story may begin with nothing
        if (start := vocabulary.eos if vocabulary.bos is None else vocabulary.bos) is None:
            raise FieldError("prompt", "must not be empty")
        return (start,)
    if len(tokens) <= room:
        return tuple(tokens)
    remembered, room = pinned[len(opening) :], room - len(opening)
    recent = max(room - len(remembered), min(LAST_TOKENS, len(tokens) - len(pinned), room), 0)
    return (*opening, *remembered[len(remembered) - (room - recent) :], *tokens[len(tokens) - recent :])

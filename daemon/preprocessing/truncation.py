"""Truncates a prompt as KoboldCpp does: its oldest tokens are dropped, and a `memory` stays in front of it."""

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.prompts import PromptParts
from treadle.daemon.preprocessing.prompts import encode_parts
from treadle.daemon.preprocessing.served_model import ServedModel

LAST_TOKENS = 4  # of the prompt, which are kept even at the memory's expense


def prompt_room(context_tokens: int, max_tokens: int) -> int:
    """How many tokens an answer leaves for the prompt.

    The answer gets at most three quarters of the context, and one quarter if `max_tokens` is negative, for no limit.
    """
    answer_tokens = context_tokens // 4 if max_tokens < 0 else min(max_tokens, context_tokens * 3 // 4)
    return context_tokens - max(1, answer_tokens)


def encode_truncated(memory: str, prompt: PromptParts, room: int, model: ServedModel) -> tuple[int, ...]:
    """From one to `room` tokens: BOS, the memory, and as much of the prompt's end as fits."""
    vocabulary = model.tokenizer.vocabulary
    pinned = [*model.tokenizer.prefix_tokens, *encode_parts("memory", [memory], model, add_special=False)]
    # The two are tokenised as one text, so that the tokens where they meet are those that the model is used to.
    joined = [memory + prompt[0], *prompt[1:]] if prompt and isinstance(prompt[0], str) else [memory, *prompt]
    tokens = encode_parts("prompt", joined, model, add_special=True)
    bos = tokens[:1] if tokens[:1] == [vocabulary.bos_id] else []
    if room <= len(bos):
        raise FieldError("max_context_length", "leaves no room for a prompt")
    if not tokens:  # A story may begin with nothing.
        start = vocabulary.eos_id if vocabulary.bos_id is None else vocabulary.bos_id
        if start is None:
            raise FieldError("prompt", "must not be empty")
        return (start,)
    if len(tokens) <= room:
        return tuple(tokens)

    room -= len(bos)
    memory_tokens = pinned[len(bos) :]
    always_kept = min(LAST_TOKENS, len(tokens) - len(pinned), room)
    kept_of_prompt = max(room - len(memory_tokens), always_kept, 0)
    kept_of_memory = room - kept_of_prompt
    return (*bos, *memory_tokens[len(memory_tokens) - kept_of_memory :], *tokens[len(tokens) - kept_of_prompt :])

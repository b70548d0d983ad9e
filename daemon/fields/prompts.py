"""The fields that hold prompts: text, token ids, or a list of several prompts."""

from typing import Annotated, Any

from pydantic import PlainValidator

MAX_ANSWERS = 2048  # to one request: its prompts times its choices

# One prompt, as pieces of text and token ids in their order.
PromptParts = list[str | int]


def read_prompt(value: Any) -> PromptParts:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not set(map(type, value)) <= {str, int}:
        raise ValueError("must be a string or a list of token ids")
    return value


def read_prompts(value: Any) -> list[PromptParts]:
    """One prompt or several. As on llama-server and OpenAI, a list without a token id in it is several."""
    is_several = isinstance(value, list) and value and all(isinstance(item, str | list) for item in value)
    if not is_several:
        return [read_prompt(value)]
    if len(value) > MAX_ANSWERS:
        raise ValueError(f"may be a list of at most {MAX_ANSWERS}")
    return [read_prompt(item) for item in value]


OnePrompt = Annotated[PromptParts, PlainValidator(read_prompt)]
PromptList = Annotated[list[PromptParts], PlainValidator(read_prompts)]

"""The fields that hold prompts: text, token ids, or a list of several prompts."""

from typing import Annotated, Any

from pydantic import PlainValidator

from treadle.daemon.fields.content_parts import read_text_part
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.unsupported import asks_for

MAX_ANSWERS = 2048  # to one request: its prompts times its choices

# One prompt, as pieces of text and token ids in their order.
PromptParts = list[str | int]


def read_prompt(value: Any) -> PromptParts:
    if isinstance(value, dict):
        value = _prompt_in_object(value)
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not set(map(type, value)) <= {str, int}:
        raise ValueError("must be a string or a list of token ids")
    return value


def read_prompts(value: Any) -> list[PromptParts]:
    """One prompt or several. As on llama-server and OpenAI, a list without a token id in it is several."""
    is_several = isinstance(value, list) and value and all(isinstance(item, str | list | dict) for item in value)
    if not is_several:
        return [read_prompt(value)]
    if len(value) > MAX_ANSWERS:
        raise ValueError(f"may be a list of at most {MAX_ANSWERS}")
    return [read_prompt(item) for item in value]


def _prompt_in_object(value: Json) -> Any:
    """The prompt in one of llama-server's two objects, which may also hold images there."""
    if value.get("multimodal_data"):
        raise ValueError(
            f"has multimodal_data, and so {asks_for('images here, and not in the one prompt of /completion')}"
        )
    match value:
        case {"prompt_string": prompt}:
            return prompt
        case {"content": list(parts)}:
            return "".join(map(read_text_part, parts))
    raise ValueError("must be a string or a list of token ids, or an object with one as its prompt_string")


OnePrompt = Annotated[PromptParts, PlainValidator(read_prompt)]
PromptList = Annotated[list[PromptParts], PlainValidator(read_prompts)]

"""Tools, messages and vocabularies for tests of chats."""

from pathlib import Path

from tests.support.models import CONTROLS, shared_data, tiny_vocabulary, write_tiny_model

MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>",
]  # fmt: skip
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4  # GGUF's token types


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"The {name} tool", "parameters": parameters}
    return {"type": "function", "function": function | ({} if strict is None else {"strict": strict})}


TIME = tool("get_time", zone={"enum": ["UTC", "Paris"]})


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def public_template(part_of_name: str) -> str:
    (path,) = shared_data("chat-templates").glob(f"*{part_of_name}*")
    return path.read_text()


def write_marked_model(path: Path, kind: int, template: str | None = None) -> Path:
    """A tiny model whose last tokens are the MARKERS, of this kind."""
    tokens, merges = tiny_vocabulary()
    replaced = tokens[-len(MARKERS) :]
    tokens = tokens[: -len(MARKERS)] + MARKERS
    types = dict.fromkeys(CONTROLS, CONTROL) | dict.fromkeys(MARKERS, kind)
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [merge for merge in merges if merge.replace(" ", "") not in replaced],
        "tokenizer.ggml.token_type": [types.get(text, NORMAL) for text in tokens],
    }
    return write_tiny_model(
        path, context=4096, metadata=metadata | ({"tokenizer.chat_template": template} if template else {})
    )

"""Tools, messages and vocabularies for tests of chats."""

import json
from pathlib import Path

from tests.support.models import CONTROLS, shared_data, tiny_vocabulary, write_tiny_model

MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>",
]  # fmt: skip
FIM_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
# It refuses a late system message, as many do, and keeps all reasoning.
AGENT_TEMPLATE = """{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("late system message") }}{% endif %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"""
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4  # GGUF's token types


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"The {name} tool", "parameters": parameters}
    return {"type": "function", "function": function | ({} if strict is None else {"strict": strict})}


TIME = tool("get_time", zone={"enum": ["UTC", "Paris"]})


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def written_call(name, **arguments):
    """A call as a model writes it in the Hermes format."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def public_template(part_of_name: str) -> str:
    """One of the eight common templates by a part of its name, or any other by its whole name."""
    (path,) = [
        *shared_data("chat-templates").glob(f"*{part_of_name}*"),
        *shared_data("more-chat-templates").glob(f"{part_of_name}.jinja"),
    ]
    return path.read_text()


def write_marked_model(path: Path, kind: int, template: str | None = None, markers=MARKERS, context=4096) -> Path:
    """A tiny model whose last tokens are the markers, of this kind."""
    tokens, merges = tiny_vocabulary()
    replaced = tokens[-len(markers) :]
    tokens = tokens[: -len(markers)] + markers
    types = dict.fromkeys(CONTROLS, CONTROL) | dict.fromkeys(markers, kind)
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [merge for merge in merges if merge.replace(" ", "") not in replaced],
        "tokenizer.ggml.token_type": [types.get(text, NORMAL) for text in tokens],
    }
    return write_tiny_model(
        path, context=context, metadata=metadata | ({"tokenizer.chat_template": template} if template else {})
    )

"""Writes the recorder's tiny random models: python -m benchmarks.behaviour.write_models FOLDER

This is the one module here that reaches `treadle`, through the tests' helpers. It runs in a process of its own.
"""

import sys
import tempfile
from pathlib import Path
from shutil import copyfile
from typing import Any
from unittest.mock import patch

from tests.support import architectures, models
from tests.support.chats import USER_DEFINED, write_marked_model

LARGE_VOCABULARY_SIZE = 4096  # more than the 1,024 candidates that a backend's top-k can return

# How each tool format writes one call, in Jinja.
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
HERMES_CALL = f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>'
MISTRAL_CALL = f'[TOOL_CALLS][{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ call.id }}}}"}}]'
MISTRAL_ARGS_CALL = f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"
LLAMA3_CALL = f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}'


def chat_template(call: str) -> str:
    """ChatML that also shows tools, calls, reasoning and some variables, so that a prompt reveals what was parsed."""
    return (
        "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
        "{{ mood }}{{ reasoning_effort }}"
        "{% for message in messages %}<|im_start|>{{ message.role }}{{ message.name }}{{ message.tool_call_id }}\n"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content }}{% for call in message.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if not enable_thinking %}<think></think>{% elif opens_reasoning %}<think>{% endif %}{% endif %}"
    )


def with_tool_format(call: str) -> dict[str, Any]:
    return {"context": 1024, "metadata": {"tokenizer.chat_template": chat_template(call)}}


# Each architecture comes in another quantisation, and some with another tool format, so few servers cover them all.
_K_QUANT_SHAPE = {"width": 256, "inner": 256}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"quant": "Q4_K", "tied": False, **_K_QUANT_SHAPE, **with_tool_format(LLAMA3_CALL)},
    "smollm3": {"quant": "BF16", "layers": 5, **with_tool_format(MISTRAL_CALL)},
    "qwen2": {"quant": "Q8_0", "width": 128, **with_tool_format(MISTRAL_ARGS_CALL)},
    "qwen2vl": {"quant": "Q4_0"},
    "qwen3": {"quant": "Q6_K", **_K_QUANT_SHAPE},
    "qwen3vl": {"quant": "Q5_0"},
    "qwen3moe": {"quant": "Q8_0", "experts": 4},
    "gemma2": {"quant": "F32", "metadata": {"gemma2.attention.sliding_window": 24}},
    "gemma3": {"quant": "F16", "layers": 6, "metadata": {"gemma3.attention.sliding_window": 24}},
}
# These have tensors that `write_tiny_model` cannot write: fused projections, RoPE factors and Mixtral's experts.
CONVERTED = ("phi3", "llama-llama3", "mixtral")


def write_models(folder: Path) -> None:
    write_marked_model(folder / "chat.gguf", USER_DEFINED, chat_template(HERMES_CALL))
    models.write_tiny_model(folder / "plain.gguf")
    with patch.object(models, "TINY_VOCABULARY_SIZE", LARGE_VOCABULARY_SIZE):
        models.write_tiny_model(folder / "large-vocabulary.gguf")
    for name, settings in ARCHITECTURES.items():
        models.write_tiny_model(folder / f"architecture-{name}.gguf", architecture=name, **settings)
    for name in CONVERTED:
        with tempfile.TemporaryDirectory() as checkpoint:
            architectures.write_without_torch(Path(checkpoint), architectures.CONFIGS[name])
            copyfile(architectures.converted(Path(checkpoint)), folder / f"architecture-{name}.gguf")


if __name__ == "__main__":
    write_models(Path(sys.argv[1]))

"""Built-in chat templates, by llama-server's names, for files that have none or a wrong one."""

import json
from typing import NamedTuple

from treadle.workers.protocol.errors import InputError

_ALL_ROLES = ("system", "user", "assistant")


class _Turn(NamedTuple):
    """The markup around the text of one role's messages. In it, `</s>` stands for the model's own EOS token."""

    prefix: str
    suffix: str


def _jinja_for(markup: str) -> str:
    """The Jinja expression that writes this markup."""
    literals = (json.dumps(text, ensure_ascii=False) for text in markup.split("</s>"))
    return "{{ " + " + eos_token + ".join(literals) + " }}"


def _template(
    system: _Turn, user: _Turn, assistant: _Turn, *, system_in_user_turn: bool = False, trimmed: tuple[str, ...] = ()
) -> str:
    """The Jinja source of a template with these turns.

    With `system_in_user_turn`, system messages lie at the start of a user's turn. The messages of the `trimmed` roles
    lose the white space around them.
    """

    def content(role: str) -> str:
        return "{{ message.content | trim }}" if role in trimmed else "{{ message.content }}"

    def whole_turn(role: str, turn: _Turn) -> str:
        return _jinja_for(turn.prefix) + content(role) + _jinja_for(turn.suffix)

    system_jinja = whole_turn("system", system)
    user_jinja = whole_turn("user", user)
    if system_in_user_turn:
        open_turn = "{% if loop.first or loop.previtem.role != 'system' %}" + _jinja_for(user.prefix) + "{% endif %}"
        close_turn = "{% if loop.last or loop.nextitem.role == 'assistant' %}" + _jinja_for(user.suffix) + "{% endif %}"
        system_jinja = open_turn + system_jinja + close_turn
        user_jinja = open_turn + content("user") + _jinja_for(user.suffix)
    generation_prompt = assistant.prefix.rstrip(" ")  # A space belongs to the answer's first token.
    return "".join(
        [
            "{% for message in messages %}",
            "{% if message.role == 'system' %}" + system_jinja,
            "{% elif message.role == 'user' %}" + user_jinja,
            "{% elif message.role == 'assistant' %}" + whole_turn("assistant", assistant),
            "{% else %}{{ raise_exception('the roles are system, user and assistant') }}{% endif %}",
            "{% endfor %}",
            "{% if add_generation_prompt %}" + _jinja_for(generation_prompt) + "{% endif %}",
        ]
    )


def _uniform_template(
    prefix: str, suffix: str, *, role_names: tuple[str, str, str] = _ALL_ROLES, trimmed: tuple[str, ...] = ()
) -> str:
    """The Jinja source of a template whose turns differ only in the name that replaces ROLE in the prefix."""
    system, user, assistant = (_Turn(prefix.replace("ROLE", name), suffix) for name in role_names)
    return _template(system, user, assistant, trimmed=trimmed)


_PARAGRAPH = _Turn("", "\n\n")
_UNTIL_EOS = _Turn("", "</s>")
_SPACE_UNTIL_EOS = _Turn(" ", "</s>")
_LLAMA2_SYSTEM = _Turn("<<SYS>>\n", "\n<</SYS>>\n\n")
_LLAMA2_USER = _Turn("[INST] ", " [/INST]")
_MISTRAL_USER = _Turn("[INST] ", "[/INST]")
_TEKKEN_USER = _Turn("[INST]", "[/INST]")
_VICUNA_USER = _Turn("USER: ", "\n")
_VICUNA_ASSISTANT = _Turn("ASSISTANT: ", "</s>\n")
_DEEPSEEK_EOS = "<\uff5cend▁of▁sentence\uff5c>"
_MISTRAL_V3 = _template(_PARAGRAPH, _MISTRAL_USER, _SPACE_UNTIL_EOS, system_in_user_turn=True, trimmed=("assistant",))

TEMPLATES = {
    "chatml": _uniform_template("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "command-r": _uniform_template(
        "<|START_OF_TURN_TOKEN|><|ROLE_TOKEN|>",
        "<|END_OF_TURN_TOKEN|>",
        role_names=("SYSTEM", "USER", "CHATBOT"),
        trimmed=_ALL_ROLES,
    ),
    "deepseek": _template(_Turn("", ""), _Turn("### Instruction:\n", "\n"), _Turn("### Response:\n", "\n<|EOT|>\n")),
    "deepseek2": _template(_PARAGRAPH, _Turn("User: ", "\n\n"), _Turn("Assistant: ", _DEEPSEEK_EOS)),
    "deepseek3": _template(
        _PARAGRAPH, _Turn("<\uff5cUser\uff5c>", ""), _Turn("<\uff5cAssistant\uff5c>", _DEEPSEEK_EOS)
    ),
    "falcon3": _uniform_template("<|ROLE|>\n", "\n"),
    "gemma": _template(
        _PARAGRAPH,
        _Turn("<start_of_turn>user\n", "<end_of_turn>\n"),
        _Turn("<start_of_turn>model\n", "<end_of_turn>\n"),
        system_in_user_turn=True,
        trimmed=_ALL_ROLES,
    ),
    "granite": _uniform_template("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n"),
    "llama2": _template(_Turn("", "\n"), _LLAMA2_USER, _UNTIL_EOS, system_in_user_turn=True),
    "llama2-sys": _template(_LLAMA2_SYSTEM, _LLAMA2_USER, _UNTIL_EOS, system_in_user_turn=True),
    "llama2-sys-strip": _template(
        _LLAMA2_SYSTEM, _LLAMA2_USER, _UNTIL_EOS, system_in_user_turn=True, trimmed=_ALL_ROLES
    ),
    "llama3": _uniform_template("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", trimmed=_ALL_ROLES),
    "mistral": _MISTRAL_V3,
    "mistral-v1": _template(_PARAGRAPH, _Turn(" [INST] ", " [/INST]"), _SPACE_UNTIL_EOS, system_in_user_turn=True),
    "mistral-v3": _MISTRAL_V3,
    "mistral-v3-tekken": _template(_PARAGRAPH, _TEKKEN_USER, _UNTIL_EOS, system_in_user_turn=True),
    "mistral-v7": _template(_Turn("[SYSTEM_PROMPT] ", "[/SYSTEM_PROMPT]"), _MISTRAL_USER, _SPACE_UNTIL_EOS),
    "mistral-v7-tekken": _template(_Turn("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"), _TEKKEN_USER, _UNTIL_EOS),
    "openchat": _template(
        _Turn("", "<|end_of_turn|>"),
        _Turn("GPT4 Correct User: ", "<|end_of_turn|>"),
        _Turn("GPT4 Correct Assistant: ", "<|end_of_turn|>"),
    ),
    "phi3": _uniform_template("<|ROLE|>\n", "<|end|>\n"),
    "phi4": _uniform_template("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"),
    "vicuna": _template(_PARAGRAPH, _VICUNA_USER, _VICUNA_ASSISTANT),
    "vicuna-orca": _template(_Turn("SYSTEM: ", "\n"), _VICUNA_USER, _VICUNA_ASSISTANT),
    "zephyr": _uniform_template("<|ROLE|>\n", "</s>\n"),
}


def named_template(name_or_jinja: str) -> str:
    """The source of the template with this name. Jinja is returned as it is."""
    if "{{" in name_or_jinja or "{%" in name_or_jinja:
        return name_or_jinja
    source = TEMPLATES.get(name_or_jinja.strip().lower())
    if source is None:
        raise InputError(
            f"no chat template is named {name_or_jinja[:64]!r}: give Jinja, or one of {', '.join(TEMPLATES)}"
        )
    return source

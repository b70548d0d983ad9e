"""Chat templates by llama-server's names, for files that have none or a wrong one."""

import json

from treadle.workers.protocol.errors import InputError

Turn = tuple[str, str]  # what comes before a message's text, and what after
_ROLES = "system user assistant"


def _write(markup: str) -> str:
    """Jinja that writes this markup, in which `</s>` is the model's own end token."""
    return "{{ " + " + eos_token + ".join(json.dumps(each, ensure_ascii=False) for each in markup.split("</s>")) + " }}"


def _template(system: Turn, user: Turn, assistant: Turn, *, shared: bool = False, trim: str = "") -> str:
    """With `shared`, system messages lie at the start of a user's turn. `trim` lists roles."""
    turns = {"system": system, "user": user, "assistant": assistant}
    text = {role: "{{ message.content | trim }}" if role in trim else "{{ message.content }}" for role in turns}
    written = {role: _write(before) + text[role] + _write(after) for role, (before, after) in turns.items()}
    if shared:
        opening = "{% if loop.first or loop.previtem.role != 'system' %}" + _write(user[0]) + "{% endif %}"
        closing = "{% if loop.last or loop.nextitem.role == 'assistant' %}" + _write(user[1]) + "{% endif %}"
        written |= {"system": opening + written["system"] + closing, "user": opening + text["user"] + _write(user[1])}
    branches = "{% el".join(f"if message.role == '{role}' %}}{body}" for role, body in written.items())
    return (
        "{% for message in messages %}{% " + branches + "{% else %}"
        "{{ raise_exception('the roles are system, user and assistant') }}{% endif %}{% endfor %}"
        # A space belongs to the answer's first token.
        "{% if add_generation_prompt %}" + _write(assistant[0].rstrip(" ")) + "{% endif %}"
    )


def _alike(before: str, after: str, roles: str = _ROLES, trim: str = "") -> str:
    """Turns that differ only in the word for ROLE."""
    system, user, assistant = ((before.replace("ROLE", role), after) for role in roles.split())
    return _template(system, user, assistant, trim=trim)


_INST, _SYS, _PARAGRAPH = ("[INST] ", " [/INST]"), ("<<SYS>>\n", "\n<</SYS>>\n\n"), ("", "\n\n")
_VICUNA = ("USER: ", "\n"), ("ASSISTANT: ", "</s>\n")
_SENTENCE_END = "<\uff5cend▁of▁sentence\uff5c>"
_MISTRAL = _template(_PARAGRAPH, ("[INST] ", "[/INST]"), (" ", "</s>"), shared=True, trim="assistant")

TEMPLATES = {
    "chatml": _alike("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "command-r": _alike(
        "<|START_OF_TURN_TOKEN|><|ROLE_TOKEN|>", "<|END_OF_TURN_TOKEN|>", "SYSTEM USER CHATBOT", trim=_ROLES
    ),
    "deepseek": _template(("", ""), ("### Instruction:\n", "\n"), ("### Response:\n", "\n<|EOT|>\n")),
    "deepseek2": _template(_PARAGRAPH, ("User: ", "\n\n"), ("Assistant: ", _SENTENCE_END)),
    "deepseek3": _template(_PARAGRAPH, ("<\uff5cUser\uff5c>", ""), ("<\uff5cAssistant\uff5c>", _SENTENCE_END)),
    "falcon3": _alike("<|ROLE|>\n", "\n"),
    "gemma": _template(
        _PARAGRAPH,
        ("<start_of_turn>user\n", "<end_of_turn>\n"),
        ("<start_of_turn>model\n", "<end_of_turn>\n"),
        shared=True,
        trim=_ROLES,
    ),
    "granite": _alike("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n"),
    "llama2": _template(("", "\n"), _INST, ("", "</s>"), shared=True),
    "llama2-sys": _template(_SYS, _INST, ("", "</s>"), shared=True),
    "llama2-sys-strip": _template(_SYS, _INST, ("", "</s>"), shared=True, trim=_ROLES),
    "llama3": _alike("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", trim=_ROLES),
    "mistral": _MISTRAL,
    "mistral-v1": _template(_PARAGRAPH, (" [INST] ", " [/INST]"), (" ", "</s>"), shared=True),
    "mistral-v3": _MISTRAL,
    "mistral-v3-tekken": _template(_PARAGRAPH, ("[INST]", "[/INST]"), ("", "</s>"), shared=True),
    "mistral-v7": _template(("[SYSTEM_PROMPT] ", "[/SYSTEM_PROMPT]"), ("[INST] ", "[/INST]"), (" ", "</s>")),
    "mistral-v7-tekken": _template(("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"), ("[INST]", "[/INST]"), ("", "</s>")),
    "openchat": _template(
        ("", "<|end_of_turn|>"),
        ("GPT4 Correct User: ", "<|end_of_turn|>"),
        ("GPT4 Correct Assistant: ", "<|end_of_turn|>"),
    ),
    "phi3": _alike("<|ROLE|>\n", "<|end|>\n"),
    "phi4": _alike("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"),
    "vicuna": _template(_PARAGRAPH, *_VICUNA),
    "vicuna-orca": _template(("SYSTEM: ", "\n"), *_VICUNA),
    "zephyr": _alike("<|ROLE|>\n", "</s>\n"),
}


def named_template(name_or_jinja: str) -> str:
    """The source of the template with this name. Jinja is returned as it is."""
    if "{{" in name_or_jinja or "{%" in name_or_jinja:
        return name_or_jinja
    if (source := TEMPLATES.get(name_or_jinja.strip().lower())) is None:
        raise InputError(
            f"no chat template is named {name_or_jinja[:64]!r}: give Jinja, or one of {', '.join(TEMPLATES)}"
        )
    return source

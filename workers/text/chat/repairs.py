"""Repairs published templates that would leave out tools, calls or reasoning that their models know.

Markup must come from a template, since a message's text never becomes a control token. So most repairs are a prelude in
Jinja. Each is one line that writes nothing, so the template's own line numbers stay as they are.
"""

# Gemma 4's template takes an argument that is named "description" or "type" for a keyword of the schema, and skips it.
_SKIPS_ARGUMENTS = "if key not in standard_keys"
_KEEPS_ARGUMENTS = "if key not in standard_keys or (value is mapping and key != 'properties')"

# SmolVLM's first template takes a message's content only as a list of parts.
_LOOP_OVER_PARTS = "{% for line in message['content'] %}"
_LOOP_OVER_TEXT = "{% for line in [{'type': 'text', 'text': message['content']}] %}"

# LFM2's templates expect calls as a message's text, in the form in which the model writes them.
_CALLS_IN_CONTENT = (
    "{% for message in messages if message.tool_calls %}"
    "{% set calls %}<|tool_call_start|>[{% for call in message.tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments | items %}"
    "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}"
    "{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]<|tool_call_end|>{% endset %}"
    "{% set message.content = message.content ~ calls %}"
    "{% endfor %}"
)
# DeepSeek V3.1's template writes calls, and leaves it to the system message to list the tools.
_TOOLS_IN_SYSTEM_MESSAGE = (
    "{% if tools %}{% set note %}"
    r"{{ '## Tools\nYou can call these tools:' }}"
    r"{% for tool in tools %}{{ '\n\n### ' ~ tool.function.name ~ '\nDescription: ' ~ tool.function.description }}"
    r"{{ '\n\nParameters: ' ~ tool.function.parameters | tojson }}{% endfor %}"
    r"{{ '\n\nWrite calls in exactly this form, with the arguments in JSON:\n' }}"
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>name<｜tool▁sep｜>arguments<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    "{% endset %}{% set messages = messages + [{'role': 'system', 'content': note}] %}{% endif %}"
)
# Mistral's templates expect reasoning within a message's content.
_REASONING_IN_CONTENT = (
    "{% for message in messages if message.reasoning_content and '[THINK]' not in message.content %}"
    "{% set message.content = '[THINK]' ~ message.reasoning_content ~ '[/THINK]' ~ message.content %}"
    "{% endfor %}"
)
# Gemma 4's first template expects results, and the answer that follows them, within the message that made the calls.
_RESULTS_IN_CALLING_MESSAGE = (
    "{% set merged = [] %}{% for message in messages %}{% set last = merged[-1] if merged else {} %}"
    "{% if message.role == 'tool' and last.tool_calls %}"
    "{% set result = {'name': message.name or 'unknown', 'response': message.content} %}"
    "{% set last.tool_responses = (last.tool_responses or []) + [result] %}"
    "{% elif message.role == 'assistant' and not message.tool_calls and last.tool_responses and not last.content %}"
    "{% set last.content = message.content %}"
    "{% else %}{% set _ = merged.append(message) %}{% endif %}"
    "{% endfor %}{% set messages = merged %}"
)


def repaired(source: str) -> str:
    """The template to render in place of this one. Most need no change."""
    if "<end_of_utterance>" in source:
        source = source.replace(_LOOP_OVER_PARTS, _LOOP_OVER_TEXT)
    return _prelude_for(source) + source.replace(_SKIPS_ARGUMENTS, _KEEPS_ARGUMENTS)


def _prelude_for(source: str) -> str:
    if "List of tools: " in source and "tool_calls" not in source:
        return _CALLS_IN_CONTENT
    if "<｜tool▁sep｜>" in source and "```json" not in source and "tools" not in source:
        return _TOOLS_IN_SYSTEM_MESSAGE
    if "[THINK]" in source and "reasoning_content" not in source:
        return _REASONING_IN_CONTENT
    if "<|tool_response>" in source and "tool_call_id" not in source:
        return _RESULTS_IN_CALLING_MESSAGE
    return ""

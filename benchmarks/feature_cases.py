"""The requests that features.py times: for each feature, a small and a large case.

A case makes its body from a random generator. Both servers get the same bodies, and no body repeats, so neither a
prefix cache nor a cache of grammars can answer one.
"""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

Json = dict[str, Any]

CHAT_ROUTE = "/v1/chat/completions"
WORDS = (
    "the river town market winter garden letter engine window doctor number island music paper mountain animal "
    "opens carries follows builds finds leaves holds brings under after before between near without and but "
    "quiet early green heavy simple bright small open"
)
RARE_WORDS = ("naïve", "Привет", "你好", "2024", "3.14", "(see", "below)", "HTTPServer", "don't", "🦙", "\n\n")

# A small model's own template has no tools, and each server would make up for that with a different prompt.
TOOLS_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou may call these functions:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\n' }}
    {%- endfor %}
    {{- '</tools>\nWrite each call as JSON inside <tool_call></tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""


@dataclass(frozen=True)
class Case:
    label: str
    rounds: int
    make_body: Callable[[Random], Json]


@dataclass(frozen=True)
class Feature:
    route: str
    count_work: Callable[[Json], str]  # from a reply, in words. It must come out alike for both servers
    cases: tuple[Case, Case]
    flags: tuple[str, ...] = ()  # for both servers
    peer_flags: tuple[str, ...] = ()


def prose(rng: Random, words: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=words))


def mixed_text(rng: Random, words: int) -> str:
    """Prose with numbers, other scripts and made-up words, which a tokenizer's cache of words cannot know."""
    common = WORDS.split()

    def word() -> str:
        chance = rng.random()
        if chance < 0.1:
            return made_up_name(rng)
        return rng.choice(RARE_WORDS if chance < 0.2 else common)

    return " ".join(word() for _ in range(words))


def made_up_name(rng: Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=6))


def chat_body(rng: Random, max_tokens: int) -> Json:
    return {
        "messages": [{"role": "user", "content": prose(rng, 8)}],
        "max_tokens": max_tokens,
        "seed": rng.randrange(2**31),
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
    }


def embeddings_body(rng: Random, texts: int, words: int) -> Json:
    return {"input": [prose(rng, words) for _ in range(texts)]}


def logprobs_body(rng: Random, tokens: int, alternatives: int) -> Json:
    return chat_body(rng, tokens) | {"ignore_eos": True, "logprobs": True, "top_logprobs": alternatives}


def choices_body(rng: Random, choices: int, tokens: int) -> Json:
    return chat_body(rng, tokens) | {"ignore_eos": True, "n": choices}


def object_schema(rng: Random, fields: int) -> Json:
    """An object of strings, integers, enums and lists, with every field required."""
    properties = {}
    for index in range(fields):
        kinds = (
            {"type": "string"},
            {"type": "integer"},
            {"type": "string", "enum": [made_up_name(rng) for _ in range(3)]},
            {"type": "array", "items": {"type": "string"}},
        )
        properties[made_up_name(rng)] = kinds[index % len(kinds)]
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def schema_body(rng: Random, fields: int, tokens: int) -> Json:
    """No answer that fits the schema is as short as `tokens`, so both servers generate exactly that many."""
    json_schema = {"name": "record", "schema": object_schema(rng, fields)}
    return chat_body(rng, tokens) | {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def grammar_body(rng: Random, commands: int, tokens: int) -> Json:
    """A small language of nested calls. It asks for more lines than fit in `tokens`."""
    rules = [
        f"root ::= line{{{tokens}}}",
        'line ::= command ";\\n"',
        "command ::= " + " | ".join(f"command{index}" for index in range(commands)),
        'value ::= [0-9]{1,4} | "\'" [a-z ]{1,20} "\'" | command',
    ]
    rules += [f'command{index} ::= "{made_up_name(rng)}(" value (", " value)? ")"' for index in range(commands)]
    return chat_body(rng, tokens) | {"grammar": "\n".join(rules)}


def tools_body(rng: Random, tools: int, tokens: int) -> Json:
    """No whole call is as short as `tokens`."""
    functions = [
        {"name": made_up_name(rng), "description": prose(rng, 6), "parameters": object_schema(rng, 2)}
        for _ in range(tools)
    ]
    offered = [{"type": "function", "function": function} for function in functions]
    return chat_body(rng, tokens) | {"tools": offered, "tool_choice": "required"}


def tokenize_body(rng: Random, words: int) -> Json:
    return {"content": mixed_text(rng, words)}


def detokenize_body(rng: Random, tokens: int) -> Json:
    """The ids are above those of single bytes, and within any real vocabulary."""
    return {"tokens": rng.choices(range(300, 30_000), k=tokens)}


def template_body(rng: Random, messages: int) -> Json:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": mixed_text(rng, 60)} for index in range(messages)]}


def used_tokens(reply: Json) -> str:
    usage = reply["usage"]
    return f"{usage['prompt_tokens']} + {usage.get('completion_tokens', 0)} tokens"


def logprob_entries(reply: Json) -> str:
    entries = reply["choices"][0]["logprobs"]["content"]
    return f"{sum(len(entry['top_logprobs']) for entry in entries)} logprobs"


def finished_choices(reply: Json) -> str:
    """The servers add up `usage` differently over several choices, but one that ends by length has `max_tokens`."""
    return f"{sum(choice['finish_reason'] == 'length' for choice in reply['choices'])} full answers"


def ascii_characters(field: str, reply: Json) -> str:
    """Only ASCII is counted, since the servers write different numbers of U+FFFD for a broken character."""
    return f"{len(reply[field].encode('ascii', 'ignore'))} characters"


FEATURES = {
    "embeddings": Feature(
        "/v1/embeddings",
        used_tokens,
        (
            Case("1 text of 12 words", 15, partial(embeddings_body, texts=1, words=12)),
            Case("32 texts of 24 words", 3, partial(embeddings_body, texts=32, words=24)),
        ),
        flags=("--pooling", "mean"),
        peer_flags=("--embeddings",),
    ),
    "logprobs": Feature(
        CHAT_ROUTE,
        logprob_entries,
        (
            Case("8 tokens, top 5", 5, partial(logprobs_body, tokens=8, alternatives=5)),
            Case("64 tokens, top 100", 3, partial(logprobs_body, tokens=64, alternatives=100)),
        ),
    ),
    "schema": Feature(
        CHAT_ROUTE,
        used_tokens,
        (
            Case("4 fields", 5, partial(schema_body, fields=4, tokens=16)),
            Case("200 fields", 3, partial(schema_body, fields=200, tokens=64)),
        ),
    ),
    "grammar": Feature(
        CHAT_ROUTE,
        used_tokens,
        (
            Case("8 rules", 5, partial(grammar_body, commands=4, tokens=16)),
            Case("304 rules", 3, partial(grammar_body, commands=300, tokens=64)),
        ),
    ),
    "tools": Feature(
        CHAT_ROUTE,
        used_tokens,
        (
            Case("1 tool", 5, partial(tools_body, tools=1, tokens=16)),
            Case("10 tools", 3, partial(tools_body, tools=10, tokens=16)),
        ),
        flags=("--chat-template", TOOLS_TEMPLATE),
    ),
    "n": Feature(
        CHAT_ROUTE,
        finished_choices,
        (
            Case("2 answers of 16 tokens", 5, partial(choices_body, choices=2, tokens=16)),
            Case("8 answers of 32 tokens", 3, partial(choices_body, choices=8, tokens=32)),
        ),
    ),
    "tokenize": Feature(
        "/tokenize",
        lambda reply: f"{len(reply['tokens'])} tokens",
        (
            Case("20 words", 501, partial(tokenize_body, words=20)),
            Case("50,000 words", 7, partial(tokenize_body, words=50_000)),
        ),
    ),
    "detokenize": Feature(
        "/detokenize",
        partial(ascii_characters, "content"),
        (
            Case("20 tokens", 501, partial(detokenize_body, tokens=20)),
            Case("100,000 tokens", 15, partial(detokenize_body, tokens=100_000)),
        ),
    ),
    "template": Feature(
        "/apply-template",
        partial(ascii_characters, "prompt"),
        (
            Case("3 messages", 301, partial(template_body, messages=3)),
            Case("1,001 messages", 11, partial(template_body, messages=1001)),
        ),
    ),
}


def encoded_bodies(case: Case, seed: int) -> list[bytes]:
    """One for each round."""
    rng = Random(f"{seed} {case.label}")
    return [json.dumps(case.make_body(rng)).encode() for _ in range(case.rounds)]

"""A model's reasoning as an opaque string, which a client stores and sends back with the next turn.

Anthropic's `signature` and OpenAI's `encrypted_content` are such strings. With one, the next prompt has the reasoning
even if the client was not shown it, and so matches the prefix cache. It is not encrypted or signed: it is the client's
own conversation, and a client may send any reasoning as plain text too.
"""

import base64

_PREFIX = "treadle-reasoning-v1:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """The reasoning in the string. It is empty if another server made that."""
    if not isinstance(packed, str) or not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("holds packed reasoning that is damaged") from None

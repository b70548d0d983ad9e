"""The ways to write a call's arguments other than as JSON. Their grammars are in constraints/schemas/syntaxes.py."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TaggedNotation:
    """Each argument stands in tags of its own. A string is written as it is, and any other value as JSON.

    So only the tool's schema, or a tag, tells the string "1" from the number.
    """

    before_string: str  # a spelling, with the argument's KEY
    before_other: str  # the same, for a value of any other type
    after_value: str  # plain text
    end: str  # plain text, after the last argument
    padding: str = ""  # may come before `after_value`, and is not part of the value

    @property
    def is_typed_by_schema(self) -> bool:
        return self.before_string == self.before_other


@dataclass(frozen=True, slots=True)
class LiteralNotation:
    """The arguments are like a JSON object with bare keys, and with another way to write strings."""

    brackets: str  # the two that enclose the arguments
    assignment: str  # between an argument's name and its value
    # What stands on both sides of a string that has no escapes. Keys are then bare, and sorted, at any depth. Without
    # it, values are JSON's or Python's.
    raw_quote: str = ""


Notation = TaggedNotation | LiteralNotation

NOTATIONS: dict[str, Notation] = {
    "qwen": TaggedNotation("<parameter=KEY>\n", "<parameter=KEY>\n", "</parameter>", "</function>", padding="\n"),
    "glm": TaggedNotation(
        "<arg_key>KEY</arg_key> <arg_value>", "<arg_key>KEY</arg_key> <arg_value>", "</arg_value>", "</tool_call>"
    ),
    "dsml": TaggedNotation(
        '<｜DSML｜parameter␣name="KEY"␣string="true">',
        '<｜DSML｜parameter␣name="KEY"␣string="false">',
        "</｜DSML｜parameter>",
        "</｜DSML｜invoke>",
    ),
    "gemma": LiteralNotation("{}", ":", raw_quote='<|"|>'),
    "python": LiteralNotation("()", "="),
}

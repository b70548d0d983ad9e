"""What becomes of a part of a schema that is not valid, or cannot be enforced: a refusal, or a looser grammar."""

from enum import Enum, auto

SchemaPath = tuple[str, ...]  # the keys that lead from a schema's root to a part of it

_MAX_POINTER_CHARACTERS = 200


class Strictness(Enum):
    STRICT = auto()  # Only annotations, such as an unknown `format`, are loosened: left unenforced.
    DEFAULT = auto()  # Keywords that cannot be enforced are loosened too.
    # Keywords that are not valid are loosened too. Agents bring dozens of tools that others wrote, and one bad schema
    # must not fail every chat.
    LENIENT = auto()


class SchemaError(Exception):
    """A schema is refused. The message is worded to follow the name of the request's field."""


class NoValueError(SchemaError):
    """No value matches a part of a schema. That does no harm where the part is optional."""

    def __init__(self, path: SchemaPath) -> None:
        super().__init__(f"allows no value at {pointer(path)}")


class FaultPolicy:
    """Refuses each fault of one schema, or records its keyword as loosened and lets the caller go on without it."""

    def __init__(self, strictness: Strictness) -> None:
        self.strictness = strictness
        self.loosened: set[str] = set()

    def invalid(self, path: SchemaPath, keyword: str, complaint: str) -> None:
        if self.strictness is not Strictness.LENIENT:
            raise SchemaError(f"is not valid: {pointer((*path, keyword))} {complaint}")
        self.loosened.add(keyword)

    def unenforceable(self, path: SchemaPath, keyword: str, reason: str, remedy: str = "remove it") -> None:
        if self.strictness is Strictness.STRICT:
            where = pointer((*path, keyword))
            raise SchemaError(f"cannot be enforced at {where}, since {reason}: {remedy}, or drop strict")
        self.loosened.add(keyword)


def pointer(path: SchemaPath) -> str:
    """The path as a `$ref` would spell it. A long one loses its start."""
    steps = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
    if len(steps) > _MAX_POINTER_CHARACTERS:
        return f"#/...{steps[-_MAX_POINTER_CHARACTERS:]}"
    return f"#{steps}"

"""Resolves `$ref`, `allOf`, `anyOf` and `oneOf` into branches, of which a value has to match one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from treadle.workers.constraints.schemas.faults import SchemaError, SchemaPath, pointer
from treadle.workers.constraints.schemas.subschema import TYPES, Subschema

MAX_BRANCHES = 1 << 14
_MAX_COUNT = 1 << 24  # No answer has this many characters or items, so a greater maximum limits nothing.
_MAX_TAG_DEPTH = 3  # how deep in two objects to look for a property that tells them apart

# The keywords that apply to only one type. A schema without `type` is taken to mean the types whose keywords it has.
_KEYWORDS_BY_TYPE = {
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    },
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "minLength", "maxLength", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_VALUE_KEYWORDS = {"type", "const", "enum"}.union(*_KEYWORDS_BY_TYPE.values())
_UNENFORCED_KEYWORDS = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_TYPES_BY_CLASS = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean", type(None): "null"}


@dataclass(frozen=True)
class Branch:
    """One way to match a schema: subschemas that a value must match all of, apart from their references and unions.

    A branch with no parts allows any value.
    """

    parts: tuple[Subschema, ...] = ()

    @property
    def path(self) -> SchemaPath:
        return self.parts[0].path if self.parts else ()

    def joined(self, other: "Branch") -> "Branch":
        return Branch(tuple(dict.fromkeys(self.parts + other.parts)))

    def having(self, keyword: str) -> list[Subschema]:
        return [part for part in self.parts if part.get(keyword) is not None]

    def values_of(self, keyword: str) -> list[Any]:
        return [part.get(keyword) for part in self.having(keyword)]

    def count_range(self, least_keyword: str, most_keyword: str) -> tuple[int, int | None]:
        """The tightest bounds on a length or a count. The upper one is None if there is none."""
        least = max(self.values_of(least_keyword), default=0)
        most = min(self.values_of(most_keyword), default=_MAX_COUNT)
        return int(least), int(most) if most < _MAX_COUNT else None

    @cached_property
    def types(self) -> set[str]:
        """The types that it allows. With "number" comes "integer"."""
        allowed = set(TYPES)
        for declared in self.values_of("type"):
            names = {declared} if isinstance(declared, str) else set(declared)
            allowed &= names | {"integer"} if "number" in names else names
        return allowed

    @property
    def intended_types(self) -> list[str]:
        """The types worth generating, in a fixed order."""
        types = self.types
        if not self.having("type"):
            keywords = {keyword for part in self.parts for keyword in part.keywords}
            types = {name for name, own in _KEYWORDS_BY_TYPE.items() if own & keywords} or types
        if "number" in types:
            types = types - {"integer"}
        return [name for name in TYPES if name in types]

    @cached_property
    def choices(self) -> dict[str, Any] | None:
        """The values that `const`, `enum` and `type` leave, each by its `_identity`. None if it lists no values."""
        lists = self.values_of("enum") + [[part.keywords["const"]] for part in self.parts if "const" in part.keywords]
        if not lists:
            return None
        first, *others = ({_identity(value): value for value in values} for values in lists)
        return {
            identity: value
            for identity, value in first.items()
            if type_of(value) in self.types and all(identity in other for other in others)
        }

    @cached_property
    def required(self) -> dict[str, None]:
        """The names of the required properties, as an ordered set."""
        return dict.fromkeys(name for names in self.values_of("required") for name in names)


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPES_BY_CLASS[type(value)]


def _identity(value: Any) -> str:
    """A text that equal values share. Python's own equality takes true for 1."""
    return json.dumps(int(value) if type_of(value) == "integer" else value, sort_keys=True)


class BranchResolver:
    """Finds the branches of one schema's subschemas."""

    def __init__(self, root: Subschema) -> None:
        self._root = root
        self._resolved: dict[Subschema, list[Branch]] = {}
        self._in_progress: set[Subschema] = set()
        self._unchecked_one_ofs: list[tuple[Subschema, list[list[Branch]]]] = []  # with each member's branches

    def branches(self, subschemas: Sequence[Subschema]) -> list[Branch]:
        """The ways to match all of the subschemas."""
        branches = [Branch()]
        for subschema in subschemas:
            if subschema not in self._resolved:
                self._in_progress.add(subschema)
                self._resolved[subschema] = self._resolve(subschema)
                self._in_progress.remove(subschema)
            branches = _crossed(branches, self._resolved[subschema], subschema.path)
        return branches

    def check_one_ofs(self) -> None:
        """Report each `oneOf` met so far whose members may overlap. Members may recurse, so this is done last."""
        while self._unchecked_one_ofs:
            subschema, members = self._unchecked_one_ofs.pop()
            if not all(self._are_disjoint(first, second) for first, second in combinations(members, 2)):
                subschema.unenforceable("oneOf", "a value could match several of its branches", "use anyOf")

    def _resolve(self, subschema: Subschema) -> list[Branch]:
        keywords = subschema.keywords
        if keywords.get("not") in ({}, True):  # Zod's way to write false
            return []
        for keyword in _UNENFORCED_KEYWORDS:
            if keyword in keywords:
                subschema.unenforceable(keyword, "a grammar cannot check it")

        # A subschema that only refers or annotates is left out, so that all references to a definition share its rule.
        own = Branch() if _VALUE_KEYWORDS.isdisjoint(keywords) else Branch((subschema,))
        branches = [Branch()]
        for keyword in keywords:  # in the schema's order, which becomes that of the properties
            if keyword == "properties":
                branches = _crossed(branches, [own], subschema.path)
            elif keyword == "$ref":
                branches = _crossed(branches, self._referred(subschema), subschema.path)
            elif keyword == "allOf":
                branches = _crossed(branches, self.branches(subschema.children(keyword)), subschema.path)
            elif keyword in ("anyOf", "oneOf") and subschema.get(keyword) is not None:
                branches = _crossed(branches, self._union(subschema, keyword, own), subschema.path)
        return _crossed(branches, [own], subschema.path)

    def _union(self, subschema: Subschema, keyword: str, own: Branch) -> list[Branch]:
        """The branches of an `anyOf`, or of a `oneOf`, which is the same if no value matches two of its members."""
        tag = _required_tag(subschema)
        members = [[branch.joined(tag) for branch in self.branches([member])] for member in subschema.children(keyword)]
        if keyword == "oneOf":
            in_context = [[branch.joined(own) for branch in member] for member in members]
            self._unchecked_one_ofs.append((subschema, in_context))
        return [branch for member in members for branch in member]

    def _are_disjoint(self, firsts: list[Branch], seconds: list[Branch], depth: int = 0) -> bool:
        """Whether it is plain that no value matches a branch of both lists."""
        return all(self._exclude_each_other(first, second, depth) for first, second in product(firsts, seconds))

    def _exclude_each_other(self, first: Branch, second: Branch, depth: int) -> bool:
        if first.choices is not None and second.choices is not None:
            return first.choices.keys().isdisjoint(second.choices)
        both = first.joined(second)
        if not both.types or both.choices == {}:
            return True
        if both.types != {"object"} or depth == _MAX_TAG_DEPTH:
            return False
        return any(
            self._are_disjoint(self._property_branches(first, name), self._property_branches(second, name), depth + 1)
            for name in both.required
        )

    def _property_branches(self, branch: Branch, name: str) -> list[Branch]:
        """Branches that cover every value of the property, and maybe more."""
        subschemas = []
        for part in branch.parts:
            if name in part.get("properties", ()):
                subschemas.append(part.child("properties", name))
            elif part.get("additionalProperties") is False and "patternProperties" not in part.keywords:
                return []
        return self.branches(subschemas)

    def _referred(self, subschema: Subschema) -> list[Branch]:
        """The branches of what a `$ref` points to."""
        reference = subschema.get("$ref")
        if reference is None:
            return [Branch()]
        try:
            target = self._look_up(reference, subschema.path)
        except (LookupError, ValueError):
            subschema.faults.invalid(subschema.path, "$ref", f"points to {reference[:100]}, which is not in the schema")
            return [Branch()]
        if target in self._in_progress:
            subschema.faults.invalid(subschema.path, "$ref", "leads back to itself")
            return [Branch()]
        return self.branches([target])

    def _look_up(self, reference: str, origin: SchemaPath) -> Subschema:
        base = next(self._bases[origin[:end]] for end in range(len(origin), -1, -1) if origin[:end] in self._bases)
        address, fragment = urldefrag(reference)
        address = urljoin(base, address) if address else base
        if fragment and not fragment.startswith("/"):
            return self._root.child(*self._paths_by_name[f"{address}#{fragment}"])
        steps = (step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/")[1:])
        return self._root.child(*self._paths_by_name[address], *steps)

    @cached_property
    def _paths_by_name(self) -> dict[str, SchemaPath]:
        """The path of the root, and of each subschema that has an `$id` or an `$anchor`, by its full address."""
        return {"": (), **dict(_named_paths(self._root.keywords, (), ""))}

    @cached_property
    def _bases(self) -> dict[SchemaPath, str]:
        """The address that references are relative to, from each of these paths down."""
        return {(): ""} | {path: name for name, path in self._paths_by_name.items() if "#" not in name}


def _crossed(firsts: list[Branch], seconds: list[Branch], path: SchemaPath) -> list[Branch]:
    """The ways to match one branch of each list."""
    if len(firsts) * len(seconds) > MAX_BRANCHES:
        raise SchemaError(f"has more than {MAX_BRANCHES} alternatives at {pointer(path)}")
    return [first.joined(second) for first, second in product(firsts, seconds)]


def _required_tag(union: Subschema) -> Branch:
    """What a `discriminator` demands. Pydantic needs the tag even where a default keeps it out of `required`."""
    match union.keywords.get("discriminator"):
        case {"propertyName": str(name)}:
            return Branch((union.derived(("discriminator",), {"required": [name]}),))
    return Branch()


def _named_paths(value: Any, path: SchemaPath, base: str) -> Iterator[tuple[str, SchemaPath]]:
    """The address and the path of each `$id` and `$anchor` within a value."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return
    if isinstance(value.get("$id"), str):
        address, anchor = urldefrag(value["$id"])
        base = urljoin(base, address) if address else base
        if anchor or address:
            yield f"{base}#{anchor}" if anchor else base, path
    for keyword in ("$anchor", "$dynamicAnchor"):
        if isinstance(value.get(keyword), str):
            yield f"{base}#{value[keyword]}", path
    for key, item in value.items():
        yield from _named_paths(item, (*path, key), base)

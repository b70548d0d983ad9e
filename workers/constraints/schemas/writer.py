"""Writes the Lark for a schema's values: scalars, arrays and objects."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.workers.constraints.schemas.branches import Branch, BranchResolver, type_of
from treadle.workers.constraints.schemas.faults import FaultPolicy, NoValueError, SchemaError, Strictness
from treadle.workers.constraints.schemas.numbers import NumberRange, exact
from treadle.workers.constraints.schemas.probe import first_bytes, is_valid_rule, matches
from treadle.workers.constraints.schemas.rules import (
    MAX_UNORDERED_MEMBERS,
    LarkRules,
    Member,
    enclosed,
    json_text,
    literal,
    separated,
)
from treadle.workers.constraints.schemas.strings import pattern_lexeme, string_lexeme
from treadle.workers.constraints.schemas.subschema import Subschema
from treadle.workers.constraints.schemas.syntaxes import (
    STRING_KEYWORDS,
    JsonSyntax,
    WantedTypes,
    WrittenValues,
    syntaxes_for,
)

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
MAX_DEPTH = 100  # of objects and arrays within each other, through references too


class SchemaLark(NamedTuple):
    lark: str
    loosened: list[str]  # the schema's keywords that the grammar does not enforce everywhere
    member_types: dict[str, list[str]]  # for a notation that needs them, each argument's types; "" is any unnamed one


def schema_lark(
    schema: dict[str, Any], strictness: Strictness, is_for_tool: bool = False, notation: str | None = None
) -> SchemaLark:
    """The grammar of a schema, or `SchemaError`. A tool's optional arguments may come in any order.

    `notation` names how they are written, if that is not JSON.
    """
    root = Subschema((), schema, FaultPolicy(strictness))
    try:
        json_text(schema).encode()
        writer = _SchemaWriter(root, is_for_tool, notation)
        lark = writer.write()
    except UnicodeEncodeError:
        raise SchemaError("is not valid: it holds half of a surrogate pair") from None
    except RecursionError:
        raise SchemaError("has references or patterns that are nested too deeply") from None
    return SchemaLark(
        lark, sorted(root.faults.loosened), {name: sorted(types) for name, types in writer.member_types.items()}
    )


class _KeyPattern(NamedTuple):
    """An entry of `patternProperties`."""

    owner: Subschema
    lexeme: str
    value: Subschema


class _SchemaWriter:
    """Writes one schema's grammar. Its methods return Lark, and raise `NoValueError` where nothing matches."""

    def __init__(self, root: Subschema, is_for_tool: bool, notation: str | None) -> None:
        self.member_types: defaultdict[str, set[str]] = defaultdict(set)
        self._root = root
        self._is_for_tool = is_for_tool
        self._resolver = BranchResolver(root)
        self._rules = LarkRules()
        self._root_syntax, self._inner_syntax = syntaxes_for(notation, self._rules)
        self._has_own_root_syntax = notation is not None
        # By branch, type, and whether it is written as only the root is.
        self._containers: dict[tuple[Branch, str, bool], str | NoValueError] = {}
        self._depth = 0

    def write(self) -> str:
        start = self._value([self._root])
        self._resolver.check_one_ofs()
        return self._rules.text(start)

    @property
    def _object_syntax(self) -> JsonSyntax:
        """The syntax of the object that is being written."""
        return self._root_syntax if self._depth == 1 else self._inner_syntax

    def _value(self, subschemas: Sequence[Subschema]) -> str:
        """The name for the values that match all of the subschemas."""
        return self._rules.either(list(self._values_by_name(subschemas, self._inner_syntax, "all")))

    def _values_by_name(
        self, subschemas: Sequence[Subschema], syntax: JsonSyntax, wanted: WantedTypes
    ) -> dict[str, set[str]]:
        """The names of rules for the values that match the subschemas, each with its values' types.

        `syntax` is that of the scalars. It raises `NoValueError` for want of a value, if all types are wanted.
        """

        def is_wanted(type_name: str) -> bool:
            return wanted == "all" or (type_name == "string") == (wanted == "strings")

        names: dict[str, set[str]] = {}
        error = NoValueError(subschemas[0].path if subschemas else ())
        for branch in self._resolver.branches(subschemas):
            if branch.choices is not None:
                names |= self._choices(branch, syntax, is_wanted)
                continue
            for type_name in filter(is_wanted, branch.intended_types):
                try:
                    names[self._typed_value(branch, type_name, syntax)] = {type_name}
                except NoValueError as inner_error:
                    error = inner_error
        if not names and wanted == "all":
            raise error
        return names

    def _typed_value(self, branch: Branch, type_name: str, syntax: JsonSyntax) -> str:
        match type_name:
            case "null":
                return self._rules.lexeme(syntax.scalar(None))
            case "boolean":
                return self._rules.lexeme(f"{syntax.scalar(True)} | {syntax.scalar(False)}")
            case "string":
                return self._rules.lexeme(syntax.string(branch))
            case "number" | "integer":
                return self._number(branch, is_integer=type_name == "integer")
        return self._container(branch, type_name)

    def _choices(self, branch: Branch, syntax: JsonSyntax, is_wanted: Callable[[str], bool]) -> dict[str, set[str]]:
        """`_values_by_name` for the values of a `const` or an `enum`."""
        names = {}
        if scalars := [value for value in self._scalar_choices(branch) if is_wanted(type_of(value))]:
            names[self._rules.lexeme(" | ".join(map(syntax.scalar, scalars)))] = set(map(type_of, scalars))
        for identity, value in (branch.choices or {}).items():
            if isinstance(value, dict | list) and is_wanted(type_of(value)):
                shape = branch.parts[0].derived(("const", identity), _schema_of_container(value))
                with suppress(NoValueError):
                    names[self._container(Branch((shape,)).joined(branch), type_of(value))] = {type_of(value)}
        return names

    def _member(self, key: str, name: str, subschemas: Sequence[Subschema]) -> str:
        """A key with its value. `key` is Lark, and `name` is its text, or empty if the schema does not name it."""
        types: set[str] = set()

        def write_value(syntax: JsonSyntax, wanted: WantedTypes) -> WrittenValues | None:
            names = self._values_by_name(subschemas, syntax, wanted)
            types.update(*names.values())
            return WrittenValues(self._rules.either(list(names)), set().union(*names.values())) if names else None

        member = self._object_syntax.member(key, write_value)
        if not types:
            raise NoValueError(subschemas[0].path if subschemas else ())
        if self._object_syntax.is_typed_by_schema:
            is_read_as_string = self._could_spell_a_wrong_number(subschemas)
            self.member_types[name] |= types - {"integer", "number"} if is_read_as_string else types
        return member

    def _could_spell_a_wrong_number(self, subschemas: Sequence[Subschema]) -> bool:
        """Whether any string is allowed, but only some numbers. A string of digits must then stay a string."""
        branches = self._resolver.branches(subschemas)
        allows_any_string = any(
            "string" in branch.intended_types
            and branch.choices is None
            and not any(map(branch.having, STRING_KEYWORDS))
            for branch in branches
        )
        limits_numbers = (branch.choices or any(map(branch.having, _NUMBER_KEYWORDS)) for branch in branches)
        return allows_any_string and any(limits_numbers)

    def _scalar_choices(self, branch: Branch) -> list[Any]:
        """The values of a `const` or an `enum` that are scalars, and keep to the branch's other keywords."""
        return [value for value in (branch.choices or {}).values() if _is_allowed_scalar(branch, value)]

    def _finite_values(self, subschemas: Sequence[Subschema]) -> list[Any] | None:
        """All values that match the subschemas, if `const` or `enum` lists them and all are scalars."""
        values: dict[str, Any] = {}
        for branch in self._resolver.branches(subschemas):
            if branch.choices is None or any(isinstance(value, dict | list) for value in branch.choices.values()):
                return None
            values |= {json_text(value): value for value in self._scalar_choices(branch)}
        return list(values.values())

    def _number(self, branch: Branch, is_integer: bool) -> str:
        numbers = NumberRange.of(branch, is_integer)
        divisors = branch.values_of("multipleOf")
        for divisor in divisors:
            numbers = numbers.on_multiples(divisor)
        lexeme = numbers.lexeme()
        if lexeme is None:
            raise NoValueError(branch.path)
        if divisors:
            multiples = numbers.multiples_rule(divisors)
            if is_valid_rule(multiples):
                return self._rules.rule(multiples)
            branch.having("multipleOf")[0].unenforceable("multipleOf", "it or its bounds have too many digits")
        return self._rules.lexeme(lexeme)

    def _container(self, branch: Branch, type_name: str) -> str:
        """The name of the rule for the branch's arrays or objects, which is written once and may recurse."""
        key = (branch, type_name, self._has_own_root_syntax and self._depth == 0)
        if key not in self._containers:
            if self._depth == MAX_DEPTH:
                raise SchemaError(f"is nested more than {MAX_DEPTH} deep")
            name = self._containers[key] = self._rules.reserve()
            self._depth += 1
            try:
                self._rules.define(name, self._array(branch) if type_name == "array" else self._object(branch))
            except NoValueError as error:
                self._containers[key] = error
            self._depth -= 1
        written = self._containers[key]
        if isinstance(written, NoValueError):
            raise written
        return written

    def _array(self, branch: Branch) -> str:
        least, most = branch.count_range("minItems", "maxItems")
        layouts = [_item_layout(part) for part in branch.parts]
        prefix_length = max((len(prefix) for prefix, _ in layouts), default=0)
        items = []  # for each place in the prefix, and then one for all later places
        for index in range(prefix_length + 1 if most is None else min(prefix_length + 1, most)):
            subschemas = [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            try:
                items.append(self._value([subschema for subschema in subschemas if subschema]))
            except NoValueError:
                if index < least:
                    raise
                most = index
                break
        if most is not None and most < least:
            raise NoValueError(branch.path)
        if most == 0:
            return "EMPTY_ARRAY"

        unique_parts = [part for part in branch.parts if part.keywords.get("uniqueItems") is True]
        if unique_parts and most != 1:
            values = None if prefix_length else self._finite_values([rest for _, rest in layouts if rest])
            if values is not None and len(values) <= MAX_UNORDERED_MEMBERS:
                if len(values) < least:
                    raise NoValueError(branch.path)
                members = [Member(self._inner_syntax.scalar(value), is_required=False) for value in values]
                return enclosed("ARRAY", self._rules.in_any_order(members, least, most), may_be_empty=least == 0)
            remedy = "use a list in place of the set"
            unique_parts[0].unenforceable("uniqueItems", "its items are not a short enum", remedy)

        *leading, last = items
        body = separated(last, least - len(leading), None if most is None else most - len(leading))
        for index in reversed(range(len(leading))):
            is_next_required = index + 1 < least
            body = f"{leading[index]} COMMA {body}" if is_next_required else f"{leading[index]} (COMMA {body})?"
        return enclosed("ARRAY", body, may_be_empty=least == 0)

    def _object(self, branch: Branch) -> str:
        syntax = self._object_syntax
        patterns = _key_patterns(branch)
        key_schemas = [part.child("propertyNames") for part in branch.having("propertyNames")]
        names = dict.fromkeys(name for properties in branch.values_of("properties") for name in properties)
        # As on llama-server, an object that names its properties gets no others unless it asks for them.
        is_open = bool(branch.having("additionalProperties")) or not (branch.having("properties") or patterns)
        listed_keys = self._finite_values(key_schemas) if key_schemas and is_open else None
        names |= dict.fromkeys(key for key in listed_keys or () if isinstance(key, str))
        names |= branch.required

        any_key = self._key_lexeme(key_schemas)
        members = []
        for name in syntax.ordered(names):
            try:
                if key_schemas and not (any_key and matches(any_key, json_text(name))):
                    raise NoValueError(key_schemas[0].path)
                members.append(self._named_member(branch, name, patterns))
            except NoValueError:
                if name in branch.required:
                    raise
        other_member = None
        if any_key and listed_keys is None and syntax.bare_key:
            other_member = self._other_bare_member(branch, syntax.bare_key, list(names), is_open)
        elif any_key and listed_keys is None:
            other_key = f"({any_key}) & ~({' | '.join(map(literal, names))})" if names else any_key
            other_member = self._other_member(branch, other_key, patterns, is_open)
        prefers_any_order = listed_keys is not None or (self._is_for_tool and self._depth == 1)
        return self._counted_members(branch, members, other_member, prefers_any_order)

    def _key_lexeme(self, key_schemas: Sequence[Subschema]) -> str:
        """The Lark for the keys that `propertyNames` allows, which is empty if there are none."""
        lexemes = []
        for branch in self._resolver.branches(key_schemas):
            if branch.choices is not None:
                lexemes += [literal(key) for key in self._scalar_choices(branch) if isinstance(key, str)]
            elif "string" in branch.types:
                with suppress(NoValueError):
                    lexemes.append(string_lexeme(branch, is_key=True))
        return " | ".join(lexemes)

    def _named_member(self, branch: Branch, name: str, patterns: Sequence[_KeyPattern]) -> Member:
        matching = [pattern for pattern in patterns if matches(pattern.lexeme, json_text(name))]
        is_required = name in branch.required
        key = self._object_syntax.key(name)
        try:
            member = self._member(key, name, _property_schemas(branch, name, matching))
        except NoValueError:
            if not is_required or self._root.faults.strictness is not Strictness.LENIENT:
                raise
            self._root.faults.loosened.add("properties")
            member = self._member(key, name, [])
        return Member(member, is_required)

    def _other_bare_member(self, branch: Branch, bare_key: str, names: list[str], is_open: bool) -> str | None:
        """`_other_member` where keys have no quotes. The keywords that constrain keys are then not enforced."""
        for keyword in ("propertyNames", "patternProperties"):
            for part in branch.having(keyword):
                part.unenforceable(keyword, "this model writes keys without quotes")
        has_patterns = bool(branch.having("patternProperties"))
        if not (is_open or has_patterns):
            return None
        key = f"{bare_key} & ~({' | '.join(map(self._object_syntax.key, names))})" if names else bare_key
        with suppress(NoValueError):
            subschemas = [] if has_patterns else _property_schemas(branch, None, ())
            return self._rules.rule(self._member(self._rules.lexeme(key), "", subschemas))
        return None

    def _other_member(self, branch: Branch, key: str, patterns: Sequence[_KeyPattern], is_open: bool) -> str | None:
        """The rule for a member that the schema does not name, if it allows one. No key matches two patterns."""
        lexemes = list(dict.fromkeys(pattern.lexeme for pattern in patterns))
        alternatives = []
        for matched in [*lexemes, None] if is_open else lexemes:
            conditions = [lexeme if lexeme == matched else f"~{lexeme}" for lexeme in lexemes]
            key_lexeme = " & ".join([f"({key})", *conditions])
            matching = [pattern for pattern in patterns if pattern.lexeme == matched]
            with suppress(NoValueError):
                if first_bytes(key_lexeme):
                    subschemas = _property_schemas(branch, None, matching)
                    alternatives.append(self._member(self._rules.lexeme(key_lexeme), "", subschemas))
        return self._rules.rule(" | ".join(alternatives)) if alternatives else None

    def _counted_members(
        self, branch: Branch, members: list[Member], other_member: str | None, prefers_any_order: bool
    ) -> str:
        """An object of the named members and then any others, within `minProperties` and `maxProperties`."""
        syntax = self._object_syntax
        least, most = branch.count_range("minProperties", "maxProperties")
        required = [member for member in members if member.is_required]
        optional_count = len(members) - len(required)
        may_be_empty = least == 0 and not required
        if (most is not None and most < max(least, len(required))) or (least > len(members) and not other_member):
            raise NoValueError(branch.path)
        # From here on, the bounds count the members that are not required.
        least = max(least - len(required), 0) if least > 1 else 0
        most = None if most is None else most - len(required)
        if most == 0:
            members, other_member, optional_count = required, None, 0
        if not members and not other_member:
            return syntax.object("", may_be_empty=True)

        has_maximum = most is not None and (other_member is not None or most < optional_count)
        is_counted = optional_count > 0 and (least > 0 or has_maximum)
        can_be_unordered = optional_count > 0 and not other_member and len(members) <= MAX_UNORDERED_MEMBERS
        if can_be_unordered and (is_counted or prefers_any_order):
            return syntax.object(self._rules.in_any_order(members, least, most, syntax.separator), may_be_empty)
        if is_counted:
            keyword = "minProperties" if least else "maxProperties"
            branch.having(keyword)[0].unenforceable(keyword, "the object has both optional keys and many others")
            least, most = 0, None
        if other_member:
            members = [
                *members,
                Member(separated(other_member, least, most, syntax.separator), is_required=least > 0),
            ]
        return syntax.object(self._rules.in_order(members, syntax.separator), may_be_empty)


def _is_allowed_scalar(branch: Branch, value: Any) -> bool:
    """Whether a listed value is a scalar, and keeps to the branch's bounds and patterns."""
    if isinstance(value, str):
        least, most = branch.count_range("minLength", "maxLength")
        if len(value) < least or (most is not None and len(value) > most):
            return False
        lexemes = (pattern_lexeme(part, "pattern", part.get("pattern")) for part in branch.having("pattern"))
        return all(matches(lexeme, json_text(value)) for lexeme in lexemes if lexeme)
    if type_of(value) in ("integer", "number"):
        if isinstance(value, float) and not math.isfinite(value):
            return False
        is_multiple = all(exact(value) % exact(divisor) == 0 for divisor in branch.values_of("multipleOf"))
        return is_multiple and NumberRange.of(branch, is_integer=False).holds(value)
    return not isinstance(value, dict | list)


def _schema_of_container(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """A schema that only this array or object matches."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _item_layout(part: Subschema) -> tuple[list[Subschema], Subschema | None]:
    """The subschemas of an array's first items, and that of all others if there is one."""
    prefix_keyword, rest_keyword = "prefixItems", "items"
    if isinstance(part.get("items"), list):  # before draft 2020-12
        prefix_keyword, rest_keyword = "items", "additionalItems"
    elif isinstance(part.get("prefixItems"), dict | bool):  # llama-server takes it for `items`.
        return [], part.child("items" if part.get("items") is not None else "prefixItems")
    rest = None if part.get(rest_keyword) is None else part.child(rest_keyword)
    return part.children(prefix_keyword), rest


def _key_patterns(branch: Branch) -> list[_KeyPattern]:
    patterns = []
    for part in branch.having("patternProperties"):
        for pattern in part.get("patternProperties"):
            # A pattern that cannot be enforced is taken to match every key.
            lexeme = pattern_lexeme(part, "patternProperties", pattern)
            value = part.child("patternProperties", pattern) if lexeme else part.derived(("patternProperties",), {})
            patterns.append(_KeyPattern(part, lexeme or string_lexeme(Branch(), is_key=True), value))
    return patterns


def _property_schemas(branch: Branch, name: str | None, matching: Sequence[_KeyPattern]) -> list[Subschema]:
    """The subschemas of the property with this name, or of an unnamed one, whose key matches these patterns."""
    subschemas = []
    for part in branch.parts:
        own = [pattern.value for pattern in matching if pattern.owner == part]
        if name is not None and name in part.get("properties", ()):
            own.insert(0, part.child("properties", name))
        if not own and part.get("additionalProperties") is not None:
            own.append(part.child("additionalProperties"))
        subschemas += own
    return subschemas

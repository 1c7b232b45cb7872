"""JSON schemas from callers: their limits, what a grammar can enforce of one, and whether a value fits."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any
from urllib.parse import unquote

from mlx_run.app.exchange.messages import MAX_DEPTH
from mlx_run.app.text.reasons import one_line
from mlx_run.errors import InputError, SchemaError

MAX_CHARACTERS = 1_000_000
MAX_REFERENCE_DEPTH = 1500

_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def bad_schema(reason: str) -> InputError:
    return InputError(f"The JSON schema cannot be used: {one_line(reason)}. Correct or simplify it.")


class Schema:
    """Made by `checked_schema`."""

    def __init__(self, text: str) -> None:
        import jsonschema_rs

        definition = json.loads(text)
        _check_depth(definition)
        try:
            self._validator = jsonschema_rs.validator_for(definition, offline=True, validate_formats=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise bad_schema(str(error).partition("\n")[0]) from None
        self.enforceable: dict[str, Any] = _enforceable(definition)
        """For a grammar. It may allow more than the schema does."""

    def misfit(self, text: str, what: str) -> SchemaError | None:
        try:
            self._validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", ())))
            reason = one_line(f"at {place}, " * bool(place) + getattr(error, "message", "it is not whole JSON"))
            return SchemaError(f"{what} does not fit its schema: {reason}. Try again, or simplify the schema.")
        return None


def checked_schema(definition: object) -> Schema:
    if not isinstance(definition, Mapping):
        raise bad_schema(f"it is a {type(definition).__name__}, not an object")
    try:
        text = json.dumps(definition, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_schema(str(error)) from None
    if len(text) > MAX_CHARACTERS:
        raise bad_schema(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return _schema(text)


_schema = lru_cache(maxsize=256)(Schema)  # an agent sends the same tools at every turn


def _check_depth(definition: object) -> None:
    """The compilers recurse in native code, where running out of stack ends the process.

    A path follows each reference once at most, so the depths at which they stand add up to a bound on its length.
    """
    deepest: dict[str, int] = {}
    pending = [(definition, 1)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise bad_schema(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict):
            for word in ("$ref", "$dynamicRef", "$recursiveRef"):
                if isinstance(target := value.get(word), str):
                    deepest[target] = max(depth, deepest.get(target, 0))
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1) for item in value]
    if sum(deepest.values()) > MAX_REFERENCE_DEPTH:
        raise bad_schema(f"its {len(deepest):,} references could nest more than {MAX_REFERENCE_DEPTH:,} deep")


def _enforceable(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {word: value for word, value in schema.items() if _can_enforce(word, value)}
    kept |= {word: _enforceable(kept[word]) for word in _INNER_SCHEMAS if word in kept}
    for word in kept.keys() & _NAMED_SCHEMAS:
        kept[word] = {name: _enforceable(inner) for name, inner in kept[word].items()}
    match schema:
        case {"propertyNames": {"enum": [*keys]}} | {"propertyNames": {"const": keys}} if "properties" not in schema:
            keys = keys if isinstance(keys, list) else [keys]
            values = kept.get("additionalProperties", True)
            kept |= {"properties": dict.fromkeys(map(str, keys), values), "additionalProperties": False}
    return kept


def _can_enforce(word: str, value: Any) -> bool:
    from llguidance import LLMatcher

    if word == "pattern" and isinstance(value, str):  # not one that looks ahead or refers back
        return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": value}))
    if word in (*_BOUNDS, "enum", "const"):  # llguidance rounds numbers to doubles
        return not any(isinstance(each, int | float) and abs(each) >= 1e15 for each in as_list(value))
    return word != "x-guidance"


def json_type(value: object) -> set[str]:
    return _TYPES.get(type(value), set())


def referred(root: Any, reference: str) -> Any:
    """None unless it is a pointer into `root`."""
    keys = (unquote(key).replace("~1", "/").replace("~0", "~") for key in reference.split("/")[1:])
    return reduce(_child, keys, root) if reference == "#" or reference.startswith("#/") else None


def property_types(parameters: Any, key: str) -> set[str]:
    """The JSON types that a tool declares for a parameter."""
    owners = list(_branches(parameters, parameters))
    declared = [inner for owner in owners if (inner := _child(owner.get("properties"), key))]
    schemas = declared or [owner.get("additionalProperties") for owner in owners]
    return {kind for schema in schemas for kind in types_of(schema, parameters)}


def types_of(schema: Any, root: Any) -> set[str]:
    types: set[str] = set()
    for branch in _branches(schema, root):
        types.update(map(str, as_list(branch.get("type"))))
        for value in as_list(branch.get("enum")) + as_list(branch.get("const")):
            types |= json_type(value)
        if branch.get("nullable") is True:
            types.add("null")
    return types


def _branches(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [option for word in ("anyOf", "oneOf", "allOf") for option in as_list(schema.get(word))]
            if isinstance(reference := schema.get("$ref"), str):
                pending.append(referred(root, reference))


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]

"""Rejects the JSON schemas that xgrammar would compile without enforcing all of their keywords."""

import json
from collections.abc import Iterator
from typing import Any

from rollout.engine.grammar import GrammarSource

IGNORED_KEYWORDS = frozenset(
    {
        "not",
        "if",
        "contains",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "$dynamicRef",
    }
)
BOUND_KEYWORDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
LENGTH_KEYWORDS = frozenset({"minLength", "maxLength"})
COUNT_KEYWORDS = frozenset({"minItems", "maxItems", "minProperties", "maxProperties"})
# xgrammar reads these only for a schema whose type it knows.
TYPED_KEYWORDS = BOUND_KEYWORDS | LENGTH_KEYWORDS | COUNT_KEYWORDS | {"pattern", "required"}
STRUCTURE_KEYWORDS = frozenset({"properties", "items", "prefixItems"})  # They imply a type.
COMBINATOR_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
# xgrammar enforces a keyword of each first set, and then ignores those of the second.
CONFLICTING_KEYWORDS = (
    (COMBINATOR_KEYWORDS, TYPED_KEYWORDS | STRUCTURE_KEYWORDS),
    (frozenset({"pattern", "format"}), LENGTH_KEYWORDS),
    (frozenset({"format"}), frozenset({"pattern"})),
    (BOUND_KEYWORDS, frozenset({"multipleOf"})),
)
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMA_KEYWORDS = (
    *("allOf", "anyOf", "oneOf", "items", "prefixItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)


def check_schema_keywords(source: GrammarSource) -> None:
    """Raise a ValueError that names a keyword. xgrammar must have parsed `source` already."""
    if source.kind not in ("json_schema", "structural_tag"):
        return
    try:
        document = json.loads(source.text)
        pending = [document] if source.kind == "json_schema" else list(_find_schemas(document))
    except RecursionError:
        raise ValueError("it is too complex: its JSON is nested too deeply") from None
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict):
            unenforced = _describe_unenforced_keyword(schema)
            if unenforced is not None:
                raise ValueError(f"xgrammar does not enforce {unenforced}")
            pending += [schema.get(keyword) for keyword in SUBSCHEMA_KEYWORDS]
            for keyword in SCHEMA_MAP_KEYWORDS:
                if isinstance(schema.get(keyword), dict):
                    pending += schema[keyword].values()


def _find_schemas(node: Any) -> Iterator[Any]:
    """Yield the schemas in a structural tag, whose legacy form has them under `schema`."""
    if isinstance(node, list):
        for item in node:
            yield from _find_schemas(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in ("json_schema", "schema"):
                yield value
            else:
                yield from _find_schemas(value)


def _describe_unenforced_keyword(schema: dict[str, Any]) -> str | None:
    keywords = schema.keys()
    if keywords & IGNORED_KEYWORDS:
        return f"`{min(keywords & IGNORED_KEYWORDS)}`"
    if schema.get("uniqueItems"):
        return "`uniqueItems`"
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1:
        return "`allOf` with several schemas"
    if not str(schema.get("$ref", "#")).startswith("#"):
        return "a `$ref` to another document"
    if "multipleOf" in keywords and schema.get("type") != "integer":
        return '`multipleOf` without the `type` "integer"'
    for enforced, ignored in CONFLICTING_KEYWORDS:
        if keywords & enforced and keywords & ignored:
            return f"`{min(keywords & ignored)}` beside `{min(keywords & enforced)}`"
    if keywords & TYPED_KEYWORDS and not keywords & (STRUCTURE_KEYWORDS | {"type"}):
        return f"`{min(keywords & TYPED_KEYWORDS)}` without a `type`"
    return None

import pytest

from rollout.engine.request import parse_sampling_params
from rollout.grammars.schema_keywords import check_schema_keywords

INTEGER = {"type": "integer"}


def check_params(**params):
    check_schema_keywords(parse_sampling_params(params).grammar_source)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"not": INTEGER}, "`not`"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "`uniqueItems`"),
        ({"allOf": [INTEGER, {"minimum": 1}]}, "`allOf` with several"),
        ({"$ref": "other.json"}, "another document"),
        ({"anyOf": [INTEGER], "minimum": 1}, "`minimum` beside `anyOf`"),
        ({"type": "string", "pattern": "a+", "maxLength": 3}, "`maxLength` beside `pattern`"),
        ({"type": "number", "multipleOf": 0.5}, "`multipleOf`"),
        ({"minimum": 1}, "`minimum` without a `type`"),
    ],
)
def test_unenforced_keyword_is_named_at_any_depth(schema, message):
    nested = {"properties": {"a": {"anyOf": [{"items": schema}]}}}
    tag = {"format": {"elements": [{"type": "json_schema", "json_schema": nested}]}}
    for params in ({"json_schema": nested}, {"structural_tag": tag}):
        with pytest.raises(ValueError, match=message):
            check_params(**params)


def test_property_names_and_values_are_not_keywords():
    properties = {
        "not": INTEGER | {"minimum": 1},
        "if": {"$ref": "#/$defs/a", "default": {"not": 1}},
    }
    schema = {"properties": properties, "required": ["not"], "$defs": {"a": {"enum": [{"if": 1}]}}}
    assert (
        check_schema_keywords(parse_sampling_params({"json_schema": schema}).grammar_source) is None
    )

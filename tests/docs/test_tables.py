"""Compares the manual's tables with the code that they describe."""

import ast
import inspect
import re
from dataclasses import fields
from typing import get_args

import pytest
from msgspec import NODEFAULT, structs

from rollout import Engine, RolloutBatch
from rollout.engine.config import EngineConfig
from rollout.engine.models.registry import MODEL_FAMILIES
from rollout.engine.request import LogprobKind, SamplingParams
from rollout.engine.vllm_names import ENGINE_OPTION_EQUIVALENTS, SAMPLING_KEY_EQUIVALENTS
from rollout.server.app import create_app
from rollout.server.config import ServerConfig
from tests.utils.markdown import DOCS_DIRECTORY, PROJECT_ROOT, find_code_spans, read_table_rows

REFERENCE_PAGE = DOCS_DIRECTORY / "reference.md"


def read_first_column(page, header):
    return {name for row in read_table_rows(page, header) for name in find_code_spans(row[0])}


def read_documented_defaults(header):
    defaults = {}
    for name_cell, default_cell, _ in read_table_rows(REFERENCE_PAGE, header):
        values = [NODEFAULT]
        if default_cell != "required":
            values = map(ast.literal_eval, find_code_spans(default_cell))
        defaults.update(zip(find_code_spans(name_cell), values, strict=True))
    return defaults


def get_struct_defaults(struct_type):
    return {
        field.name: field.default if field.default_factory is NODEFAULT else field.default_factory()
        for field in structs.fields(struct_type)
    }


def read_source_strings():
    """Return the package's string literals, including the source of its f-strings."""
    strings = []
    for directory in ("engine", "kernels", "rollout", "weight_sync"):
        for path in (PROJECT_ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.JoinedStr):
                    strings.append(ast.unparse(node))
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    strings.append(node.value)
    return strings


@pytest.mark.parametrize(
    ("header", "struct_type"), [("Option", EngineConfig), ("Key", SamplingParams)]
)
def test_reference_lists_every_field_with_its_default(header, struct_type):
    assert read_documented_defaults(header) == get_struct_defaults(struct_type)


def test_reference_lists_every_public_method():
    methods = inspect.getmembers(Engine, inspect.isfunction)
    expected = {name for name, _ in methods if not name.startswith("_")}
    assert read_first_column(REFERENCE_PAGE, "Method") == expected


def test_reference_lists_every_route(engine):
    app = create_app(engine, ServerConfig(served_model_name="default"))
    assert read_first_column(REFERENCE_PAGE, "Route") == {route.path for route in app.routes}


def test_reference_lists_every_logprob_kind():
    expected = {f'"{kind}"' for kind in get_args(LogprobKind)}
    assert read_first_column(REFERENCE_PAGE, "`logprobs=`") == expected


def test_documented_batch_fields_exist():
    batch_attributes = {*dir(RolloutBatch), *(field.name for field in fields(RolloutBatch))}
    assert read_first_column(REFERENCE_PAGE, "`RolloutBatch` field") <= batch_attributes


@pytest.mark.parametrize(
    ("header", "equivalents"),
    [("vLLM option", ENGINE_OPTION_EQUIVALENTS), ("vLLM sampling key", SAMPLING_KEY_EQUIVALENTS)],
)
def test_migration_page_lists_the_equivalents_that_errors_give(header, equivalents):
    rows = read_table_rows(DOCS_DIRECTORY / "migration.md", header)
    assert {name.strip("`"): equivalent for name, equivalent in rows} == equivalents
    known_names = {
        *EngineConfig.__struct_fields__,
        *SamplingParams.__struct_fields__,
        *inspect.signature(Engine.generate).parameters,
        *dir(Engine),
    }
    assert set(find_code_spans(" ".join(equivalents.values()))) <= known_names


def test_models_page_lists_every_family():
    assert read_first_column(DOCS_DIRECTORY / "models.md", "`model_type`") == set(MODEL_FAMILIES)


def test_troubleshooting_messages_occur_in_the_source():
    source_text = "\n".join(read_source_strings())
    for message in read_first_column(DOCS_DIRECTORY / "troubleshooting.md", "Message"):
        pattern = ".*".join(map(re.escape, message.split(" ... ")))
        assert re.search(pattern, source_text), message

"""A vLLM option name raises an error that names this engine's equivalent."""

import re

import pytest

from rollout import Engine
from rollout.engine.config import EngineConfig
from rollout.engine.request import SamplingParams
from rollout.engine.vllm_names import ENGINE_OPTION_EQUIVALENTS, SAMPLING_KEY_EQUIVALENTS


def test_engine_option_names_its_equivalent():
    for name, equivalent in ENGINE_OPTION_EQUIVALENTS.items():
        assert name not in EngineConfig.__struct_fields__
        with pytest.raises(ValueError, match=re.escape(f"`{name}`, use {equivalent}")):
            Engine(**{name: "value"})


def test_sampling_key_names_its_equivalent(engine):
    for name, equivalent in SAMPLING_KEY_EQUIVALENTS.items():
        assert name not in SamplingParams.__struct_fields__
        message = re.escape(f"`{name}`, use {equivalent}")
        with pytest.raises(ValueError, match=message):
            engine.rollout([1], **{name: 1})
        with pytest.raises(ValueError, match=message):
            engine.generate("text", {name: 1})


def test_one_error_names_all_set_options(make_engine):
    with pytest.raises(ValueError, match=r"`tp_size`.*`context_length`$"):
        make_engine(tensor_parallel_size=1, max_model_len=64, seed=None)

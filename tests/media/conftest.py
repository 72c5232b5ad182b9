"""One tiny Qwen3-VL model and engine for the tests that do not change its weights."""

from importlib.util import find_spec

import pytest

from rollout import Engine
from tests.utils.models import SMALL_ENGINE_OPTIONS
from tests.utils.vision_models import make_tiny_vision_model, save_vision_checkpoint

if find_spec("torchvision") is None:
    collect_ignore_glob = ["test_*.py"]  # `./run vision` runs them.


@pytest.fixture(scope="session")
def vision_policy():
    return make_tiny_vision_model()


@pytest.fixture(scope="session")
def vision_checkpoint(vision_policy, tmp_path_factory):
    return save_vision_checkpoint(vision_policy, tmp_path_factory.mktemp("vision_checkpoint"))


@pytest.fixture(scope="session")
def vision_engine(vision_checkpoint):
    with Engine(vision_checkpoint, **SMALL_ENGINE_OPTIONS, page_size=4) as engine:
        yield engine

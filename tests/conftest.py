"""Fixtures that all test packages share."""

from contextlib import ExitStack

import pytest
import torch

pytest.register_assert_rewrite("tests.utils.assertions")

from rollout import Engine  # noqa: E402
from tests.utils.models import (  # noqa: E402
    SMALL_ENGINE_OPTIONS,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.stepping import start_async_client  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def policy():
    """The model in `checkpoint`. Tests share its shape, since a new shape compiles GPU kernels."""
    return make_tiny_model()


@pytest.fixture(scope="session")
def other_policy():
    """A model with the shape of `policy` and unrelated weights."""
    return make_tiny_model(seed=1)


@pytest.fixture(scope="session")
def checkpoint(policy, tmp_path_factory):
    return save_checkpoint(policy, tmp_path_factory.mktemp("checkpoint"), make_tiny_tokenizer())


@pytest.fixture
def make_engine(checkpoint):
    """A factory of small fp32 engines, on the CPU by default, which shut down after the test."""
    with ExitStack() as exit_stack:

        def start_engine(path=checkpoint, **options):
            return exit_stack.enter_context(Engine(path, **(SMALL_ENGINE_OPTIONS | options)))

        yield start_engine


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def device_engine(make_engine, device):
    return make_engine(device=device)


@pytest.fixture(scope="session")
def shared_workers(checkpoint):
    """Buckets are smaller than the largest weights, so every update splits some weights."""
    with Engine(
        checkpoint, **SMALL_ENGINE_OPTIONS, tp_size=2, weight_bucket_bytes=100_000
    ) as engine:
        yield engine


@pytest.fixture
def two_workers(shared_workers, policy):
    """The session's engine with two workers, reset to `policy`. Workers take seconds to start."""
    shared_workers.release_memory_occupation()
    shared_workers.resume_memory_occupation()
    shared_workers.update_weights_from_tensor(policy)
    shared_workers.resume_memory_occupation()
    return shared_workers


@pytest.fixture
def submit_request():
    with start_async_client() as submit:
        yield submit

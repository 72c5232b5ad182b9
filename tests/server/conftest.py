import pytest

from rollout import Engine
from tests.utils.http_server import (
    MAX_BODY_BYTES,
    TIMEOUT_SECONDS,
    count_unfinished_samples,
    start_http_server,
)
from tests.utils.models import SMALL_ENGINE_OPTIONS, save_checkpoint
from tests.utils.processes import wait_until
from tests.utils.tool_calling import load_scripted_replies, make_tool_tokenizer, start_openai_client


@pytest.fixture(scope="package")
def shared_engine(checkpoint):
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="package")
def shared_client(shared_engine):
    with start_http_server(shared_engine, max_body_bytes=MAX_BODY_BYTES) as client:
        yield client


@pytest.fixture
def served_engine(shared_engine, policy):
    """The engine behind `http`. At the start of each test, it is idle and has `policy` loaded."""
    shared_engine.abort_request(abort_all=True)
    shared_engine.resume_memory_occupation()
    shared_engine.update_weights_from_tensor(policy)
    shared_engine.continue_generation()
    assert wait_until(lambda: count_unfinished_samples(shared_engine) == 0, TIMEOUT_SECONDS)
    return shared_engine


@pytest.fixture
def http(shared_client, served_engine):
    """An httpx client for the server that the tests share."""
    return shared_client


@pytest.fixture(scope="package")
def tool_checkpoint(policy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tool_checkpoint")
    return save_checkpoint(policy, directory, make_tool_tokenizer())


@pytest.fixture
def scripted_engine(make_engine, tool_checkpoint):
    """Like `tool_engine`, for a test that changes the chat template."""
    engine = make_engine(tool_checkpoint)
    load_scripted_replies(engine)
    return engine


@pytest.fixture(scope="package")
def tool_engine(tool_checkpoint):
    """The engine behind `tool_client`, with the replies of `tests.utils.tool_calling`."""
    with Engine(tool_checkpoint, **SMALL_ENGINE_OPTIONS) as engine:
        load_scripted_replies(engine)
        yield engine


@pytest.fixture(scope="package")
def tool_client(tool_engine):
    with start_openai_client(tool_engine) as client:
        yield client

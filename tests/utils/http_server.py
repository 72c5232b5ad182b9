"""Runs a real HTTP server on a thread, and sends requests to it."""

import json
import threading
from contextlib import contextmanager

import httpx
import torch

from rollout.server.config import ServerConfig
from rollout.server.http_server import HttpServer, open_listening_socket
from tests.utils.models import VOCAB_LIMIT

TIMEOUT_SECONDS = 60
SERVED_MODEL_NAME = "tiny"
MAX_BODY_BYTES = 100_000  # of the server behind the `http` fixture
PROMPT_IDS = [5, 6, 7]
GREEDY_REQUEST = {
    "input_ids": PROMPT_IDS,
    "sampling_params": {"temperature": 0, "max_new_tokens": 8},
    "return_logprob": True,
}
# These samples take much longer than any test waits.
LONG_RUNNING_PARAMS = {"max_new_tokens": None, "ignore_eos": True, "n": 60}


@contextmanager
def start_http_server(engine, **config_values):
    """Serve `engine` on a free loopback port, and yield a client for it."""
    config = ServerConfig(served_model_name=SERVED_MODEL_NAME, **config_values)
    with open_listening_socket(config, port=0) as listening_socket:
        url = f"http://127.0.0.1:{listening_socket.getsockname()[1]}"
        server = HttpServer(engine, config)
        thread = threading.Thread(target=server.run, args=([listening_socket],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def post_json(client, path, **body):
    """Assert status 200, and return the decoded response body, if there is one."""
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json() if response.content else None


def parse_events(response):
    """Return the decoded server-sent events before `[DONE]`."""
    assert response.headers["content-type"] == "text/event-stream"
    events = [event.removeprefix("data: ") for event in response.text.split("\n\n")]
    assert events[-2:] == ["[DONE]", ""]
    return [json.loads(event) for event in events[:-2]]


def count_unfinished_samples(engine):
    load = engine.load()
    return load.running + load.waiting


def compute_response_logits(model, result):
    """Return `model`'s logits at each output position of a /generate result for `PROMPT_IDS`."""
    logits = model(torch.tensor([PROMPT_IDS + result["output_ids"]])).logits
    return logits[0, len(PROMPT_IDS) - 1 : -1, :VOCAB_LIMIT]

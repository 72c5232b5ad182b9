"""Startup and shutdown of the server process."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from rollout.cli.main import main
from tests.utils.cli import SMALL_ENGINE_FLAGS
from tests.utils.http_server import LONG_RUNNING_PARAMS, TIMEOUT_SECONDS
from tests.utils.processes import (
    get_listening_addresses,
    is_running,
    read_line,
    start_python,
    wait_until,
)

STARTUP_TIMEOUT_SECONDS = 300
IPV4_LOOPBACK = "0100007F"  # as in /proc/net/tcp


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "needs --api-key"),
        (["--port", "0", "--pp-size", "2"], "pp_size"),
    ],
)
def test_invalid_flags_fail_before_model_loads(capsys, monkeypatch, flags, expected_message):
    monkeypatch.delenv("ROLLOUT_API_KEY", raising=False)
    assert main(["serve", "--model-path", "/missing", *flags]) == 1
    assert expected_message in capsys.readouterr().err


def test_port_in_use_fails_before_model_loads(http, capsys):
    assert main(["serve", "--model-path", "/missing", "--port", str(http.base_url.port)]) == 1
    assert "in use" in capsys.readouterr().err


@pytest.mark.slow
def test_sigterm_aborts_requests_and_stops_worker(checkpoint):
    flags = ["--model-path", checkpoint, "--port", "0", "--enable-memory-saver"]
    flags += SMALL_ENGINE_FLAGS
    with start_python("-m", "rollout", "serve", *flags, ROLLOUT_API_KEY="secret") as server:
        url = read_line(server, STARTUP_TIMEOUT_SECONDS).split()[-1]
        (worker,) = psutil.Process(server.pid).children()
        addresses = get_listening_addresses(server.pid) | get_listening_addresses(worker.pid)
        assert addresses == {IPV4_LOOPBACK}

        with (
            httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as http,
            ThreadPoolExecutor() as thread_pool,
        ):
            assert http.get("/server_info").status_code == 401
            http.headers["authorization"] = "Bearer secret"
            assert http.get("/server_info").json()["enable_memory_saver"] is True

            def has_generated_tokens():
                (load,) = http.get("/v1/loads").json()["loads"]
                return load["kv_tokens"] > 20 * LONG_RUNNING_PARAMS["n"]

            body = {"text": "a", "sampling_params": LONG_RUNNING_PARAMS}
            response_future = thread_pool.submit(http.post, "/generate", json=body)
            assert wait_until(has_generated_tokens, TIMEOUT_SECONDS)
            server.send_signal(signal.SIGTERM)
            results = response_future.result().json()

        assert any(
            result["meta_info"]["finish_reason"]["type"] == "abort" and result["output_ids"]
            for result in results
        )
        assert server.wait(TIMEOUT_SECONDS) == 0
        assert not is_running(worker.pid)

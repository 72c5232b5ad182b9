"""The health routes, for a busy engine and for a failed one."""

import os
import queue
import signal

from rollout.server import health_routes
from tests.utils.http_server import TIMEOUT_SECONDS, start_http_server
from tests.utils.processes import wait_until


def test_busy_engine_gives_result_of_previous_check(served_engine, monkeypatch):
    errors = queue.SimpleQueue()

    def wait_for_result():
        error = errors.get(timeout=TIMEOUT_SECONDS)
        if error is not None:
            raise error

    monkeypatch.setattr(served_engine, "check_health", wait_for_result)
    monkeypatch.setattr(health_routes, "MAX_WAIT_SECONDS", 0.01)
    with start_http_server(served_engine) as http:
        assert http.get("/health").status_code == 200

        errors.put(RuntimeError("the update timed out"))
        assert wait_until(lambda: http.get("/health").status_code == 503, TIMEOUT_SECONDS)
        response = http.get("/health_generate")
        assert response.status_code == 503
        assert "the update timed out" in response.text

        errors.put(None)
        assert wait_until(lambda: http.get("/health").status_code == 200, TIMEOUT_SECONDS)
        errors.put(None)  # ends the check that the last request may have started


def test_worker_exit_returns_503(make_engine):
    engine = make_engine(placement="workers")
    with start_http_server(engine) as http:
        os.kill(engine.worker_pids[0], signal.SIGKILL)
        assert http.get("/health").status_code == 503
        for stream in (False, True):
            response = http.post("/generate", json={"text": "a", "stream": stream})
            assert response.status_code == 503
            assert "rank 0" in response.text

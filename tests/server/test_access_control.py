"""API keys, other users of the machine, and requests from web pages."""

import asyncio
import os
import socket
from ipaddress import ip_network

import httpx
import pytest
from starlette.responses import Response

from rollout.server import peer_uid
from rollout.server.access_control import AccessControlMiddleware
from rollout.server.config import ServerConfig
from rollout.server.control_routes import ControlRoutes
from rollout.server.vllm_control_routes import VllmControlRoutes
from tests.utils.http_server import GREEDY_REQUEST, post_json, start_http_server

BROWSER_HEADERS = {"user-agent": "Mozilla/5.0"}
JSON_HEADERS = {"content-type": "application/json"}
FORM_HEADERS = {"content-type": "application/x-www-form-urlencoded"}
READ_ONLY_CONTROL_PATHS = {
    "/server_info",
    "/get_server_info",
    "/model_info",
    "/get_model_info",
    "/get_weight_version",
    "/v1/loads",
}


@pytest.mark.parametrize(
    ("method", "path", "headers", "content", "status_code"),
    [
        ("POST", "/pause_generation", JSON_HEADERS | {"origin": "http://page.example"}, "{}", 403),
        ("POST", "/pause_generation", {"origin": "null"}, "", 403),
        ("POST", "/pause_generation", {"content-type": "text/plain"}, "{}", 415),
        ("POST", "/pause_generation", {}, "{}", 415),
        ("POST", "/pause_generation", BROWSER_HEADERS | FORM_HEADERS, "", 403),
        ("OPTIONS", "/pause_generation", {"origin": "http://localhost:8888"}, "", 403),
        ("GET", "/flush_cache", {"sec-fetch-site": "cross-site"}, "", 403),
        ("GET", "/flush_cache", BROWSER_HEADERS, "", 403),
        ("HEAD", "/flush%5Fcache", BROWSER_HEADERS, "", 403),
        ("GET", "/server_info", {"host": "page.example:30000"}, "", 403),
        ("GET", "/server_info", {"host": "127.0.0.1.page.example"}, "", 403),
        ("GET", "/pause_generation", {}, "", 405),
        # A URL that the user typed into the address bar.
        (
            "GET",
            "/metrics",
            BROWSER_HEADERS | {"sec-fetch-site": "none", "host": "localhost:1"},
            "",
            200,
        ),
        ("POST", "/flush_cache", {"host": "[::1]:30000"}, "", 200),
    ],
)
def test_request_from_web_page_is_rejected(
    http, served_engine, method, path, headers, content, status_code
):
    response = http.request(method, path, headers=headers, content=content)
    assert response.status_code == status_code
    assert "access-control-allow-origin" not in response.headers
    assert not served_engine.load().paused


def test_api_key_is_required_except_for_health(served_engine):
    invalid_headers = [{}, {"authorization": "Bearer secre"}, {"authorization": b"Bearer \xff"}]
    with start_http_server(served_engine, api_key="secret") as http:
        for headers in invalid_headers:
            for path in ("/server_info", "/metrics", "/flush_cache", "/v1/models"):
                assert http.get(path, headers=headers).status_code == 401
        assert http.get("/health").status_code == 200

        valid_headers = {"authorization": "Bearer secret", "host": "node-7:30000"}
        response = http.get("/server_info", headers=valid_headers)
        assert response.status_code == 200
        assert "secret" not in response.text


@pytest.fixture
def other_server_uid(served_engine, monkeypatch):
    """Servers that start from now on belong to another user than the test's clients."""
    uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    return uid


def test_other_user_without_api_key_can_only_generate_and_read(served_engine, other_server_uid):
    routes = ControlRoutes(served_engine, ServerConfig(served_model_name="")).get_routes()
    with start_http_server(served_engine) as http:
        for route in routes:
            for method in route.methods:
                response = http.request(method, route.path)
                if route.path in READ_ONLY_CONTROL_PATHS:
                    assert response.status_code == 200
                else:
                    assert response.status_code == 403
                    assert f"uid {other_server_uid}" in response.json()["message"]
        assert post_json(http, "/generate", **GREEDY_REQUEST)["output_ids"]
        assert post_json(http, "/v1/completions", prompt="a")["choices"]
        for path in ("/health", "/health_generate", "/metrics", "/v1/models"):
            assert http.get(path).status_code == 200


def test_other_user_with_api_key_can_change_state(served_engine, other_server_uid):
    with start_http_server(served_engine, api_key="secret") as http:
        response = http.post("/pause_generation", headers={"authorization": "Bearer secret"})
    assert response.status_code == 200
    assert served_engine.load().paused


def test_unknown_peer_uid_is_rejected(http, monkeypatch, tmp_path):
    monkeypatch.setattr(peer_uid, "IPV4_TABLE_PATH", tmp_path / "missing")
    response = http.post("/pause_generation")
    assert response.status_code == 403
    assert "uid is unknown" in response.text


def test_other_user_without_api_key_cannot_call_vllm_control_routes(
    served_engine, other_server_uid
):
    with start_http_server(served_engine) as http:
        for route in VllmControlRoutes(served_engine).get_routes():
            (method,) = route.methods
            expected_status_code = 200 if method == "GET" else 403
            assert http.request(method, route.path).status_code == expected_status_code
        assert post_json(http, "/tokenize", prompt="a")["tokens"]


def test_allowed_client_needs_no_api_key(served_engine):
    allowed_clients = (ip_network("127.0.0.2"),)
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with (
        start_http_server(served_engine, api_key="secret", allowed_clients=allowed_clients) as http,
        httpx.Client(base_url=http.base_url, transport=transport, trust_env=False) as allowed_http,
    ):
        assert http.post("/pause", headers={"x-forwarded-for": "127.0.0.2"}).status_code == 401
        assert allowed_http.post("/pause").status_code == 200
    assert served_engine.is_paused


@pytest.mark.parametrize(
    ("client_host", "path", "headers", "status_code"),
    [
        ("192.0.2.1", "/pause", {}, 200),
        ("192.0.2.1", "/pause", {"host": "198.51.100.7:30000"}, 200),
        ("192.0.2.1", "/pause", {"host": socket.gethostname()}, 200),
        ("192.0.2.1", "/pause", {"host": "page.example"}, 403),
        ("192.0.2.1", "/pause", {"origin": "http://page.example"}, 403),
        ("192.0.2.9", "/pause", {}, 403),
        ("192.0.2.9", "/generate", {}, 403),
        ("2001:db8::1", "/generate", {}, 403),
        ("192.0.2.9", "/health", {"host": "198.51.100.7:30000"}, 200),
        ("127.0.0.1", "/generate", {}, 200),
    ],
)
def test_without_api_key_only_allowed_and_loopback_clients_are_served(
    client_host, path, headers, status_code
):
    config = ServerConfig(served_model_name="", allowed_clients=(ip_network("192.0.2.0/30"),))
    app = AccessControlMiddleware(Response(), config, public_paths={"/generate", "/health"})
    # This transport calls the application in this process, with a simulated peer address.
    transport = httpx.ASGITransport(app, client=(client_host, 1))
    client = httpx.AsyncClient(base_url="http://localhost", transport=transport, trust_env=False)
    assert asyncio.run(client.post(path, headers=headers)).status_code == status_code

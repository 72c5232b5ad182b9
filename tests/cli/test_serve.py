"""The arguments of `rollout serve`."""

from contextlib import nullcontext
from ipaddress import ip_network

import pytest

import rollout
from rollout.cli.main import main
from rollout.server import http_server


@pytest.mark.parametrize("model_arguments", [["org/name"], ["--model-path", "org/name"]])
def test_arguments_reach_the_engine_and_the_server(monkeypatch, model_arguments):
    calls = []
    monkeypatch.setattr(rollout, "Engine", lambda **options: nullcontext(options))
    monkeypatch.setattr(http_server, "run_server", lambda *arguments: calls.append(arguments))
    flags = "--port 0 --allow-client 192.0.2.1 --allow-client 2001:db8::/64 --return-sampling-mask"
    assert main(["serve", *model_arguments, *flags.split()]) == 0

    ((engine_options, config, _),) = calls
    assert engine_options == {"model_path": "org/name", "placement": "workers"}
    assert config.served_model_name == "org/name"
    assert config.allowed_clients == (ip_network("192.0.2.1"), ip_network("2001:db8::/64"))
    assert config.return_sampling_mask


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "either MODEL or --model-path"),
        ("a --model-path b", "either MODEL or --model-path"),
        ("a --allow-client trainer", "expected an IP address"),
        ("a --allow-client 0.0.0.0/0", "every address"),
    ],
)
def test_invalid_arguments_are_rejected(capsys, arguments, expected_message):
    with pytest.raises(SystemExit):
        main(["serve", *arguments.split()])
    assert expected_message in capsys.readouterr().err

"""Subcommand dispatch and flags."""

import sys
import types

import pytest

from rollout.cli.flags import SubcommandParser, format_flag, get_struct_arguments
from rollout.cli.main import main
from rollout.engine.config import EngineConfig, parse_engine_config
from tests.utils.processes import start_python

PRINT_HELP_PROGRAM = """
import atexit, runpy, sys
atexit.register(lambda: print("torch" in sys.modules))
runpy.run_module("rollout", run_name="__main__")
"""


def test_every_engine_option_has_a_flag():
    parser = SubcommandParser("test", None)
    parser.add_engine_flags()
    command_line = (
        "--model m --tp 2 --gpu-ids 1 3 --page-size 32 --trust-remote-code "
        '--json-model-override-args {"a":1}'
    )
    options = get_struct_arguments(parser.parse_args(command_line.split()), EngineConfig)
    assert parse_engine_config(options) == EngineConfig(
        model_path="m",
        tp_size=2,
        gpu_ids=(1, 3),
        page_size=32,
        trust_remote_code=True,
        json_model_override_args={"a": 1},
    )
    help_text = parser.format_help()
    assert all(format_flag(name) in help_text for name in EngineConfig.__struct_fields__)


@pytest.mark.parametrize("command", ["serve", "generate", "train-draft", "tune"])
def test_help_describes_every_flag(monkeypatch, command):
    actions = []
    monkeypatch.setattr(
        SubcommandParser, "print_help", lambda parser: actions.extend(parser._actions)
    )
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert actions
    undescribed_names = [
        action.dest
        for action in actions
        if not (action.help or "").partition("(default:")[0].strip()
    ]
    assert not undescribed_names


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("serve m --max-model-len 512", "`--max-model-len`, use `--context-length`"),
        ("serve --gpu-memory-utilization=0.5 m", "use `--mem-fraction-static`"),
        ("serve m --enforce-eager", "`--enforce-eager`, use no option"),
        ("generate a b --model m --max-tokens 8", "`--max-tokens`, use `--max-new-tokens`"),
        ("generate a b --model m --seed 1", "`--seed`, use `--random-seed`"),
    ],
)
def test_vllm_flag_error_names_its_equivalent(capsys, command_line, expected_message):
    with pytest.raises(SystemExit):
        main(command_line.split())
    assert expected_message in capsys.readouterr().err


def test_help_does_not_import_torch():
    with start_python("-c", PRINT_HELP_PROGRAM, "--help") as child:
        output = child.stdout.read()
    assert "train-draft" in output
    assert output.endswith("False\n")


def test_openrlhf_receives_arguments_unchanged(monkeypatch):
    received_arguments = []

    def launch(argv):
        received_arguments.append(argv)
        return 7

    launcher = types.SimpleNamespace(main=launch)
    monkeypatch.setitem(sys.modules, "rollout.trainers.openrlhf.launch", launcher)
    assert main(["openrlhf", "--help", "--", "-x", "1"]) == 7
    assert received_arguments == [["--help", "--", "-x", "1"]]

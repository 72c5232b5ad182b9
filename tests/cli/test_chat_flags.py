"""The chat flags of `rollout serve`."""

from argparse import ArgumentParser

import pytest

from rollout.cli.chat_flags import add_chat_flags

TEMPLATE = "{{ messages[0].content }}\n"


def parse_flags(*argv):
    parser = ArgumentParser()
    add_chat_flags(parser)
    return parser.parse_args(argv)


def test_chat_template_is_file_or_literal(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(TEMPLATE)
    for value in (str(path), TEMPLATE):
        assert parse_flags("--chat-template", value).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--chat-template", "cannot read the template file 'unknown'"),
        ("--tool-call-parser", "hermes"),
        ("--reasoning-parser", "qwen3"),
    ],
)
def test_unknown_value_is_rejected(flag, expected_message, capsys):
    with pytest.raises(SystemExit):
        parse_flags("--enable-auto-tool-choice", flag, "unknown")
    assert expected_message in capsys.readouterr().err

import pytest

from rollout.cli.main import main
from tests.utils.cli import SMALL_ENGINE_FLAGS


@pytest.fixture
def run_command(checkpoint, tmp_path, monkeypatch):
    """Runs a subcommand on the tiny model in `tmp_path`, and returns its exit code."""
    monkeypatch.chdir(tmp_path)
    flags = ["--model-path", str(checkpoint), *SMALL_ENGINE_FLAGS, "--max-new-tokens", "6"]
    return lambda command, *arguments: main([command, *flags, *arguments])

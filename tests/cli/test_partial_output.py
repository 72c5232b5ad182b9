"""Interrupting and resuming `rollout generate`."""

import os
import signal

import pytest

from rollout import Engine
from rollout.cli.partial_output import PartialOutput
from tests.utils.cli import read_json_lines, write_json_lines
from tests.utils.models import make_random_prompts, save_checkpoint

PROMPT_COUNT = 12
COMMAND = ["generate", "in.jsonl", "out.jsonl", "--n", "2", "--batch-size", "10"]


@pytest.fixture(autouse=True)
def prompts_path(tmp_path):
    prompts = make_random_prompts(*[4] * PROMPT_COUNT)
    write_json_lines(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    return tmp_path / "in.jsonl"


@pytest.fixture
def partial_path(tmp_path):
    return tmp_path / "out.jsonl.partial"


@pytest.fixture
def run_with_hook(run_command, monkeypatch):
    """Runs `COMMAND`, and calls `hook` when `group_count` groups have been saved."""
    append_group = PartialOutput.append_group

    def run_generate(hook, group_count, *flags):
        def append_group_and_call_hook(partial_output, group):
            append_group(partial_output, group)
            if partial_output.group_count == group_count:
                hook()

        with monkeypatch.context() as patch:
            patch.setattr(PartialOutput, "append_group", append_group_and_call_hook)
            return run_command(*COMMAND, *flags)

    return run_generate


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def raise_runtime_error():
    raise RuntimeError("out of memory")


def assert_same_rows(rows, expected_rows):
    assert rows == [
        row | {"logprobs": pytest.approx(row["logprobs"], abs=1e-4)} for row in expected_rows
    ]


def test_interruption_before_first_sample_leaves_no_file(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "rollout", lambda *arguments, **keywords: send_sigterm())
    assert run_command(*COMMAND) == 130
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.parametrize(
    ("stop_run", "exit_code", "flags"),
    [(send_sigterm, 130, []), (raise_runtime_error, 1, ["--sampling-seed", "3"])],
)
def test_resumed_run_equals_uninterrupted_run(
    run_command, run_with_hook, tmp_path, partial_path, capsys, stop_run, exit_code, flags
):
    assert run_command("generate", "in.jsonl", "expected.jsonl", "--n", "2", *flags) == 0
    expected_rows = read_json_lines(tmp_path / "expected.jsonl")

    # The seventh group is in the middle of the second batch.
    assert run_with_hook(stop_run, 7, *flags) == exit_code
    assert "7 of 12 prompts" in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()
    _, *saved_groups = read_json_lines(partial_path)
    saved_indices = {group["prompt_index"] for group in saved_groups}
    with partial_path.open("ab") as file:  # SIGKILL can leave an incomplete line
        file.write(b'{"prompt_index":11,"prompt_ids":[1,')

    memory_flags = ["--max-total-tokens", "2048", "--host-kv-cache-bytes", "0"]
    assert run_command(*COMMAND, *flags, "--batch-size", "6", *memory_flags) == 0
    assert_same_rows(read_json_lines(tmp_path / "out.jsonl"), expected_rows)
    missing_rows = [row for row in expected_rows if row["prompt_index"] not in saved_indices]
    token_count = sum(len(row["response_ids"]) for row in missing_rows)
    assert f": {token_count} tokens" in capsys.readouterr().err
    assert not partial_path.exists()


def test_run_with_other_inputs_does_not_resume(
    run_command, run_with_hook, policy, other_policy, tmp_path, prompts_path, partial_path, capsys
):
    save_checkpoint(policy, tmp_path / "model")
    command = [*COMMAND, "--model-path", "model"]
    assert run_with_hook(send_sigterm, 3, "--model-path", "model") == 130
    saved_bytes = partial_path.read_bytes()

    assert run_command(*command, "--top-p", "0.5", "--random-seed", "1") == 1
    assert "differs in --top-p, --random-seed:" in capsys.readouterr().err
    save_checkpoint(other_policy, tmp_path / "model")
    write_json_lines(prompts_path, [{"prompt": [1]}] * PROMPT_COUNT)
    assert run_command(*command) == 1
    assert "differs in the prompts file, the model's weights:" in capsys.readouterr().err
    assert partial_path.read_bytes() == saved_bytes

    assert run_command(*command, "--overwrite") == 0
    rows = read_json_lines(tmp_path / "out.jsonl")
    assert [row["prompt_ids"] for row in rows] == [[1]] * (2 * PROMPT_COUNT)


def test_output_created_during_run_is_not_replaced(
    run_command, run_with_hook, tmp_path, monkeypatch, capsys
):
    output_path = tmp_path / "out.jsonl"
    assert run_with_hook(lambda: output_path.write_text("other"), 1) == 1
    assert "was created during the run" in capsys.readouterr().err
    assert output_path.read_text() == "other"

    monkeypatch.delattr(Engine, "rollout")  # every sample is saved
    assert run_command(*COMMAND, "--overwrite") == 0
    assert len(read_json_lines(output_path)) == 2 * PROMPT_COUNT


@pytest.mark.parametrize("group_count", [5, PROMPT_COUNT])  # the first batch, and all batches
def test_prompts_changed_during_run_give_no_output(
    run_with_hook, tmp_path, prompts_path, capsys, group_count
):
    def replace_prompts():
        write_json_lines(prompts_path, [{"prompt": [1]}] * PROMPT_COUNT)

    assert run_with_hook(replace_prompts, group_count) == 1
    message = capsys.readouterr().err
    assert "changed during the run" in message
    assert f"{group_count} of 12 prompts" in message
    assert not (tmp_path / "out.jsonl").exists()


def test_concurrent_run_is_rejected(run_command, tmp_path, capsys):
    with PartialOutput(tmp_path / "out.jsonl", PROMPT_COUNT):
        assert run_command(*COMMAND) == 1
    assert "another `rollout generate`" in capsys.readouterr().err


def test_unrelated_partial_file_is_not_replaced(run_command, partial_path, capsys):
    partial_path.write_text("notes\n")
    assert run_command(*COMMAND, "--overwrite") == 1
    assert "is not a partial output" in capsys.readouterr().err
    assert partial_path.read_text() == "notes\n"

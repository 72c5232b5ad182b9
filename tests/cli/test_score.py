"""`rollout score`."""

import pyarrow.parquet
import pytest

from rollout.cli.main import main
from tests.utils.assertions import assert_close, compute_next_logits
from tests.utils.cli import CHAT, SMALL_ENGINE_FLAGS, read_json_lines, write_json_lines
from tests.utils.models import VOCAB_LIMIT

VALID_RECORD = {"prompt_ids": [1], "response_ids": [2]}


@pytest.fixture
def run_score(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model-path", str(checkpoint), *SMALL_ENGINE_FLAGS]
    return lambda *arguments: main(["score", *flags, *arguments])


def test_output_of_generate_gets_the_sampled_logprobs(run_command, run_score, tmp_path):
    write_json_lines(tmp_path / "prompts.jsonl", [{"prompt": "abc"}, {"prompt": CHAT}])
    assert run_command("generate", "prompts.jsonl", "rollouts.jsonl", "--n", "2") == 0
    assert run_score("rollouts.jsonl", "scores.jsonl", "--batch-size", "3") == 0
    rows = read_json_lines(tmp_path / "scores.jsonl")
    for row in rows:
        assert_close(row.pop("score_logprobs"), row["logprobs"])
    assert rows == read_json_lines(tmp_path / "rollouts.jsonl")


def test_parquet_output_has_top_logprobs_and_entropies(run_score, engine, policy, tmp_path):
    records = [{"chat": CHAT, "answer": [5, 6, 7]}, {"chat": CHAT, "answer": []}]
    write_json_lines(tmp_path / "input.jsonl", records)
    flags = (
        "--prompt-key chat --response-key answer --column-prefix teacher_ --temperature 2 "
        "--top-logprobs-num 3 --return-entropy"
    )
    assert run_score("input.jsonl", "output.parquet", *flags.split()) == 0
    row, empty_row = pyarrow.parquet.read_table(tmp_path / "output.parquet").to_pylist()
    logits = compute_next_logits(policy, engine.tokenize(CHAT), [5, 6, 7], VOCAB_LIMIT)
    logprobs = (logits / 2).log_softmax(1)
    assert row["teacher_top_token_ids"] == logprobs.topk(3).indices.tolist()
    assert_close(row["teacher_top_logprobs"], logprobs.topk(3).values)
    assert_close(row["teacher_entropies"], -(logprobs * logprobs.exp()).sum(1))
    assert empty_row["teacher_top_logprobs"] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"response_ids": "text"}, "--response-key"),
        ({"response_ids": [1.5]}, "must be integers"),
        ({"response_ids": [VOCAB_LIMIT]}, "outside the vocabulary"),
        ({"response_ids": [1] * 512}, "513 tokens"),
        ({"score_logprobs": []}, "--column-prefix"),
    ],
)
def test_invalid_row_is_located_and_leaves_no_output(run_score, tmp_path, capsys, changes, message):
    write_json_lines(tmp_path / "input.jsonl", [VALID_RECORD, VALID_RECORD | changes])
    assert run_score("input.jsonl", "output.jsonl") == 1
    error = capsys.readouterr().err
    assert "input.jsonl:2" in error
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["input.jsonl"]


def test_existing_output_needs_overwrite(run_score, tmp_path):
    write_json_lines(tmp_path / "input.jsonl", [VALID_RECORD])
    (tmp_path / "output.jsonl").touch()
    assert run_score("input.jsonl", "output.jsonl") == 1
    assert run_score("input.jsonl", "output.jsonl", "--overwrite") == 0
    assert len(read_json_lines(tmp_path / "output.jsonl")) == 1

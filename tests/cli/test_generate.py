"""The `rollout generate` command: results, file formats and errors."""

import datetime
import decimal
import json
import math
import os

import pyarrow
import pyarrow.parquet
import pytest

from tests.utils.cli import CHAT, PROMPT_RECORDS, read_json_lines, write_json_lines
from tests.utils.models import make_tiny_model, make_tiny_tokenizer, save_checkpoint


def test_output_has_engine_rollouts_and_prompt_columns(run_command, engine, tmp_path):
    write_json_lines(tmp_path / "in.jsonl", PROMPT_RECORDS)
    flags = ["--n", "2", "--top-k", "20", "--batch-size", "4"]
    assert run_command("generate", "in.jsonl", "out.jsonl", *flags) == 0

    prompts = [record["prompt"] for record in PROMPT_RECORDS]
    batch = engine.rollout(prompts, n=2, top_k=20, max_new_tokens=6)
    rows = read_json_lines(tmp_path / "out.jsonl")
    assert len(rows) == 6
    for index, row in enumerate(rows):
        response_mask = batch.response_mask[index]
        assert row == PROMPT_RECORDS[index // 2] | {
            "prompt_index": index // 2,
            "sample_index": index % 2,
            "response": batch.texts[index],
            "finish_reason": batch.finish_reasons[index],
            "prompt_ids": batch.prompt_ids[index][batch.prompt_mask[index]].tolist(),
            "response_ids": batch.response_ids[index][response_mask].tolist(),
            "logprobs": pytest.approx(batch.logprobs[index][response_mask].tolist(), abs=1e-4),
        }
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def test_bom_crlf_and_blank_lines_do_not_change_output(run_command, tmp_path):
    write_json_lines(tmp_path / "plain.jsonl", PROMPT_RECORDS)
    windows_text = "\ufeff" + "\r\n \r\n\r\n".join(map(json.dumps, PROMPT_RECORDS))
    (tmp_path / "windows.jsonl").write_bytes(windows_text.encode())
    assert run_command("generate", "plain.jsonl", "a.jsonl") == 0
    assert run_command("generate", "windows.jsonl", "b.jsonl") == 0
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes()


def test_parquet_and_json_lines_give_equal_rows(run_command, tmp_path):
    day = datetime.date(2020, 1, 2)
    table = pyarrow.Table.from_pylist(
        [{"prompt": CHAT, "reward_model": {"ground_truth": answer}, "day": day} for answer in "12"]
    )
    table = table.append_column("small", pyarrow.array([1, None], pyarrow.int8()))
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    assert run_command("generate", "in.parquet", "out.parquet") == 0
    assert run_command("generate", "in.parquet", "out.jsonl") == 0
    output = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert output.select(table.column_names).equals(table)
    assert read_json_lines(tmp_path / "out.jsonl") == [
        row | {"day": "2020-01-02"} for row in output.to_pylist()
    ]

    # A later record may add a column, or have a float where an earlier one has an integer.
    records = [{"q": CHAT[0]["content"], "x": 1}, {"q": "b", "x": 0.5, "late": "here"}]
    write_json_lines(tmp_path / "in.jsonl", records)
    flags = ["--prompt-key", "q", "--apply-chat-template"]
    assert run_command("generate", "in.jsonl", "two.parquet", *flags) == 0
    first, second = pyarrow.parquet.read_table(tmp_path / "two.parquet").to_pylist()
    assert first["late"] is None
    assert second["late"] == "here"
    assert second["x"] == 0.5
    assert first["prompt_ids"] == output["prompt_ids"][0].as_py()


def test_parquet_columns_keep_types_and_metadata(run_command, tmp_path):
    columns = {
        "prompt": pyarrow.array(["a", "b"], pyarrow.large_string()),
        "category": pyarrow.array(["x", "y"]).dictionary_encode(),
        "amount": pyarrow.array([decimal.Decimal("1.50"), None]),
        "time": pyarrow.array([1000, 2000], pyarrow.timestamp("ns", "UTC")),
        "scores": pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "id": pyarrow.array([2**64 - 1, 0], pyarrow.uint64()),
    }
    table = pyarrow.table(columns, metadata={"features": "example"})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    assert run_command("generate", "in.parquet", "out.parquet", "--n", "2") == 0
    output = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert output.select(table.column_names).equals(table.take([0, 0, 1, 1]))
    assert output.schema.metadata == {b"features": b"example"}


@pytest.mark.parametrize("values", [[0.5, True], [[True], [0.5]], [7, "7"], [2**60, 0.5]])
def test_column_that_parquet_would_change_is_rejected(run_command, tmp_path, capsys, values):
    write_json_lines(tmp_path / "in.jsonl", [{"prompt": "a", "answer": value} for value in values])
    assert run_command("generate", "in.jsonl", "out.parquet") == 1
    assert "column 'answer'" in capsys.readouterr().err


def test_non_finite_values_become_json_null(run_command, tmp_path):
    record = {"prompt": "a", "score": math.nan, "extra": {"bounds": [-math.inf, 1.5]}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "in.parquet")
    assert run_command("generate", "in.parquet", "out.jsonl") == 0
    (row,) = read_json_lines(tmp_path / "out.jsonl")
    assert row["score"] is None
    assert row["extra"] == {"bounds": [None, 1.5]}


def test_failed_samples_are_written_and_exit_code_is_1(run_command, tmp_path, capsys):
    model = make_tiny_model()
    model.model.embed_tokens.weight[5] = math.nan
    save_checkpoint(model, tmp_path / "model")
    write_json_lines(tmp_path / "in.jsonl", [{"prompt": [5]}, {"prompt": [6]}])
    flags = ["--model-path", "model", "--n", "2", "--max-new-tokens", "1"]
    assert run_command("generate", "in.jsonl", "out.jsonl", *flags) == 1
    assert "2 of the samples failed" in capsys.readouterr().err
    rows = read_json_lines(tmp_path / "out.jsonl")
    assert [row["finish_reason"] for row in rows] == ["abort", "abort", "length", "length"]


def test_null_arguments_from_parquet_do_not_reach_template(run_command, policy, tmp_path):
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    save_checkpoint(policy, tmp_path / "model", tokenizer)
    arguments = [{"path": "notes"}, {"seconds": 5}]
    records = [
        {"prompt": [{"role": "assistant", "tool_calls": [{"function": {"arguments": values}}]}]}
        for values in arguments
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    assert run_command("generate", "in.parquet", "out.jsonl", "--model-path", "model") == 0
    rows = read_json_lines(tmp_path / "out.jsonl")
    assert [json.loads(tokenizer.decode(row["prompt_ids"])) for row in rows] == arguments


@pytest.mark.parametrize(
    ("content", "flags", "expected_message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', [], "in.jsonl:3: not JSON"),
        (b'{"prompt": "\xff"}', [], "in.jsonl:1: not JSON in UTF-8"),
        (b'["a"]', [], "in.jsonl:1: each line must be a JSON object"),
        (
            b'{"question": "a"}',
            [],
            "in.jsonl:1: no value for 'prompt' among the columns ['question']",
        ),
        (
            b'{"prompt": "a", "response": "b"}',
            [],
            "in.jsonl:1: the output would replace the column 'response'",
        ),
        (
            b'{"prompt": "a"}\n{"prompt": "' + b"a" * 600 + b'"}',
            [],
            "in.jsonl:2: the prompt has 601 tokens",
        ),
        (b'{"prompt": "a"}\n{"prompt": 3}', [], "in.jsonl:2: a prompt is"),
        (b"\n", [], "has no prompts"),
        (b'{"prompt": "a"}', ["--top-p", "2"], "top_p"),
        (b'{"prompt": "a"}', ["--tp", "0"], "tp_size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_input_prints_one_line_and_keeps_old_output(
    run_command, tmp_path, capsys, content, flags, expected_message
):
    (tmp_path / "in.jsonl").write_bytes(content)
    (tmp_path / "out.jsonl").write_text("old")
    assert run_command("generate", "in.jsonl", "out.jsonl", "--overwrite", *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert (tmp_path / "out.jsonl").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [(".csv", "prompt,answer\nHello,1\n"), (".json", json.dumps([{"prompt": "a"}], indent=2))],
)
def test_unsupported_input_format_is_named(run_command, tmp_path, capsys, suffix, text):
    (tmp_path / f"in{suffix}").write_text(text)
    assert run_command("generate", f"in{suffix}", "out.jsonl") == 1
    message = capsys.readouterr().err
    assert f"this {suffix} file" in message
    assert "JSON Lines" in message


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["link.jsonl", "--overwrite"], "is the prompts file"),
        (["old.jsonl"], "--overwrite"),
        (["pipe", "--overwrite"], "not a regular file"),
        (["missing/out.jsonl"], "does not exist"),
        (["out.parquet"], "do not fit Parquet's types"),
        (["out.csv"], "unknown output format '.csv'"),
        (["out.jsonl.gz"], "unknown output format '.gz'"),
    ],
)
def test_invalid_output_path_changes_no_file(
    run_command, tmp_path, capsys, arguments, expected_message
):
    write_json_lines(tmp_path / "in.jsonl", PROMPT_RECORDS)
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    (tmp_path / "old.jsonl").write_text("old")
    os.mkfifo(tmp_path / "pipe")
    assert run_command("generate", "in.jsonl", *arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert read_json_lines(tmp_path / "in.jsonl") == PROMPT_RECORDS
    assert (tmp_path / "old.jsonl").read_text() == "old"

"""The `rollout train-draft` command."""

import pytest

from rollout import Engine
from rollout.cli import train_draft
from tests.utils.cli import PROMPT_RECORDS, write_json_lines
from tests.utils.models import edit_json


@pytest.mark.slow
def test_saved_draft_model_is_accepted_and_protected(
    run_command, make_engine, checkpoint, tmp_path, monkeypatch, capsys
):
    write_json_lines(tmp_path / "in.jsonl", PROMPT_RECORDS)
    train_draft_model = train_draft._train_draft_model

    def train_with_extra_steps(engine, seconds):
        """A busy machine completes too few steps in the time limit."""
        train_draft_model(engine, seconds)
        for _ in range(40):
            engine.train_draft(0)

    monkeypatch.setattr(train_draft, "_train_draft_model", train_with_extra_steps)
    command = ["train-draft", "in.jsonl", "draft", "--seconds", "1"]
    assert run_command(*command, "--temperature", "0", "--ignore-eos") == 0
    engine = make_engine(
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=tmp_path / "draft",
        speculative_num_steps=2,
    )
    prompts = [record["prompt"] for record in PROMPT_RECORDS]
    batch = engine.rollout(prompts, temperature=0, max_new_tokens=6, ignore_eos=True)
    assert batch.report.tokens_per_check > 1.5

    assert run_command(*command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_command(*command, "--overwrite") == 0

    edit_json(tmp_path / "draft" / "config.json", intermediate_size=8)
    monkeypatch.delattr(Engine, "rollout")  # the error must come before any generation
    for directory in ("draft", str(checkpoint)):
        assert run_command("train-draft", "in.jsonl", directory, "--overwrite") == 1
        assert "another model, or to a draft model of another shape" in capsys.readouterr().err

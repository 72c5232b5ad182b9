"""The benchmarks that run the GRPO example's work."""

from transformers import LlamaForCausalLM

from benchmarks import against_transformers, grpo
from rollout import Engine


def test_engine_and_transformers_sample_equal_batches_in_each_round(model_path, monkeypatch):
    batch_sizes = []
    rollout = Engine.rollout
    generate = LlamaForCausalLM.generate

    def record_rollout(*arguments, **keywords):
        batch = rollout(*arguments, **keywords)
        batch_sizes.append(("engine", len(batch.response_ids)))
        return batch

    def record_generate(*arguments, **keywords):
        sequences = generate(*arguments, **keywords)
        batch_sizes.append(("transformers", len(sequences)))
        return sequences

    monkeypatch.setattr(Engine, "rollout", record_rollout)
    monkeypatch.setattr(LlamaForCausalLM, "generate", record_generate)
    monkeypatch.setattr(against_transformers, "ROUND_COUNT", 2)
    rounds = against_transformers.compare_with_transformers([f"--model={model_path}"])
    assert batch_sizes == [("engine", 32), ("transformers", 32)] * 2
    assert len(rounds) == 2


def test_both_runs_do_equal_work_and_are_plotted(model_path, tmp_path, monkeypatch):
    data_path = tmp_path / "data.jsonl"
    data_path.write_text('{"question": "What is 2 - 5?", "answer": "#### -3"}')
    plot_path = tmp_path / "plot.png"
    monkeypatch.setattr(grpo, "MAX_NEW_TOKENS", 4)
    monkeypatch.setattr(grpo, "WARM_UP_STEP_COUNT", 0)
    paths = [f"--model={model_path}", f"--data={data_path}", f"--plot={plot_path}"]
    runs = grpo.compare_runs([*paths, "--steps=2", "--prompts=1"])

    assert list(runs) == [grpo.PLAIN_RUN, grpo.SPECULATIVE_RUN]
    assert "with 0.00 s of draft training; 64 tokens" in grpo.format_summary(
        "", runs[grpo.PLAIN_RUN]
    )
    time_axes = grpo.plot_runs(runs).axes[-1]
    for history, line in zip(runs.values(), time_axes.lines, strict=True):
        first, second = (record.rollout for record in history)
        assert first.generated_tokens == second.generated_tokens == 32
        assert list(line.get_ydata()) == [first.seconds, first.seconds + second.seconds]
    assert plot_path.read_bytes().startswith(b"\x89PNG")

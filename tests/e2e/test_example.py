"""The examples: their tasks, their data file, and short runs on real weights."""

import asyncio
import re
from decimal import Decimal

import pytest
import torch

from examples.rlhf import calculator, grpo
from examples.rlhf.tasks import Problem, load_gsm8k_task
from tests.utils.models import EOS, TOKEN_STRINGS, force_token_sequence, get_token_ids
from tests.utils.processes import start_python

GSM8K_LINES = [
    '{"question": "What do two €600 bikes cost?", "answer": "2 * 600\\n#### 1,200"}'.encode(),
    b'{"question": "What is 2 - 5?", "answer": "#### -3"}',
]
# An engine that keeps the first step's weights is off by more than 0.1 in the second step.
MAX_LOGPROB_GAP = 0.08 if torch.cuda.is_available() else 1e-3


def assert_engine_tracked_trainer(output, plot_path):
    steps = re.findall(r"reward (\S+) .* tokens/s .* logprob gap (\S+)", output)
    assert len(steps) == 2
    assert 0 < float(steps[0][0]) < 1, "equal rewards would leave the weights unchanged"
    assert max(float(gap) for _, gap in steps) < MAX_LOGPROB_GAP
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("answer", "response", "reward"),
    [
        (28, "7 times 4 is 28.", 1),
        (28, "28.0", 1),
        (28, "28 or 29", 0),
        (28, "128", 0),
        (28, "28.5", 0),
        (28, "-28", 0),
        (28, "", 0),
        (-3, "2 - 5 = -3", 1),
        (-3, "2-3", 0),
        (1200, "They cost $1,200.", 1),
    ],
)
def test_reward_checks_the_last_number(answer, response, reward):
    assert Problem(chat=[], answer=Decimal(answer)).compute_reward(response) == reward


def test_advantages_are_relative_to_the_group():
    group_size = grpo.SAMPLES_PER_PROMPT
    rewards = torch.tensor([1.0] * group_size + [1.0] + [0.0] * (group_size - 1))
    all_correct, one_correct = grpo.compute_advantages(rewards).view(2, group_size)
    assert not all_correct.any()
    assert one_correct[0] > 0 > one_correct[1]
    assert float(one_correct.sum()) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + b"\n".join(GSM8K_LINES),
        b"\r\n".join(GSM8K_LINES) + b"\r\n",
        b"\n" + b"\n \n".join(GSM8K_LINES) + b"\n\n",
    ],
    ids=["bom", "crlf", "blank lines"],
)
def test_file_variants_load_like_a_clean_file(tmp_path, content):
    clean_path = tmp_path / "clean.jsonl"
    clean_path.write_bytes(b"\n".join(GSM8K_LINES) + b"\n")
    variant_path = tmp_path / "variant.jsonl"
    variant_path.write_bytes(content)
    assert [problem.answer for problem in load_gsm8k_task(clean_path).problems] == [1200, -3]
    assert load_gsm8k_task(variant_path) == load_gsm8k_task(clean_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"question": "cut', "not JSON"),
        (b"[1]", "expected an object"),
        (b'{"question": "Why?"}', "expected an object"),
        (b'{"question": "Why?", "answer": "42"}', "####"),
        (b"\xff", "utf-8"),
    ],
)
def test_invalid_line_is_reported_by_number(tmp_path, capsys, line, message):
    data_path = tmp_path / "data.jsonl"
    data_path.write_bytes(GSM8K_LINES[0] + b"\n\n" + line)
    with pytest.raises(SystemExit):
        grpo.main(["--data", str(data_path)])
    assert re.search(f"line 3: .*{message}", capsys.readouterr().err)


@pytest.mark.slow
def test_engine_logprobs_match_the_trainer(tmp_path, capsys):
    plot_path = tmp_path / "plot.png"
    grpo.main(["--steps=2", "--prompts=1", f"--plot={plot_path}"])
    assert_engine_tracked_trainer(capsys.readouterr().out, plot_path)


@pytest.mark.slow
def test_engine_logprobs_match_a_trainer_sharded_over_two_ranks(tmp_path):
    plot_path = tmp_path / "plot.png"
    command = [
        *("-m", "accelerate.commands.launch"),
        *("--config_file=examples/rlhf/fsdp.yaml", "--main_process_port=0"),
        *("-m", "examples.rlhf.grpo", "--steps=2", "--prompts=1", f"--plot={plot_path}"),
    ]
    with start_python(*command, CUDA_VISIBLE_DEVICES="") as launcher:
        output, _ = launcher.communicate(timeout=600)
    assert launcher.returncode == 0
    assert_engine_tracked_trainer(output, plot_path)


def test_tool_tokens_are_in_the_conversation_and_masked_from_the_loss(engine):
    force_token_sequence(engine, [*get_token_ids(":", "c", "(", ")", "\n", "7"), EOS])
    problem = Problem(chat=[{"role": "user", "content": "?"}], answer=7)
    conversation = asyncio.run(calculator.run_conversation(engine, problem))
    batch = calculator.collate_conversations([conversation])
    assert batch.response_ids[batch.loss_mask].tolist() == [*get_token_ids("c", "(", ")", "7"), EOS]
    tool_token_ids = batch.response_ids[~batch.loss_mask]
    assert "".join(TOKEN_STRINGS[token_id] for token_id in tool_token_ids) == " is not understood\n"
    assert conversation.last_turn_text == "7"
    assert engine.load().cached_tokens == 16
    assert calculator.run_calculator("so calc(12 * 34)") == " gives 408\n"


@pytest.mark.slow
def test_engine_logprobs_match_the_trainer_through_tool_calls(capsys):
    calculator.main(["--steps=2", "--prompts=1"])
    steps = re.findall(r"tool use (\S+) .* gap (\S+)", capsys.readouterr().out)
    assert len(steps) == 2
    assert any(float(tool_use_rate) for tool_use_rate, _ in steps)
    assert max(float(gap) for _, gap in steps) < MAX_LOGPROB_GAP

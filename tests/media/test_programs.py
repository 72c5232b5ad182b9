"""The example and the benchmark, on tiny models."""

import re

from benchmarks import vision
from examples.rlhf import counting
from tests.utils.models import SMALL_ENGINE_OPTIONS
from tests.utils.vision_models import (
    make_tiny_vision_model,
    save_vision_checkpoint,
    suppress_placeholders,
)


def test_counting_example_tracks_the_trainer(tmp_path, monkeypatch, capsys):
    model = suppress_placeholders(make_tiny_vision_model("idefics3"))
    checkpoint = save_vision_checkpoint(model, tmp_path)
    monkeypatch.setattr(counting, "load_processor", counting.AutoProcessor.from_pretrained)
    monkeypatch.setattr(counting.Problem, "compute_reward", lambda _, text: float(text < "M"))
    arguments = ["--steps=2", "--prompts=2", "--learning-rate=0.01", f"--plot={tmp_path}/plot.png"]
    counting.main([f"--model={checkpoint}", *arguments])
    gaps = re.findall(r"logprob gap (\S+)", capsys.readouterr().out)
    assert [float(gap) < 1e-3 for gap in gaps] == [True, True]


def test_benchmark_compares_prompts_of_equal_length(vision_checkpoint, monkeypatch):
    sizes = {"PROMPT_COUNT": 2, "RESPONSE_LENGTH": 2, "IMAGE_SIZE": 32, "REPEAT_COUNT": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(vision, name, value)
    result = vision.measure_vision(vision_checkpoint, SMALL_ENGINE_OPTIONS | {"context_length": 64})
    assert result.details["prompt_length"] == 16 + vision.TEXT_LENGTH
    assert result.value > 0

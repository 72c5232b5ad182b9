"""Times rollouts with images against the sum of their parts: text prompts and a bare encoder."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models

from benchmarks.results import Result, format_result
from benchmarks.workloads import SHAPE_DIRECTORY
from rollout import Engine
from rollout.cli.flags import parse_json_object

VISION_SHAPE_DIRECTORY = SHAPE_DIRECTORY / "qwen3-vl-4b"
PROMPT_COUNT = 32
GROUP_SIZE = 8
RESPONSE_LENGTH = 64
TEXT_LENGTH = 32
IMAGE_SIZE = 1024
REPEAT_COUNT = 3
MAX_TEXT_TOKEN_ID = 100


def measure_vision(shape_directory: Path, overrides: dict[str, Any]) -> Result:
    """Each measurement has new images and texts, so no cache helps."""
    hf_config = transformers.AutoConfig.from_pretrained(shape_directory)
    processor = _make_processor(hf_config)
    generator = np.random.default_rng(0)

    def make_images() -> list[Image.Image]:
        shape = (PROMPT_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3)
        return list(map(Image.fromarray, generator.integers(256, size=shape, dtype=np.uint8)))

    def make_texts(length: int) -> list[list[int]]:
        texts: list[list[int]] = generator.integers(
            MAX_TEXT_TOKEN_ID, size=(PROMPT_COUNT, length)
        ).tolist()
        return texts

    options = {"load_format": "dummy", "context_length": 4096, "skip_tokenizer_init": True}
    with Engine(shape_directory, processor=processor, **options | overrides) as engine:
        engine.wait_for_kernels()

        def time_rollout(prompts: list[list[int]], images: list[Image.Image] | None) -> float:
            sampling = {"n": GROUP_SIZE, "max_new_tokens": RESPONSE_LENGTH, "ignore_eos": True}
            start_time = time.perf_counter()
            engine.rollout(prompts, sampling, image_data=images)
            return time.perf_counter() - start_time

        def make_image_prompts() -> list[list[int]]:
            return [[hf_config.image_token_id, *text] for text in make_texts(TEXT_LENGTH)]

        prompt_length = len(engine.tokenize(make_image_prompts()[0], image_data=make_images()[0]))
        image_seconds = _get_best_time(lambda: time_rollout(make_image_prompts(), make_images()))
        text_seconds = _get_best_time(lambda: time_rollout(make_texts(prompt_length), None))
        device = engine.device
        dtype = engine.dtype

    inputs = processor.image_processor(make_images(), return_tensors="pt")
    encoder_seconds = _time_encoder(hf_config, inputs.to(device), dtype)
    return Result(
        name="vision",
        value=image_seconds / (text_seconds + encoder_seconds),
        unit="x",
        details={
            "image_seconds": image_seconds,
            "text_seconds": text_seconds,
            "encoder_seconds": encoder_seconds,
            "prompt_length": prompt_length,
        },
        note="relative to text prompts plus transformers' encoder on preprocessed images",
    )


@torch.no_grad()
def _time_encoder(hf_config: Any, inputs: Any, dtype: torch.dtype) -> float:
    pixel_values = inputs["pixel_values"].to(dtype)
    device_module = torch.get_device_module(pixel_values.device)
    with pixel_values.device:
        encoder = transformers.AutoModel.from_config(hf_config.vision_config, dtype=dtype).eval()

    def time_pass() -> float:
        device_module.synchronize()
        start_time = time.perf_counter()
        encoder(pixel_values, grid_thw=inputs["image_grid_thw"])
        device_module.synchronize()
        return time.perf_counter() - start_time

    return _get_best_time(time_pass)


def _get_best_time(measure: Callable[[], float]) -> float:
    measure()  # Compiles kernels and captures graphs.
    return min(measure() for _ in range(REPEAT_COUNT))


def _make_processor(hf_config: Any) -> Any:
    """Return Qwen3-VL's processor, with a tokenizer that knows only the placeholders."""
    special_tokens = {
        hf_config.image_token_id: "<|image_pad|>",
        hf_config.video_token_id: "<|video_pad|>",
    }
    token_ids = range(hf_config.text_config.vocab_size)
    vocab = {special_tokens.get(token_id, str(token_id)): token_id for token_id in token_ids}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="0"))
    tokenizer.add_special_tokens(list(special_tokens.values()))
    processor_class: Any = transformers.Qwen3VLProcessor
    return processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(
            patch_size=hf_config.vision_config.patch_size,
            size={"shortest_edge": 1, "longest_edge": IMAGE_SIZE**2},
        ),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision", description=__doc__)
    parser.add_argument(
        "--engine", type=parse_json_object, default={}, metavar="JSON", help="more Engine options"
    )
    print(format_result(measure_vision(VISION_SHAPE_DIRECTORY, parser.parse_args().engine)))


if __name__ == "__main__":
    main()

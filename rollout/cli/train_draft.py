"""Train a draft model on a model's responses to a file of prompts, and save it."""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import rollout
from rollout.cli.flags import SubcommandParser, get_struct_arguments, parse_positive_int
from rollout.cli.nodes import run_workers_unless_node_0
from rollout.cli.prompts import PromptsFile, add_prompt_flags
from rollout.engine.config import EngineConfig, parse_engine_config
from rollout.engine.spec_decode.training.replay_buffer import MAX_REPLAY_TOKEN_COUNT

# The engine records its rollouts, and trains only when `train_draft` is called.
FIXED_ENGINE_OPTIONS: dict[str, Any] = {
    "speculative_algorithm": "auto",
    "speculative_training_share": 0,
}
PROGRESS_INTERVAL_SECONDS = 2.0


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)
    engine_options = get_struct_arguments(arguments, EngineConfig) | FIXED_ENGINE_OPTIONS
    run_workers_unless_node_0(engine_options)
    prompts = PromptsFile(arguments)
    _prepare_output_directory(
        arguments.output, arguments.overwrite, parse_engine_config(engine_options)
    )
    with rollout.Engine(**engine_options) as engine:
        token_count = _fill_replay_buffer(engine, prompts)
        _train_draft_model(engine, arguments.seconds)
        engine.save_draft(arguments.output)
    print(
        f"Saved {arguments.output}: trained for {arguments.seconds} s on {token_count:,} tokens.",
        file=sys.stderr,
    )
    return 0


def _parse_arguments(argv: list[str]) -> Namespace:
    parser = SubcommandParser("train-draft", __doc__, "prompts", "output")
    add_prompt_flags(parser)
    parser.add_argument("output", type=Path, help="the directory for the draft model")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the draft model in that directory"
    )
    parser.add_argument(
        "--seconds",
        type=parse_positive_int,
        default=120,
        metavar="N",
        help="the training time (default: 120)",
    )
    parser.add_engine_flags(exclude=FIXED_ENGINE_OPTIONS)
    return parser.parse_args(argv)


def _prepare_output_directory(directory: Path, overwrite: bool, config: EngineConfig) -> None:
    """Create `directory`, and raise before the training if saving to it would fail."""
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        return
    if not overwrite:
        raise ValueError(f"{directory} is not empty: pass --overwrite to replace its draft model")
    # Imported late, so that `--help` and argument errors do not wait for transformers.
    from rollout.engine.model_loader.model_info import read_model_info
    from rollout.engine.spec_decode.loader import check_draft_output_directory

    check_draft_output_directory(config, read_model_info(config), directory)


def _fill_replay_buffer(engine: "rollout.Engine", prompts: PromptsFile) -> int:
    """Generate responses until the buffer is full, and return the number of generated tokens."""
    prompt_token_count = 0
    generated_token_count = 0
    with prompts.create_progress_bar() as progress_bar:
        for batch_prompts in prompts.iter_batches(engine):
            try:
                batch = engine.rollout(
                    [prompt.token_ids for prompt in batch_prompts],
                    prompts.sampling_params,
                    is_chat=[prompt.is_chat for prompt in batch_prompts],
                )
            except rollout.SampleError as error:  # the other samples are still training data
                assert error.batch is not None
                batch = error.batch
            progress_bar.update(len(batch.finish_reasons))
            prompt_token_count += batch.report.prompt_tokens
            generated_token_count += batch.report.generated_tokens
            if prompt_token_count + generated_token_count >= MAX_REPLAY_TOKEN_COUNT:
                break  # further samples would only evict these
    return generated_token_count


def _train_draft_model(engine: "rollout.Engine", total_seconds: int) -> None:
    start_time = time.monotonic()
    elapsed_seconds = 0.0
    with tqdm(
        desc="training",
        total=total_seconds,
        bar_format="{l_bar}{bar}| {n:.0f}/{total} s",
        disable=None,
    ) as progress_bar:
        while elapsed_seconds < total_seconds:
            engine.train_draft(min(total_seconds - elapsed_seconds, PROGRESS_INTERVAL_SECONDS))
            elapsed_seconds = min(time.monotonic() - start_time, total_seconds)
            progress_bar.update(elapsed_seconds - progress_bar.n)

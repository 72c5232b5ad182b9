"""Score the responses in a file: each row gets the logprob of each of its response tokens.

By default the input has the columns that `rollout generate` writes.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

import rollout
from rollout.cli.file_formats import Record, read_records, split_into_batches
from rollout.cli.flags import SubcommandParser, get_struct_arguments
from rollout.cli.generate import add_column_prefix, resolve_output_path
from rollout.cli.nodes import run_workers_unless_node_0
from rollout.cli.output_writers import create_output_writer
from rollout.cli.prompts import PromptsFile, add_prompt_file_flags
from rollout.engine.atomic_write import write_atomically
from rollout.engine.config import EngineConfig
from rollout.engine.request import OutputOptions
from rollout.engine.validation import parse_struct
from rollout.media_prompt import count_media_bytes

DEFAULT_BATCH_SIZE = 256  # top logprobs take about 100 bytes each until they are written


class ScoreInput(NamedTuple):
    prompt_ids: list[int]
    response_ids: list[int]


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)
    # Scoring never decodes.
    options = {"speculative_algorithm": None} | get_struct_arguments(arguments, EngineConfig)
    run_workers_unless_node_0(options)
    example_scores = _make_example_scores(arguments)
    example_columns = add_column_prefix(example_scores, arguments.column_prefix)
    prompts = PromptsFile(arguments, reserved_columns=example_columns)
    output_path = resolve_output_path(arguments.output, prompts.path, arguments.overwrite)
    writer = create_output_writer(
        arguments.output, prompts.path, example_columns, samples_per_prompt=1
    )

    with rollout.Engine(**options) as engine:
        # Every row is validated before the first is scored.
        inputs = _iter_inputs(engine, prompts, arguments.response_key)
        token_count = sum(len(score_input.response_ids) for score_input in inputs)
        with (
            tqdm(desc="scoring", total=token_count, unit="token", disable=None) as progress_bar,
            write_atomically(output_path, overwrite=arguments.overwrite) as temporary_path,
        ):
            writer.write_output(
                temporary_path, _iter_output_groups(engine, prompts, arguments, progress_bar)
            )
            prompts.check_unchanged()

    print(
        f"Wrote {prompts.prompt_count:,} rows to {arguments.output}: {token_count:,} tokens.",
        file=sys.stderr,
    )
    return 0


def _parse_arguments(argv: list[str]) -> Namespace:
    parser = SubcommandParser("score", __doc__, "prompts", "output")
    add_prompt_file_flags(parser, prompt_key="prompt_ids", batch_size=DEFAULT_BATCH_SIZE)
    parser.add_argument("output", type=Path, help="a .jsonl or .parquet file")
    parser.add_argument(
        "--response-key",
        default="response_ids",
        metavar="COLUMN",
        help="the column with the response's token ids (default: response_ids)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=1.0,
        metavar="X",
        help="divides the logits (default: 1)",
    )
    parser.add_argument(
        "--top-logprobs-num",
        type=int,
        default=0,
        metavar="N",
        help="also write the N most likely tokens at each position, and their logprobs",
    )
    parser.add_argument(
        "--return-entropy", action="store_true", help="also write the entropy at each position"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    parser.add_argument(
        "--column-prefix",
        default="score_",
        metavar="TEXT",
        help="a prefix for the new columns' names (default: score_)",
    )
    parser.add_engine_flags()
    arguments = parser.parse_args(argv)
    raw_options = {
        "prompt_temperature": arguments.temperature,
        "top_logprobs_num": arguments.top_logprobs_num,
    }
    parse_struct(raw_options, OutputOptions, "flags")  # fails before the model is loaded
    return arguments


def _make_example_scores(arguments: Namespace) -> Record:
    """Return the new columns, each with a value of its type."""
    scores: Record = {"logprobs": [0.0]}
    if arguments.return_entropy:
        scores["entropies"] = [0.0]
    if arguments.top_logprobs_num > 0:
        scores["top_token_ids"] = [[0]]
        scores["top_logprobs"] = [[0.0]]
    return scores


def _iter_inputs(
    engine: "rollout.Engine", prompts: PromptsFile, response_key: str
) -> Iterator[ScoreInput]:
    records = read_records(prompts.path)
    for prompt, (location, record) in zip(prompts.iter_prompts(engine), records, strict=True):
        response_ids = record.get(response_key)
        if not isinstance(response_ids, list):
            raise ValueError(
                f"{location}: no list of token ids for {response_key!r} among the columns "
                f"{list(record)}; see --response-key"
            )
        try:
            engine.tokenize(prompt.token_ids + response_ids)
        except ValueError as error:
            raise ValueError(f"{location}: with {response_key!r} appended, {error}") from None
        if max(response_ids, default=0) >= engine.vocab_limit:
            raise ValueError(
                f"{location}: {response_key!r} has id {max(response_ids)}, outside the vocabulary "
                f"of {engine.vocab_limit}"
            )
        yield ScoreInput(prompt_ids=prompt.token_ids, response_ids=response_ids)


def _iter_output_groups(
    engine: "rollout.Engine", prompts: PromptsFile, arguments: Namespace, progress_bar: tqdm
) -> Iterator[list[Record]]:
    """Score the file in batches, and yield each row's new columns as a group of one."""
    all_inputs = _iter_inputs(engine, prompts, arguments.response_key)
    for inputs in split_into_batches(
        all_inputs, arguments.batch_size, lambda entry: count_media_bytes(entry.prompt_ids)
    ):
        batch = engine.score(
            [score_input.prompt_ids for score_input in inputs],
            [score_input.response_ids for score_input in inputs],
            temperature=arguments.temperature,
            return_entropy=arguments.return_entropy,
            top_logprobs_num=arguments.top_logprobs_num,
        )
        progress_bar.update(int(batch.response_mask.sum()))
        tensors = {
            "logprobs": batch.logprobs,
            "entropies": batch.entropies,
            "top_token_ids": batch.top_token_ids,
            "top_logprobs": batch.top_logprobs,
        }
        for row, mask in enumerate(batch.response_mask):
            scores = {
                name: tensor[row][mask].tolist()
                for name, tensor in tensors.items()
                if tensor is not None
            }
            yield [add_column_prefix(scores, arguments.column_prefix)]

"""Generate rollouts for a file of prompts: one row per sample, with its prompt's columns.

An interrupted run keeps its finished samples in OUTPUT.partial. Run the same command to resume.
"""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import rollout
from rollout.cli.file_formats import Record
from rollout.cli.flags import SubcommandParser, get_struct_arguments
from rollout.cli.nodes import run_workers_unless_node_0
from rollout.cli.output_writers import create_output_writer
from rollout.cli.partial_output import PartialOutput
from rollout.cli.prompts import PromptsFile, add_prompt_flags
from rollout.cli.run_settings import collect_run_settings
from rollout.cli.sample_generator import SampleGenerator
from rollout.engine.atomic_write import write_atomically
from rollout.engine.config import EngineConfig

# The new columns of the output, each with a value of its type.
EXAMPLE_SAMPLE: Record = {
    "prompt_index": 0,
    "sample_index": 0,
    "response": "",
    "finish_reason": "",
    "prompt_ids": [0],
    "response_ids": [0],
    "logprobs": [0.0],
}


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)
    engine_options = get_struct_arguments(arguments, EngineConfig)
    run_workers_unless_node_0(engine_options)
    example_sample = add_column_prefix(EXAMPLE_SAMPLE, arguments.column_prefix)
    prompts = PromptsFile(arguments, reserved_columns=example_sample)
    output_path = resolve_output_path(arguments.output, prompts.path, arguments.overwrite)
    writer = create_output_writer(
        arguments.output, prompts.path, example_sample, prompts.samples_per_prompt
    )
    finish_reasons = Counter[str]()

    with PartialOutput(output_path, prompts.prompt_count) as partial_output:
        try:
            with rollout.Engine(**engine_options) as engine:
                settings = collect_run_settings(arguments, engine, prompts.compute_digest())
                partial_output.load(settings, discard_on_mismatch=arguments.overwrite)
                start_time = time.perf_counter()
                generator = SampleGenerator(
                    engine, prompts, partial_output, has_engine_seed="random_seed" in arguments
                )
                token_count = generator.generate_missing_groups()
                elapsed_seconds = time.perf_counter() - start_time

            prompts.check_unchanged()
            groups = _iter_output_groups(partial_output, arguments.column_prefix, finish_reasons)
            with write_atomically(output_path, overwrite=arguments.overwrite) as temporary_path:
                writer.write_output(temporary_path, groups)
                prompts.check_unchanged()
        except BaseException as error:
            _report_saved_samples(partial_output, prompts)
            if isinstance(error, FileExistsError) and output_path.exists():
                raise ValueError(
                    f"{arguments.output} was created during the run: "
                    "move it, or pass --overwrite to replace it"
                ) from None
            raise
        partial_output.delete()

    print(
        f"Wrote {finish_reasons.total():,} samples to {arguments.output}: "
        f"{token_count:,} tokens in {elapsed_seconds:.1f} s; "
        f"{finish_reasons['length']:,} reached their length limit.",
        file=sys.stderr,
    )
    if finish_reasons["abort"]:
        raise RuntimeError(
            f"{finish_reasons['abort']:,} of the samples failed, and have the finish reason 'abort'"
        )
    return 0


def _parse_arguments(argv: list[str]) -> Namespace:
    parser = SubcommandParser("generate", __doc__, "prompts", "output")
    add_prompt_flags(parser)
    parser.add_argument("output", type=Path, help="a .jsonl or .parquet file")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing output, and discard an unfinished run that cannot be resumed",
    )
    parser.add_argument(
        "--column-prefix", default="", metavar="TEXT", help="a prefix for the new columns' names"
    )
    parser.add_engine_flags()
    return parser.parse_args(argv)


def resolve_output_path(path: Path, prompts_path: Path, overwrite: bool) -> Path:
    if path.exists():
        if path.samefile(prompts_path):
            raise ValueError(f"the output {path} is the prompts file")
        if not path.is_file():
            raise ValueError(f"the output {path} is not a regular file")
        if not overwrite:
            raise ValueError(f"{path} exists: pass --overwrite to replace it")
    resolved_path = path.resolve()
    if not resolved_path.parent.is_dir():
        raise ValueError(f"the output directory {resolved_path.parent} does not exist")
    return resolved_path


def add_column_prefix(record: Record, prefix: str) -> Record:
    return {prefix + name: value for name, value in record.items()}


def _iter_output_groups(
    partial_output: PartialOutput, column_prefix: str, finish_reasons: Counter[str]
) -> Iterator[list[Record]]:
    """Yield the new columns of each prompt's samples, and count them in `finish_reasons`."""
    for group in partial_output.iter_groups():
        records = []
        for sample_index, sample in enumerate(group.samples):
            finish_reasons[sample.finish_reason] += 1
            record = {
                "prompt_index": group.prompt_index,
                "sample_index": sample_index,
                "response": sample.response,
                "finish_reason": sample.finish_reason,
                "prompt_ids": group.prompt_ids,
                "response_ids": sample.response_ids,
                "logprobs": sample.logprobs,
            }
            records.append(add_column_prefix(record, column_prefix))
        yield records


def _report_saved_samples(partial_output: PartialOutput, prompts: PromptsFile) -> None:
    if partial_output.group_count > 0:
        print(
            f"The samples of {partial_output.group_count:,} of {prompts.prompt_count:,} prompts "
            f"are saved in {partial_output.path}. Run the same command to resume.",
            file=sys.stderr,
        )

"""The prompts file of `generate` and `train-draft`: its flags, validation and tokenization."""

import hashlib
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from rollout.chat import is_reply_expected
from rollout.cli.file_formats import Record, is_parquet, read_records, split_into_batches
from rollout.cli.flags import (
    SubcommandParser,
    get_struct_arguments,
    parse_json_object,
    parse_positive_int,
)
from rollout.engine.request import SamplingParams, parse_sampling_params
from rollout.media_prompt import count_media_bytes, wrap_in_list

if TYPE_CHECKING:
    from rollout import Engine

SAMPLING_KEYS_WITHOUT_EFFECT = ("stream_interval", "spaces_between_special_tokens")


class TokenizedPrompt(NamedTuple):
    prompt_index: int
    token_ids: list[int]
    is_chat: bool  # whether the response starts a new chat message


def add_prompt_flags(parser: SubcommandParser) -> None:
    """Add the arguments that `PromptsFile` reads."""
    add_prompt_file_flags(parser, prompt_key="prompt", batch_size=4096)
    parser.add_struct_flags(
        "sampling keys",
        SamplingParams,
        exclude=[*SAMPLING_KEYS_WITHOUT_EFFECT, "lora_path"],
        max_new_tokens=1024,
    )


def add_prompt_file_flags(parser: SubcommandParser, prompt_key: str, batch_size: int) -> None:
    """Add those arguments except the sampling keys, with the given defaults."""
    parser.add_argument("prompts", type=Path, help="a JSON Lines or .parquet file")
    parser.add_argument(
        "--prompt-key",
        default=prompt_key,
        metavar="COLUMN",
        help=f"the column with a text, a chat or token ids (default: {prompt_key})",
    )
    for modality in ("image", "video"):
        parser.add_argument(
            f"--{modality}-key",
            metavar="COLUMN",
            help=f"the column with the {modality}s of the prompt's placeholders",
        )
    parser.add_argument(
        "--apply-chat-template",
        action="store_true",
        help="treat each text prompt as a chat with one user message",
    )
    parser.add_argument(
        "--chat-template-kwargs",
        type=parse_json_object,
        default={},
        metavar="JSON",
        help="variables for the chat template",
    )
    parser.add_argument(
        "--batch-size",
        type=parse_positive_int,
        default=batch_size,
        metavar="N",
        help=f"the number of samples in memory at once (default: {batch_size})",
    )


class PromptsFile:
    """A prompts file and the sampling keys for it.

    The constructor runs every check that needs no model, and `iter_batches` runs the rest before it
    yields a batch. So no error in the file is found after generation has started.
    """

    def __init__(self, arguments: Namespace, reserved_columns: Collection[str] = ()) -> None:
        self._arguments = arguments
        self.path: Path = arguments.prompts
        self.sampling_params = get_struct_arguments(arguments, SamplingParams)
        self.samples_per_prompt = parse_sampling_params(self.sampling_params).n
        records = read_records(self.path)
        self._initial_version = self._read_version()
        self.prompt_count = 0
        unseen_media_keys = {arguments.image_key, arguments.video_key} - {None}
        for location, record in records:
            if record.get(arguments.prompt_key) is None:
                raise ValueError(
                    f"{location}: no value for {arguments.prompt_key!r} among the columns "
                    f"{list(record)}; see --prompt-key"
                )
            for name in reserved_columns:
                if name in record:
                    raise ValueError(
                        f"{location}: the output would replace the column {name!r}; "
                        "set --column-prefix"
                    )
            unseen_media_keys.difference_update(record)
            self.prompt_count += 1
        if self.prompt_count == 0:
            raise ValueError(f"{self.path} has no prompts")
        if unseen_media_keys:
            raise ValueError(
                f"{self.path} has no column {min(unseen_media_keys)!r}; see --image-key and "
                "--video-key"
            )

    def compute_digest(self) -> str:
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        self.check_unchanged()
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """The file is read several times, and records are matched to samples by position."""
        if self._read_version() != self._initial_version:
            raise ValueError(f"{self.path} changed during the run")

    def iter_batches(self, engine: "Engine") -> Iterator[list[TokenizedPrompt]]:
        """Validate every prompt, then yield them in batches of about `--batch-size` samples."""
        for _ in tqdm(
            self.iter_prompts(engine),
            desc="checking",
            total=self.prompt_count,
            leave=False,
            unit="prompt",
            disable=None,
        ):
            pass
        prompts_per_batch = max(self._arguments.batch_size // self.samples_per_prompt, 1)
        for batch in split_into_batches(
            self.iter_prompts(engine),
            prompts_per_batch,
            lambda prompt: count_media_bytes(prompt.token_ids),
        ):
            self.check_unchanged()
            yield batch

    def create_progress_bar(self, finished_sample_count: int = 0) -> tqdm:
        return tqdm(
            desc="generating",
            total=self.prompt_count * self.samples_per_prompt,
            initial=finished_sample_count,
            unit="sample",
            disable=None,
        )

    def _read_version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def iter_prompts(self, engine: "Engine") -> Iterator[TokenizedPrompt]:
        for prompt_index, (location, record) in enumerate(read_records(self.path)):
            try:
                yield self._tokenize_record(engine, prompt_index, record)
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None

    def _tokenize_record(
        self, engine: "Engine", prompt_index: int, record: Record
    ) -> TokenizedPrompt:
        prompt = record[self._arguments.prompt_key]
        template_variables = self._arguments.chat_template_kwargs
        images = wrap_in_list(record.get(self._arguments.image_key))
        videos = wrap_in_list(record.get(self._arguments.video_key))
        if isinstance(prompt, str) and self._arguments.apply_chat_template:
            parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * len(videos)
            content = [*parts, {"type": "text", "text": prompt}] if parts else prompt
            prompt = [{"role": "user", "content": content}]
        # Parquet gives each tool call the argument names of all the others, as nulls.
        token_ids = engine.tokenize(
            prompt,
            template_variables,
            keep_null_arguments=not is_parquet(self.path),
            image_data=images,
            video_data=videos,
        )
        return TokenizedPrompt(
            prompt_index=prompt_index,
            token_ids=token_ids,
            is_chat=is_reply_expected(prompt, template_variables),
        )

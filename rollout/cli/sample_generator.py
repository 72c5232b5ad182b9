"""Generates the samples that a partial output lacks, and saves each group when it finishes."""

from typing import TYPE_CHECKING

from rollout import RolloutBatch, SampleError
from rollout.cli.partial_output import PartialOutput, SavedGroup, SavedSample
from rollout.cli.prompts import PromptsFile, TokenizedPrompt

if TYPE_CHECKING:
    from rollout import Engine

PLACEHOLDER_TOKEN_IDS = [0]
PLACEHOLDER_SAMPLING_PARAMS = {"max_new_tokens": 0, "min_new_tokens": 0}


class SampleGenerator:
    """Runs one `Engine.rollout` call per batch of prompts.

    With an engine seed, a sample's seed depends on the number of requests before it. So a resumed
    run submits a placeholder that generates nothing for each saved prompt, and the other prompts
    get the seeds that they have in an uninterrupted run.
    """

    def __init__(
        self,
        engine: "Engine",
        prompts: PromptsFile,
        partial_output: PartialOutput,
        *,
        has_engine_seed: bool,
    ) -> None:
        self._engine = engine
        self._prompts = prompts
        self._partial_output = partial_output
        self._has_engine_seed = has_engine_seed

    def generate_missing_groups(self) -> int:
        """Return the number of generated tokens. A failed sample is saved with reason "abort"."""
        partial_output = self._partial_output
        samples_per_prompt = self._prompts.samples_per_prompt
        if partial_output.group_count == self._prompts.prompt_count:
            return 0
        token_count = 0
        saved_sample_count = partial_output.group_count * samples_per_prompt
        with self._prompts.create_progress_bar(saved_sample_count) as progress_bar:
            for prompts in self._prompts.iter_batches(self._engine):
                if not self._has_engine_seed:
                    prompts = [prompt for prompt in prompts if not self._is_saved(prompt)]
                if not prompts:
                    continue
                report = self._generate_batch(prompts).report
                partial_output.sync_to_disk()
                token_count += report.generated_tokens
                progress_bar.set_postfix_str(
                    f"{report.tokens_per_second:,.0f} tokens/s", refresh=False
                )
                progress_bar.update(
                    partial_output.group_count * samples_per_prompt - progress_bar.n
                )
        return token_count

    def _is_saved(self, prompt: TokenizedPrompt) -> bool:
        return self._partial_output.has_group(prompt.prompt_index)

    def _generate_batch(self, prompts: list[TokenizedPrompt]) -> RolloutBatch:
        token_ids = []
        overrides = []
        for prompt in prompts:
            is_saved = self._is_saved(prompt)
            token_ids.append(PLACEHOLDER_TOKEN_IDS if is_saved else prompt.token_ids)
            overrides.append(PLACEHOLDER_SAMPLING_PARAMS if is_saved else {})

        def save_and_drop_group(group: RolloutBatch) -> bool:
            self._save_groups(group)
            return False

        try:
            return self._engine.rollout(
                token_ids,
                overrides,
                labels=prompts,
                is_chat=[prompt.is_chat for prompt in prompts],
                keep=save_and_drop_group,
                **self._prompts.sampling_params,
            )
        except SampleError as error:
            # A group with a failed sample is not passed to `keep`.
            if error.batch is None or error.batch.unfinished:
                raise
            self._save_groups(error.batch)
            return error.batch

    def _save_groups(self, batch: RolloutBatch) -> None:
        samples_per_prompt = self._prompts.samples_per_prompt
        for first_row in range(0, len(batch.labels), samples_per_prompt):
            prompt = batch.labels[first_row]
            if self._is_saved(prompt):
                continue
            rows = range(first_row, first_row + samples_per_prompt)
            group = SavedGroup(
                prompt_index=prompt.prompt_index,
                prompt_ids=prompt.token_ids,
                samples=[self._extract_sample(batch, row) for row in rows],
            )
            self._partial_output.append_group(group)

    def _extract_sample(self, batch: RolloutBatch, row: int) -> SavedSample:
        mask = batch.response_mask[row]
        return SavedSample(
            response=None if self._engine.tokenizer is None else batch.texts[row],
            finish_reason=batch.finish_reasons[row],
            response_ids=batch.response_ids[row][mask].tolist(),
            logprobs=batch.logprobs[row][mask].tolist(),
        )

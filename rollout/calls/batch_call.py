"""`Engine.submit_batch`: independent prompts in one call, whose results arrive as they finish."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from rollout.arguments import (
    Array,
    SamplingArgument,
    broadcast_per_prompt,
    is_equal,
    parse_with_defaults,
    split_prompts,
)
from rollout.calls.context import CallContext
from rollout.engine.request import OutputOptions, Sample
from rollout.engine.validation import parse_struct
from rollout.media_prompt import parse_media_arguments
from rollout.prompt_input import PromptInput, ValidatedPrompt
from rollout.request_handle import RequestHandle
from rollout.sample_result import SampleResult

Parsed = TypeVar("Parsed")


@dataclass(kw_only=True)
class BatchArguments:
    """The unvalidated arguments of `Engine.submit_batch`."""

    input_ids: Sequence[Sequence[int] | Array]
    sampling_params: SamplingArgument
    cache_salt: str | Sequence[str | None] | None
    image_data: Any
    video_data: Any
    mm_processor_kwargs: Any
    output_arguments: Mapping[str, Any]  # By keyword: one value, or one for each prompt.


class BatchCall:
    """One call of `Engine.submit_batch`."""

    def __init__(self, context: CallContext, arguments: BatchArguments) -> None:
        self._context = context
        self._arguments = arguments
        self._handle = RequestHandle(waits_while_blocked=True)
        self._prompt_indices: list[int] = []  # For each sample.
        self._rejected_results: list[SampleResult] = []

    def submit_samples(self) -> AsyncGenerator[list[SampleResult]]:
        with self._handle.capture_rejection():
            self._handle.set_samples(self._build_samples())
        self._context.engine_loop.submit_call(self._handle)
        return self._iter_results()

    async def _iter_results(self) -> AsyncGenerator[list[SampleResult]]:
        try:
            if self._rejected_results:
                yield self._rejected_results
            async with aclosing(self._handle.iter_updates_async(report_admission=False)) as updates:
                async for update in updates:
                    yield [
                        SampleResult.from_sample(sample, self._prompt_indices[index])
                        for index, sample in update.items()
                    ]
        finally:
            self._context.engine_loop.cancel_call(self._handle)

    def _build_samples(self) -> list[Sample]:
        input_processor = self._context.input_processor
        prompts_by_index = self._validate_prompts()
        prompts = list(prompts_by_index.values())
        input_processor.check_sample_count([prompt.prompt_input for prompt in prompts], "input_ids")
        groups = self._context.sample_factory.create_groups(prompts)
        samples: list[Sample] = []
        for prompt_index, group in zip(prompts_by_index, groups, strict=True):
            samples += group
            self._prompt_indices += [prompt_index] * len(group)
        return samples

    def _validate_prompts(self) -> dict[int, ValidatedPrompt]:
        """Return the valid prompts by index, and record a result for each of the others."""
        input_processor = self._context.input_processor
        prompt_inputs = self._parse_prompts()
        prompts_by_index = {}
        previous = None
        with input_processor.preprocess_media(list(prompt_inputs.values())):
            for index, prompt_input in prompt_inputs.items():
                try:
                    previous = input_processor.validate_prompt(prompt_input, previous)
                except ValueError as error:
                    self._reject_prompt(index, error)
                else:
                    prompts_by_index[index] = previous
        self._rejected_results.sort(key=lambda result: result.prompt_index)
        return prompts_by_index

    def _parse_prompts(self) -> dict[int, PromptInput]:
        arguments = self._arguments
        prompts, _ = split_prompts(arguments.input_ids, "input_ids")
        count = len(prompts)
        raw_params = broadcast_per_prompt(arguments.sampling_params, count, "sampling_params")
        cache_salts = broadcast_per_prompt(arguments.cache_salt, count, "cache_salt")
        media_sources = parse_media_arguments(
            arguments.image_data,
            arguments.video_data,
            count,
            is_single_prompt=False,
            processor_kwargs=arguments.mm_processor_kwargs,
        )
        output_arguments = {
            name: broadcast_per_prompt(value, count, name)
            for name, value in arguments.output_arguments.items()
        }

        sampling_parser = RepeatedValueParser(partial(parse_with_defaults, defaults={}))
        options_parser = RepeatedValueParser(_parse_output_options)
        prompt_inputs = {}
        for index, prompt in enumerate(prompts):
            raw_options = {name: values[index] for name, values in output_arguments.items()}
            try:
                prompt_inputs[index] = PromptInput(
                    prompt=prompt,
                    sampling_params=sampling_parser.parse_value(raw_params[index]),
                    output_options=options_parser.parse_value(raw_options),
                    cache_salt=cache_salts[index],
                    media_sources=media_sources[index],
                )
            except ValueError as error:
                self._reject_prompt(index, error)
        return prompt_inputs

    def _reject_prompt(self, index: int, error: ValueError) -> None:
        result = SampleResult(prompt_index=index, finish_reason="abort", error=error)
        self._rejected_results.append(result)


class RepeatedValueParser(Generic[Parsed]):
    """Parses a run of equal values once. An adapter's prompts mostly have equal parameters."""

    def __init__(self, parse: Callable[[Any], Parsed]) -> None:
        self._parse = parse
        self._previous_value: Any = None
        self._previous_result: Parsed | None = None

    def parse_value(self, value: Any) -> Parsed:
        if self._previous_result is None or not is_equal(value, self._previous_value):
            self._previous_result = self._parse(value)
            self._previous_value = value
        return self._previous_result


def _parse_output_options(raw_options: Mapping[str, Any]) -> OutputOptions:
    fields = {
        "logprobs": raw_options["logprobs"],
        "top_logprobs_num": raw_options["top_logprobs_num"],
        "logprob_start_len": 0 if raw_options["return_prompt_logprobs"] else None,
        "return_kept_set": raw_options["return_sampling_mask"],
        "return_routed_experts": raw_options["return_routed_experts"],
    }
    return parse_struct(fields, OutputOptions, "submit_batch")

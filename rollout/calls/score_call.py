"""`Engine.score` and `Engine.async_score`: the logprobs of responses, as prompt logprobs."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from rollout.arguments import (
    Mask,
    Prompts,
    TemplateArgument,
    ToolsArgument,
    broadcast_per_prompt,
    convert_to_list,
    parse_template_variables,
    select_adapters,
    split_prompts,
)
from rollout.batch import RolloutBatch, check_batch, get_chat_flags, get_row_media
from rollout.calls.context import CallContext
from rollout.calls.report_builder import ReportBuilder
from rollout.calls.size_estimate import count_samples, is_large_call, is_large_update
from rollout.chat import is_reply_expected
from rollout.engine.request import OutputOptions, Sample, SamplingParams
from rollout.engine.validation import parse_struct
from rollout.groups import PartialGroup
from rollout.input_processor import InputProcessor
from rollout.media_prompt import attach_media
from rollout.prompt_input import PromptInput
from rollout.request_handle import RequestHandle, SampleUpdate
from rollout.stats import RolloutReport

PREFILL_ONLY = SamplingParams(max_new_tokens=0)


@dataclass(kw_only=True)
class ScoreArguments:
    """The unvalidated arguments of `Engine.score`."""

    prompts: Prompts | RolloutBatch
    responses: Prompts | None
    prompt_mask: Mask | None
    response_mask: Mask | None
    tools: ToolsArgument
    chat_template_kwargs: TemplateArgument
    temperature: float
    return_entropy: bool
    top_logprobs_num: int
    lora_path: str | Sequence[str | None] | None


@dataclass(kw_only=True)
class ScoreInputs:
    """Lists with one entry for each response to score."""

    prompts: list[Any]
    responses: list[Any]
    labels: Sequence[Any]
    template_variables: list[dict[str, Any] | None]
    chat_flags: list[bool]


class ScoreCall:
    """One call of `Engine.score` or `Engine.async_score`."""

    def __init__(self, context: CallContext, arguments: ScoreArguments, is_async: bool) -> None:
        self._context = context
        self._arguments = arguments
        self._handle = RequestHandle(waits_while_blocked=is_async)
        self._output_options = OutputOptions()
        self._labels: Sequence[Any] = ()
        self._scored_samples: SampleUpdate = {}

    def get_batch(self) -> RolloutBatch:
        self._set_samples()
        with self._context.call_runner.run_blocking(self._handle) as call:
            for update in call.updates:
                self._record_update(update)
        return self._build_batch(call.report)

    async def get_batch_async(self) -> RolloutBatch:
        report_builder = ReportBuilder(self._context.engine_loop, self._handle)
        samples: SampleUpdate = {}
        with self._submit_from_event_loop():
            async with aclosing(self._handle.iter_updates_async(report_admission=False)) as updates:
                async for update in updates:
                    samples |= update

        def finish_call() -> RolloutBatch:
            report_builder.record_update(samples)
            self._record_update(samples)
            return self._build_batch(report_builder.build_report())

        return await asyncio.to_thread(finish_call) if is_large_update(samples) else finish_call()

    def _submit_from_event_loop(self) -> AbstractContextManager[None]:
        """Build and submit a small call at once, and a large one in another thread."""
        call_runner = self._context.call_runner
        prompts = self._arguments.prompts
        responses = self._arguments.responses
        if isinstance(prompts, RolloutBatch):
            responses = prompts.response_ids
            prompts = prompts.prompt_ids
        if not any(is_large_call(values, None, None) for values in (prompts, responses)):
            self._set_samples()
            return call_runner.submit_call(self._handle)
        # Later calls' seeds depend on request ids, which must follow the order of calls.
        sample_count = count_samples(prompts, None)
        request_ids = self._context.sample_factory.reserve_request_ids(sample_count)
        set_samples = partial(self._set_samples, request_ids)
        return call_runner.submit_call(self._handle, build_in_background=set_samples)

    def _set_samples(self, reserved_ids: range | None = None) -> None:
        arguments = self._arguments
        raw_options = {
            "prompt_temperature": arguments.temperature,
            "return_entropy": arguments.return_entropy,
            "top_logprobs_num": arguments.top_logprobs_num,
        }
        with self._handle.capture_rejection():
            inputs = _split_inputs(arguments)
            self._labels = inputs.labels
            self._output_options = parse_struct(raw_options, OutputOptions, "score")
            samples = _build_samples(
                self._context.input_processor,
                inputs,
                self._output_options,
                arguments.lora_path,
                reserved_ids,
            )
            self._handle.set_samples(samples)

    def _record_update(self, update: SampleUpdate) -> None:
        for index, sample in update.items():
            self._scored_samples[index] = _convert_to_response(sample)

    def _build_batch(self, report: RolloutReport) -> RolloutBatch:
        groups = [
            PartialGroup(label=label, samples=[self._scored_samples[index]])
            for index, label in enumerate(self._labels)
        ]
        status = self._context.engine_loop.status
        batch = self._context.output_processor.build_batch(
            [group for group in groups if group.complete],
            unfinished=[group for group in groups if not group.complete],
            output_options=self._output_options,
            weight_version=self._handle.weight_version or status.weight_version,
            report=report,
            min_widths=self._get_input_widths(),
        )
        check_batch(batch, allow_unfinished=False)
        return batch

    def _get_input_widths(self) -> tuple[int, int]:
        """A selection from a batch may be wider than its longest row, and must keep its shape."""
        batch = self._arguments.prompts
        if not isinstance(batch, RolloutBatch):
            return 0, 0
        return batch.prompt_ids.shape[1], batch.response_ids.shape[1]


def _split_inputs(arguments: ScoreArguments) -> ScoreInputs:
    if isinstance(arguments.prompts, RolloutBatch):
        other_arguments = (arguments.responses, arguments.prompt_mask, arguments.response_mask)
        if any(value is not None for value in other_arguments):
            raise ValueError("score(batch) takes no responses, prompt_mask or response_mask")
        if arguments.tools is not None or arguments.chat_template_kwargs is not None:
            raise ValueError("score(batch) takes no tools or chat_template_kwargs")
        return _split_batch(arguments.prompts)
    if arguments.responses is None:
        raise ValueError("score needs prompts and responses, or one RolloutBatch")
    prompts, _ = split_prompts(arguments.prompts, "prompts", arguments.prompt_mask)
    responses, _ = split_prompts(
        arguments.responses, "responses", arguments.response_mask, "response_mask"
    )
    template_variables = parse_template_variables(
        arguments.tools, arguments.chat_template_kwargs, len(prompts)
    )
    return ScoreInputs(
        prompts=prompts,
        responses=broadcast_per_prompt(responses, len(prompts), "responses"),
        labels=range(len(prompts)),
        template_variables=template_variables,
        chat_flags=list(map(is_reply_expected, prompts, template_variables)),
    )


def _split_batch(batch: RolloutBatch) -> ScoreInputs:
    prompts, _ = split_prompts(batch.prompt_ids, "prompt_ids", batch.prompt_mask)
    responses, _ = split_prompts(
        batch.response_ids, "response_ids", batch.response_mask, "response_mask"
    )
    row_media = broadcast_per_prompt(get_row_media(batch), len(prompts), "the batch's media")
    return ScoreInputs(
        prompts=list(map(attach_media, prompts, row_media)),
        responses=broadcast_per_prompt(responses, len(prompts), "response_ids"),
        labels=broadcast_per_prompt(batch.labels, len(prompts), "labels"),
        template_variables=[None] * len(prompts),
        chat_flags=get_chat_flags(batch),
    )


def _build_samples(
    input_processor: InputProcessor,
    inputs: ScoreInputs,
    options: OutputOptions,
    lora_path: str | Sequence[str | None] | None,
    reserved_ids: range | None,
) -> list[Sample]:
    """Return one sample for each pair, whose prompt is the given prompt and its response."""
    prompt_tokenizer = input_processor.prompt_tokenizer
    sampling_params = select_adapters([PREFILL_ONLY] * len(inputs.prompts), lora_path)
    tokenizer = input_processor.multimodal_tokenizer
    prompt_inputs = []
    for index, prompt in enumerate(inputs.prompts):
        response = convert_to_list(inputs.responses[index])
        if not isinstance(response, list | tuple):
            raise ValueError(
                f"responses[{index}]: a response is a list of token ids, "
                f"not {type(response).__name__}"
            )
        template_variables = inputs.template_variables[index]
        try:
            prompt_token_ids, media = tokenizer.tokenize_prompt(prompt, template_variables)
            if template_variables is not None:
                prompt_tokenizer.check_template_variables(prompt, template_variables)
        except ValueError as error:
            raise ValueError(f"prompts[{index}]: {error}") from None
        prompt_input = PromptInput(
            prompt=attach_media([*prompt_token_ids.tolist(), *response], media),
            sampling_params=sampling_params[index],
            output_options=structs.replace(options, logprob_start_len=len(prompt_token_ids)),
            is_chat=inputs.chat_flags[index],
        )
        prompt_inputs.append(prompt_input)
    groups = input_processor.build_groups(prompt_inputs, "responses", reserved_ids)
    return [sample for (sample,) in groups]


def _convert_to_response(sample: Sample) -> Sample:
    """Return the sample as if its scored tokens had been generated."""
    request = sample.request
    details = sample.prompt_details
    prompt_token_ids = request.prompt_token_ids[: request.output_options.logprob_start_len]
    return replace(
        sample,
        request=replace(request, prompt_token_ids=prompt_token_ids),
        logprobs=np.array([detail.logprob for detail in details], np.float32),
        entropies=np.array([detail.entropy for detail in details], np.float32),
        output_details=details if request.output_options.top_logprobs_num > 0 else [],
        version_spans=((sample.weight_version, len(details)),),
    )

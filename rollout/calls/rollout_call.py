"""`Engine.rollout`: samples groups, filters them as they complete, and returns a padded batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from rollout.arguments import (
    Mask,
    Prompts,
    SamplingArgument,
    TemplateArgument,
    ToolsArgument,
    broadcast_per_prompt,
    parse_sampling_argument,
    parse_template_variables,
    split_prompts,
)
from rollout.batch import RolloutBatch, SampleError, check_batch
from rollout.calls.context import CallContext
from rollout.calls.version_resolver import VersionResolver
from rollout.engine.request import OutputOptions
from rollout.engine.validation import parse_struct
from rollout.engine.vllm_names import SAMPLING_KEY_EQUIVALENTS, reject_vllm_names
from rollout.groups import GroupCollector, PartialGroup
from rollout.media_prompt import parse_media_arguments
from rollout.prompt_input import PromptInput
from rollout.request_handle import RequestHandle
from rollout.stats import RolloutReport


@dataclass(kw_only=True)
class RolloutArguments:
    """The unvalidated arguments of `Engine.rollout`."""

    prompts: Prompts
    prompt_mask: Mask | None
    image_data: Any
    video_data: Any
    is_chat: bool | Sequence[bool] | None
    tools: ToolsArgument
    chat_template_kwargs: TemplateArgument
    sampling_params: SamplingArgument
    sampling_defaults: Mapping[str, Any]
    output_options: Mapping[str, Any]
    labels: Sequence[Any] | None
    unfinished: Sequence[PartialGroup]
    enough: int | None
    keep: Callable[[RolloutBatch], bool] | None


class RolloutCall:
    """One call of `Engine.rollout`."""

    def __init__(self, context: CallContext, arguments: RolloutArguments) -> None:
        self._context = context
        self._arguments = arguments
        self._handle = RequestHandle(waits_while_blocked=False)
        self._version_resolver = VersionResolver(context.engine_loop)
        self._output_options = OutputOptions()

    def generate_batch(self) -> RolloutBatch:
        arguments = self._arguments
        handle = self._handle
        with handle.capture_rejection():
            self._output_options = _parse_output_options(arguments.output_options)
            collector = GroupCollector(self._build_groups(), arguments.enough, self._should_keep)
            handle.set_samples(collector.incomplete_samples)

        has_filter = arguments.keep is not None
        with self._context.call_runner.run_blocking(handle, step_in_background=has_filter) as call:
            collector.filter_complete_groups()
            while not collector.should_stop:
                update = next(call.updates, None)
                if update is None:
                    break
                collector.apply_update(update)
            self._context.engine_loop.cancel_call(handle)
            for update in call.updates:  # The aborted samples, with their tokens so far.
                collector.apply_update(update)

        batch = self._build_batch(
            collector.get_kept_groups(), collector.get_unfinished_groups(), call.report
        )
        if collector.filter_error is not None:
            _raise_with_batch(collector.filter_error, batch)
        check_batch(batch, allow_unfinished=arguments.enough is not None)
        return batch

    def _build_groups(self) -> list[PartialGroup]:
        """Return the continued groups, followed by those of the new prompts."""
        arguments = self._arguments
        input_processor = self._context.input_processor
        enough = arguments.enough
        if enough is not None and not (isinstance(enough, int) and enough > 0):
            raise ValueError(f"enough must be a positive integer, not {enough!r}")
        prompt_inputs = self._build_prompt_inputs()
        labels: Sequence[Any] = range(len(prompt_inputs))
        if arguments.labels is not None:
            labels = broadcast_per_prompt(list(arguments.labels), len(prompt_inputs), "labels")

        groups = []
        for index, group in enumerate(arguments.unfinished):
            continued_group = input_processor.continue_group(group, index, self._output_options)
            groups.append(self._version_resolver.mark_group(continued_group))
        new_samples = input_processor.build_groups(prompt_inputs, "prompts")
        for label, samples in zip(labels, new_samples, strict=True):
            groups.append(PartialGroup(label=label, samples=samples))
        return groups

    def _build_prompt_inputs(self) -> list[PromptInput]:
        arguments = self._arguments
        prompts, is_single_prompt = split_prompts(
            arguments.prompts, "prompts", arguments.prompt_mask
        )
        sampling_params = parse_sampling_argument(
            arguments.sampling_params, len(prompts), arguments.sampling_defaults
        )
        chat_flags = broadcast_per_prompt(arguments.is_chat, len(prompts), "is_chat")
        template_variables = parse_template_variables(
            arguments.tools, arguments.chat_template_kwargs, len(prompts)
        )
        media_sources = parse_media_arguments(
            arguments.image_data, arguments.video_data, len(prompts), is_single_prompt
        )
        return [
            PromptInput(
                prompt=prompt,
                sampling_params=sampling_params[index],
                output_options=self._output_options,
                template_variables=template_variables[index],
                is_chat=chat_flags[index],
                media_sources=media_sources[index],
            )
            for index, prompt in enumerate(prompts)
        ]

    def _should_keep(self, group: PartialGroup) -> bool:
        keep = self._arguments.keep
        # A group with a failed sample is kept, so that `check_batch` raises its error.
        if keep is None or any(sample.error for sample in group.samples):
            return True
        return bool(keep(self._build_batch([group], [], RolloutReport())))

    def _build_batch(
        self, groups: list[PartialGroup], unfinished: list[PartialGroup], report: RolloutReport
    ) -> RolloutBatch:
        resolver = self._version_resolver
        status = self._context.engine_loop.status
        return self._context.output_processor.build_batch(
            [resolver.resolve_group(group) for group in groups],
            unfinished=[resolver.resolve_unfinished_group(group) for group in unfinished],
            output_options=self._output_options,
            weight_version=self._handle.weight_version or status.weight_version,
            report=report,
        )


def _parse_output_options(raw_options: Mapping[str, Any]) -> OutputOptions:
    if isinstance(raw_options["logprobs"], int):  # vLLM's `logprobs` is a number of tokens.
        reject_vllm_names(raw_options, SAMPLING_KEY_EQUIVALENTS, "rollout")
    return parse_struct(raw_options, OutputOptions, "rollout")


def _raise_with_batch(error: Exception, batch: RolloutBatch) -> NoReturn:
    """Raise the exception of `keep` with its own type, and with `batch` as an attribute."""
    if hasattr(error, "batch"):
        raise SampleError(f"keep raised {type(error).__name__}: {error}", batch) from error
    vars(error)["batch"] = batch
    error.add_note(
        "rollout() stopped because keep raised this. The exception's `batch` attribute has the "
        "groups that were kept, and `batch.unfinished` has those that were not yet filtered."
    )
    raise error

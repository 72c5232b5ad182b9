"""`Engine.encode` and `Engine.async_encode`: reward scores and embeddings."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rollout.arguments import (
    Mask,
    Prompts,
    TemplateArgument,
    ToolsArgument,
    parse_template_variables,
    split_prompts,
)
from rollout.batch import SampleError
from rollout.calls.context import CallContext
from rollout.calls.score_call import PREFILL_ONLY
from rollout.calls.size_estimate import count_samples, is_large_call
from rollout.chat import is_chat_prompt
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.request import OutputOptions, Sample
from rollout.media_prompt import has_media_parts
from rollout.prompt_input import PromptInput
from rollout.request_handle import RequestHandle, SampleUpdate

# A prefill stops before a prompt's last token, so one more token follows the pooled one.
TRAILING_TOKEN_ID = 0
MIN_EMBEDDING_NORM = 1e-12


@dataclass(kw_only=True)
class EncodeArguments:
    """The unvalidated arguments of `Engine.encode`."""

    prompt: Prompts
    dimensions: int | None
    normalize: bool
    prompt_mask: Mask | None
    tools: ToolsArgument
    chat_template_kwargs: TemplateArgument
    add_special_tokens: bool | None


class EncodeCall:
    """One call of `Engine.encode` or `Engine.async_encode`."""

    def __init__(
        self,
        context: CallContext,
        model_info: ModelInfo,
        arguments: EncodeArguments,
        is_async: bool,
    ) -> None:
        self._context = context
        self._arguments = arguments
        self._handle = RequestHandle(waits_while_blocked=is_async)
        self._hidden_size = model_info.spec.hidden_size
        self._is_classifier = bool(model_info.labels)
        # A classifier of transformers reads the last token that is not this one.
        self._skipped_token_id = None
        if self._is_classifier:
            self._skipped_token_id = model_info.hf_config.to_dict().get("pad_token_id")
        self._is_single_prompt = False

    def get_results(self) -> Any:
        self._set_samples()
        samples: SampleUpdate = {}
        with self._context.call_runner.run_blocking(self._handle) as call:
            for update in call.updates:
                samples |= update
        return self._format_results(samples)

    async def get_results_async(self) -> Any:
        prompt = self._arguments.prompt
        is_large = is_large_call(prompt, None, None)
        build_in_background = None
        if is_large:
            # Later calls' seeds depend on request ids, which must follow the order of calls.
            request_ids = self._context.sample_factory.reserve_request_ids(
                count_samples(prompt, None)
            )
            build_in_background = partial(self._set_samples, request_ids)
        else:
            self._set_samples()
        samples: SampleUpdate = {}
        with self._context.call_runner.submit_call(self._handle, build_in_background):
            async with aclosing(self._handle.iter_updates_async(report_admission=False)) as updates:
                async for update in updates:
                    samples |= update
        if is_large:
            return await asyncio.to_thread(self._format_results, samples)
        return self._format_results(samples)

    def _set_samples(self, reserved_ids: range | None = None) -> None:
        arguments = self._arguments
        with self._handle.capture_rejection():
            self._check_dimensions()
            prompts, self._is_single_prompt = split_prompts(
                arguments.prompt, "prompt", arguments.prompt_mask
            )
            template_variables = parse_template_variables(
                arguments.tools, arguments.chat_template_kwargs, len(prompts)
            )
            prompt_inputs = []
            for index, prompt in enumerate(prompts):
                try:
                    token_ids = self._tokenize_prompt(prompt, template_variables[index])
                except ValueError as error:
                    raise ValueError(f"prompt[{index}]: {error}") from None
                prompt_input = PromptInput(
                    prompt=[*token_ids, TRAILING_TOKEN_ID],
                    sampling_params=PREFILL_ONLY,
                    output_options=OutputOptions(
                        logprob_start_len=len(token_ids), return_pooled_output=True
                    ),
                )
                prompt_inputs.append(prompt_input)
            groups = self._context.input_processor.build_groups(
                prompt_inputs, "prompt", reserved_ids
            )
            self._handle.set_samples([sample for (sample,) in groups])

    def _check_dimensions(self) -> None:
        dimensions = self._arguments.dimensions
        if dimensions is None:
            return
        if self._is_classifier:
            raise ValueError("dimensions does not apply to a sequence classification model")
        if type(dimensions) is not int or not 1 <= dimensions <= self._hidden_size:
            raise ValueError(
                f"dimensions={dimensions!r} must be an integer from 1 to {self._hidden_size}"
            )

    def _tokenize_prompt(self, prompt: Any, variables: dict[str, Any] | None) -> Sequence[int]:
        """Return the ids up to and including the token whose hidden state is pooled."""
        if is_chat_prompt(prompt) and has_media_parts(prompt):
            raise ValueError("encode takes only text, but the chat has an image or a video")
        prompt_tokenizer = self._context.input_processor.prompt_tokenizer
        token_ids: list[int] = prompt_tokenizer.tokenize_prompt(
            prompt,
            {"add_generation_prompt": False, **(variables or {})},
            self._arguments.add_special_tokens,
        ).tolist()
        if variables is not None:
            prompt_tokenizer.check_template_variables(prompt, variables)
        while len(token_ids) > 1 and token_ids[-1] == self._skipped_token_id:
            token_ids.pop()
        context_length = self._context.engine_loop.status.context_length
        if len(token_ids) == context_length:
            raise ValueError(
                f"the prompt has {len(token_ids)} tokens, but must be shorter than the model's "
                f"context length (context_length={context_length})"
            )
        return token_ids

    def _format_results(self, samples: SampleUpdate) -> Any:
        results = [self._format_result(index, samples[index]) for index in range(len(samples))]
        return results[0] if self._is_single_prompt else results

    def _format_result(self, index: int, sample: Sample) -> dict[str, Any]:
        output = sample.pooled_output
        if output is None or sample.error is not None:
            raise SampleError(f"prompt[{index}] failed: {sample.error or 'it was aborted'}")
        output = output[: self._arguments.dimensions]
        if self._arguments.normalize and not self._is_classifier:
            output = output / max(float(np.linalg.norm(output)), MIN_EMBEDDING_NORM)
        meta_info = {
            "prompt_tokens": sample.request.prompt_length - 1,
            "cached_tokens": sample.cached_token_count,
            "weight_version": sample.weight_version,
        }
        return {"embedding": output.tolist(), "meta_info": meta_info}

"""`Engine.generate` and `Engine.async_generate`, with and without streaming."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractContextManager, aclosing
from functools import partial

from rollout import sglang_format
from rollout.calls.context import CallContext
from rollout.calls.generate_arguments import GenerateArguments, parse_generate_arguments
from rollout.calls.size_estimate import count_samples, is_large_call, is_large_update
from rollout.engine.request import Sample
from rollout.media_prompt import is_given
from rollout.request_handle import RequestHandle, SampleUpdate
from rollout.sample_names import SampleNames
from rollout.sample_output import OutputText
from rollout.sglang_format import GenerateResult

CHUNKS_PER_LOOP_ITERATION = 256  # After this many stream chunks, other tasks get to run.


class GenerateCall:
    """One call of `Engine.generate` or `Engine.async_generate`."""

    def __init__(self, context: CallContext, arguments: GenerateArguments, is_async: bool) -> None:
        self._context = context
        self._arguments = arguments
        self._token_bytes = context.output_processor.token_bytes
        self._handle = RequestHandle(waits_while_blocked=is_async)
        self._sample_ids: list[str] = []
        self._return_logprob_flags: list[bool] = []  # For each sample.
        self._is_single_sample = False
        self._stream_texts: dict[int, OutputText] = {}  # Of unfinished samples, by index.

    def get_results(self) -> GenerateResult | list[GenerateResult]:
        self._build_samples()
        results: dict[int, GenerateResult] = {}
        with self._context.call_runner.run_blocking(self._handle) as call:
            for update in call.updates:  # Formatting overlaps with the device's queued steps.
                results |= self._format_update(update)
        return self._order_results(results)

    async def get_results_async(self) -> GenerateResult | list[GenerateResult]:
        results: dict[int, GenerateResult] = {}
        with self._submit_from_event_loop():
            async with aclosing(self._handle.iter_updates_async(report_admission=False)) as updates:
                async for update in updates:
                    results |= await self._format_update_async(update)
        return self._order_results(results)

    def start_stream(self) -> Iterator[GenerateResult]:
        """Return the chunks of an admitted call. Closing the iterator aborts the call."""
        chunks = self._iter_chunks()
        next(chunks)
        return chunks

    async def start_stream_async(self) -> AsyncGenerator[GenerateResult]:
        """Return the chunks of an admitted call. Closing the iterator aborts the call."""
        chunks = self._iter_chunks_async()
        await anext(chunks)
        return chunks

    def _iter_chunks(self) -> Iterator[GenerateResult]:
        """Yield a placeholder on admission, and then the chunks."""
        self._build_samples()
        with self._context.call_runner.run_blocking(
            self._handle, show_progress=False, step_in_background=True
        ) as call:
            yield {}
            for update in call.updates:
                for index, result in self._format_update(update).items():
                    yield result | {"index": index}

    async def _iter_chunks_async(self) -> AsyncGenerator[GenerateResult]:
        """Yield a placeholder on admission, and then the chunks."""
        with self._submit_from_event_loop():
            async with aclosing(self._handle.iter_updates_async(report_admission=True)) as updates:
                await anext(updates)
                yield {}
                async for update in updates:
                    results = await self._format_update_async(update)
                    for chunk_count, (index, result) in enumerate(results.items(), start=1):
                        yield result | {"index": index}
                        if chunk_count % CHUNKS_PER_LOOP_ITERATION == 0:
                            await asyncio.sleep(0)

    def _submit_from_event_loop(self) -> AbstractContextManager[None]:
        """Build and submit a small call at once, and a large one in another thread."""
        arguments = self._arguments
        call_runner = self._context.call_runner
        prompts = arguments.prompts
        has_media = is_given(arguments.image_data) or is_given(arguments.video_data)
        is_large = is_large_call(prompts, arguments.sampling_params, arguments.token_ids_logprob)
        if not is_large and not has_media:
            self._build_samples()
            return call_runner.submit_call(self._handle)
        # Seeds depend on request ids, which must follow the order of calls and not of threads.
        sample_count = count_samples(prompts, arguments.sampling_params)
        request_ids = self._context.sample_factory.reserve_request_ids(sample_count)
        build_samples = partial(self._build_samples, request_ids)
        return call_runner.submit_call(self._handle, build_in_background=build_samples)

    def _build_samples(self, reserved_ids: range | None = None) -> None:
        with self._handle.capture_rejection():
            if self._arguments.return_text_offsets and self._token_bytes is None:
                raise ValueError("return_text_offsets needs a tokenizer, and the engine has none")
            inputs = parse_generate_arguments(self._arguments)
            groups = self._context.input_processor.build_groups(
                inputs.prompt_inputs, self._arguments.prompt_field, reserved_ids
            )
            samples: list[Sample] = []
            for group, return_logprob in zip(groups, inputs.return_logprob_flags, strict=True):
                samples += group
                self._return_logprob_flags += [return_logprob] * len(group)
            names = SampleNames(inputs.rids, [len(group) for group in groups])
            self._sample_ids = names.sample_ids
            self._is_single_sample = inputs.is_single_prompt and len(samples) == 1
            self._handle.set_samples(samples, names)

    async def _format_update_async(self, update: SampleUpdate) -> dict[int, GenerateResult]:
        if is_large_update(update):
            return await asyncio.to_thread(self._format_update, update)
        return self._format_update(update)

    def _format_update(self, update: SampleUpdate) -> dict[int, GenerateResult]:
        return {index: self._format_sample(index, sample) for index, sample in update.items()}

    def _format_sample(self, index: int, sample: Sample) -> GenerateResult:
        result = sglang_format.format_result(
            sample,
            sample_id=self._sample_ids[index],
            return_logprob=self._return_logprob_flags[index],
            latency_seconds=time.perf_counter() - self._handle.start_time,
        )
        if self._token_bytes is None:
            return result
        return_offsets = self._arguments.return_text_offsets
        output_text = self._stream_texts.pop(index, None)
        if output_text is None:
            output_text = OutputText(self._token_bytes, sample.request, return_offsets)
        if sample.finish_reason is None:
            self._stream_texts[index] = output_text
        text = output_text.update_text(sample)
        if return_offsets:
            result["meta_info"]["output_text_offsets"] = output_text.token_offsets.copy()
        return {"text": text, **result}

    def _order_results(
        self, results: dict[int, GenerateResult]
    ) -> GenerateResult | list[GenerateResult]:
        if self._is_single_sample:
            return results[0]
        return [results[index] for index in range(len(results))]

"""Runs a server's batches of requests on one worker, and returns each sample when it finishes.

This code shares the GIL with the engine loop, so it creates no Python object per token.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

import numpy as np

from rollout import Engine, SampleResult
from rollout.trainers.verl.messages import GenerateRequest, GenerateResponse

RESPONSE_BATCH_SECONDS = 0.002  # responses within this interval are sent in one message


class RequestRunner:
    """Submits requests to the engine, and passes their responses to `send_responses`."""

    def __init__(
        self,
        engine: Engine,
        send_responses: Callable[[list[GenerateResponse]], object],
        return_routed_experts: bool,
    ) -> None:
        self._engine = engine
        self._send_responses = send_responses
        self._return_routed_experts = return_routed_experts
        self._pending_responses: list[GenerateResponse] = []
        # The event loop holds only weak references to tasks.
        self._collection_tasks: set[asyncio.Task[None]] = set()

    def submit_requests(self, requests: list[GenerateRequest]) -> None:
        """Make one collective call, even if `requests` is empty. Needs a running event loop."""
        # Equal prompts share one array, which the engine validates once.
        prompts = {
            request.prompt_bytes: np.frombuffer(request.prompt_bytes, np.int32)
            for request in requests
        }
        has_media = any(request.images or request.videos for request in requests)
        result_batches = self._engine.submit_batch(
            [prompts[request.prompt_bytes] for request in requests],
            [request.sampling_params for request in requests],
            logprobs=[request.logprob_kind for request in requests],
            top_logprobs_num=[request.top_logprob_count for request in requests],
            return_prompt_logprobs=[request.return_prompt_logprobs for request in requests],
            return_routed_experts=self._return_routed_experts,
            image_data=[request.images for request in requests] if has_media else None,
            video_data=[request.videos for request in requests] if has_media else None,
            mm_processor_kwargs=[request.processor_kwargs for request in requests],
        )
        task = asyncio.create_task(self._collect_results(requests, result_batches))
        self._collection_tasks.add(task)
        task.add_done_callback(self._collection_tasks.discard)

    async def _collect_results(
        self, requests: list[GenerateRequest], result_batches: AsyncIterator[list[SampleResult]]
    ) -> None:
        unanswered_requests = dict(enumerate(requests))
        try:
            async for results in result_batches:
                for result in results:
                    request = requests[result.prompt_index]
                    self._queue_response(self._build_response(request, result))
                    del unanswered_requests[result.prompt_index]
        except Exception as error:
            for request in unanswered_requests.values():
                response = GenerateResponse(request_index=request.request_index, error=error)
                self._queue_response(response)

    def _build_response(self, request: GenerateRequest, result: SampleResult) -> GenerateResponse:
        # A failed sample must be an error, because verl retries an aborted one without limit.
        if result.error is not None:
            return GenerateResponse(request_index=request.request_index, error=result.error)
        response = GenerateResponse(
            request_index=request.request_index,
            token_bytes=result.token_ids.tobytes(),
            logprob_bytes=result.logprobs.tobytes(),
            finish_reason=result.finish_reason,
            preemption_count=result.preemption_count,
            cached_token_count=result.cached_token_count,
            routed_experts=result.routed_experts,
        )
        if request.return_prompt_logprobs:
            response.prompt_fields = _build_prompt_fields(request, result)
        elif result.top_logprobs is not None:
            token_ids, logprobs = result.top_logprobs
            # Score centering renormalizes the trainer's logprobs at each token whose top-k ids
            # include all that could be sampled. A logprob of -inf among them proves that.
            is_support_complete = np.asarray(np.isneginf(logprobs).any(axis=1))
            is_support_complete |= request.top_logprob_count >= self._engine.vocab_limit
            response.top_logprob_fields = {
                "response_topk_ids": token_ids,
                "response_topk_log_probs": logprobs,
                "response_support_complete": is_support_complete,
            }
        return response

    def _queue_response(self, response: GenerateResponse) -> None:
        if not self._pending_responses:
            asyncio.get_running_loop().call_later(RESPONSE_BATCH_SECONDS, self._flush_responses)
        self._pending_responses.append(response)

    def _flush_responses(self) -> None:
        responses = self._pending_responses
        self._pending_responses = []
        self._send_responses(responses)


def _build_prompt_fields(request: GenerateRequest, result: SampleResult) -> dict[str, np.ndarray]:
    """Return the prompt's top-k ids and logprobs or, if k is 0, those of its actual tokens.

    Row t describes the token after position t, so the last row is zeros.
    """
    if result.prompt_logprobs is None:  # aborted before its prefill
        return {}
    if result.prompt_top_logprobs is None:
        token_ids = np.frombuffer(request.prompt_bytes, np.int32)[1:, None]
        logprobs = result.prompt_logprobs[:, None]
    else:
        token_ids, logprobs = result.prompt_top_logprobs
    last_row_padding = ((0, 1), (0, 0))
    return {
        "prompt_ids": np.pad(token_ids, last_row_padding),
        "prompt_logprobs": np.pad(logprobs, last_row_padding),
    }

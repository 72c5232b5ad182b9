"""The Ray actor that verl's agent loops call once per sample, and that batches those calls."""

import asyncio
import gc
import hashlib
import itertools
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

from verl.workers.rollout.replica import TokenOutput

from rollout.trainers.verl import VERL
from rollout.trainers.verl.messages import GenerateRequest, GenerateResponse
from rollout.trainers.verl.sampling import build_request
from rollout.trainers.verl.worker_calls import call_adapter

# Generation starts while later requests are preprocessed, and messages between ranks stay small.
MAX_MEDIA_BATCH_SIZE = 64
BATCH_INTERVAL_SECONDS = 0.01  # turns a burst of calls into a few large prefill batches
HEALTH_CHECK_INTERVAL_SECONDS = 5.0
STOP_REASONS = {"stop": "completed", "length": "length", "abort": "aborted"}


@dataclass(slots=True, kw_only=True)
class PendingCall:
    """A call of `generate` that has no response yet."""

    request: GenerateRequest
    verl_request_id: str
    response: asyncio.Future[GenerateResponse]
    global_step: int = 0  # of the weights that serve it, set when it leaves the queue

    def set_response(self, response: GenerateResponse) -> None:
        if not self.response.cancelled():
            self.response.set_result(response)


class ReplicaServer:
    """Implements verl's rollout server interface for one replica.

    Requests are queued here while the engine is asleep or paused, so they never reach a worker
    that is training.
    """

    def __init__(self, config: Any, workers: list[Any]) -> None:
        self._config = config
        self._workers = workers
        self._request_indices = itertools.count()
        self._queued_calls: list[PendingCall] = []
        self._running_calls: dict[int, PendingCall] = {}  # by request index
        self._is_asleep = False
        self._is_paused = False
        self._is_rejecting = False
        self._global_step = 0
        self._seed_use_counts: Counter[bytes] = Counter()
        # All workers must execute calls in the same order, and Ray does not order the calls of an
        # async actor.
        self._worker_lock = asyncio.Lock()
        self._submit_task: asyncio.Task[None] | None = None
        self._health_check_task: asyncio.Task[None] | None = None
        # Otherwise a burst of calls triggers garbage collections that scan all of verl's imports.
        gc.freeze()

    # Called by verl.

    async def generate(
        self,
        request_id: str,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        session_id: str | None = None,
        image_data: list[Any] | None = None,
        video_data: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **other_inputs: Any,
    ) -> TokenOutput:
        """Generate one sample.

        `session_id` is unused: it selects among data-parallel engines, and a replica has only one.
        """
        for name, value in other_inputs.items():
            if value:
                VERL.raise_unsupported(
                    name, "...", "the engine accepts only text, images and videos"
                )
        request_index = next(self._request_indices)
        request = build_request(self._config, request_index, prompt_ids, sampling_params)
        request.images = image_data
        request.videos = video_data
        request.processor_kwargs = mm_processor_kwargs
        call = PendingCall(
            request=request,
            verl_request_id=request_id,
            response=asyncio.get_running_loop().create_future(),
        )
        self._queued_calls.append(call)
        self._process_queue()
        response = await call.response
        if response.error is not None:
            raise response.error
        return _build_token_output(
            response, call.global_step, return_logprobs=bool(sampling_params.get("logprobs"))
        )

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Abort running requests. Queue new ones, or abort them too if `reject_request` is set."""
        self._is_paused = True
        self._is_rejecting = reject_request
        self._process_queue()
        await self._call_workers("abort_all_requests")

    async def resume_generation(self) -> None:
        self._is_paused = False
        self._is_rejecting = False
        self._process_queue()

    async def sleep(self) -> None:
        if self._config.free_cache_engine:
            self._is_asleep = True
            await self._call_workers("release_memory")

    async def wake_up(self) -> None:
        await self._call_workers("resume_memory")
        await self.mark_awake()

    async def release_kv_cache(self) -> None:
        if self._config.free_cache_engine:
            self._is_asleep = True
            await self._call_workers("release_kv_cache")

    async def resume_kv_cache(self) -> None:
        await self.wake_up()

    async def clear_kv_cache(self) -> None:
        await self._call_workers("flush_cache")

    async def start_profile(self, **_profiler_options: Any) -> None:
        await self._call_workers("start_profile")

    async def stop_profile(self) -> None:
        await self._call_workers("stop_profile")

    # Called by the replica's first worker.

    async def deliver_responses(self, responses: list[GenerateResponse]) -> None:
        for response in responses:
            # A failed health check may already have answered the call.
            call = self._running_calls.pop(response.request_index, None)
            if call is not None:
                call.set_response(response)

    async def set_global_step(self, global_step: int) -> None:
        self._global_step = global_step
        self._seed_use_counts.clear()

    async def mark_awake(self) -> None:
        self._is_asleep = False
        self._process_queue()

    def _process_queue(self) -> None:
        while self._is_rejecting and self._queued_calls:
            call = self._queued_calls.pop()
            call.global_step = self._global_step
            call.set_response(
                GenerateResponse(request_index=call.request.request_index, finish_reason="abort")
            )
        if self._can_submit() and (self._submit_task is None or self._submit_task.done()):
            self._submit_task = asyncio.create_task(self._submit_queued_calls())
        if self._health_check_task is None:
            self._health_check_task = asyncio.create_task(self._run_health_checks())

    def _can_submit(self) -> bool:
        return bool(self._queued_calls) and not self._is_asleep and not self._is_paused

    async def _submit_queued_calls(self) -> None:
        while self._can_submit():
            async with self._worker_lock:
                # The state may have changed while this task waited for the lock.
                if self._can_submit():
                    await self._submit_batch(self._pop_queued_calls())
            await asyncio.sleep(BATCH_INTERVAL_SECONDS)

    def _pop_queued_calls(self) -> list[PendingCall]:
        calls = self._queued_calls
        has_media = any(call.request.images or call.request.videos for call in calls)
        call_count = MAX_MEDIA_BATCH_SIZE if has_media else len(calls)
        self._queued_calls = calls[call_count:]
        return calls[:call_count]

    async def _submit_batch(self, calls: list[PendingCall]) -> None:
        """Send the requests to the first worker. The others join the collective call with none."""
        for call in calls:
            call.global_step = self._global_step
            self._running_calls[call.request.request_index] = call
            if self._config.full_determinism:
                call.request.sampling_params.setdefault("sampling_seed", self._derive_seed(call))
        requests = [call.request for call in calls]
        try:
            submissions = [
                worker.__ray_call__.remote(
                    call_adapter, "submit_requests", requests if rank == 0 else []
                )
                for rank, worker in enumerate(self._workers)
            ]
            await asyncio.gather(*submissions)
        except Exception as error:
            await self._fail_requests([request.request_index for request in requests], error)

    def _derive_seed(self, call: PendingCall) -> int:
        """Derive a seed from `config.seed`, the global step, the request id and the prompt.

        verl may give all samples of a prompt one request id, so each repeat gets the next seed.
        """
        seed_inputs = (self._config.seed, self._global_step, call.verl_request_id)
        hasher = hashlib.blake2b(repr(seed_inputs).encode(), digest_size=7)
        hasher.update(call.request.prompt_bytes)
        digest = hasher.digest()
        self._seed_use_counts[digest] += 1
        return int.from_bytes(digest) + self._seed_use_counts[digest]

    async def _run_health_checks(self) -> None:
        """Fail the running requests if a worker has died, since it sends no more responses."""
        while True:
            await asyncio.sleep(HEALTH_CHECK_INTERVAL_SECONDS)
            try:
                if self._running_calls:
                    await self._call_workers_without_lock("check_health")
            except Exception as error:
                await self._fail_requests(list(self._running_calls), error)

    async def _fail_requests(self, request_indices: list[int], error: Exception) -> None:
        await self.deliver_responses(
            [GenerateResponse(request_index=index, error=error) for index in request_indices]
        )

    async def _call_workers(self, method_name: str) -> None:
        async with self._worker_lock:
            await self._call_workers_without_lock(method_name)

    async def _call_workers_without_lock(self, method_name: str) -> None:
        calls = [worker.__ray_call__.remote(call_adapter, method_name) for worker in self._workers]
        await asyncio.gather(*calls)


def _build_token_output(
    response: GenerateResponse, global_step: int, return_logprobs: bool
) -> TokenOutput:
    extra_fields = {
        "global_steps": global_step,
        "num_cached_tokens": response.cached_token_count,
        **{name: values.tolist() for name, values in response.prompt_fields.items()},
        **response.top_logprob_fields,
    }
    return TokenOutput(
        token_ids=array("i", response.token_bytes).tolist(),
        log_probs=array("f", response.logprob_bytes).tolist() if return_logprobs else None,
        routed_experts=response.routed_experts,
        stop_reason=STOP_REASONS[response.finish_reason],
        num_preempted=response.preemption_count,
        extra_fields=extra_fields,
    )

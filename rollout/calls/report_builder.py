"""Collects the `RolloutReport` of one call."""

import time

from rollout.engine_loop import EngineLoop
from rollout.request_handle import RequestHandle, SampleUpdate
from rollout.stats import RolloutReport, SampleTotals


class ReportBuilder:
    """Create it before the call is submitted, and pass it every update."""

    def __init__(self, engine_loop: EngineLoop, handle: RequestHandle) -> None:
        self._engine_loop = engine_loop
        self._start_time = handle.start_time
        self._initial_device_seconds = engine_loop.status.device_seconds
        self._response_lengths: list[int] = []
        self._truncated_count = 0
        self._totals = SampleTotals()
        for sample in handle.samples:
            if sample.is_prefilled:
                self._totals.subtract_earlier_decoding(sample)

    def record_update(self, update: SampleUpdate) -> None:
        for sample in update.values():
            finish_reason = sample.finish_reason
            if finish_reason is None:
                continue
            self._totals.add_sample(sample)
            # A request that only scores its prompt also ends with the reason "length".
            if finish_reason != "abort" and sample.request.sampling_params.max_new_tokens != 0:
                self._response_lengths.append(len(sample.logprobs))
                if finish_reason == "length":
                    self._truncated_count += 1

    def build_report(self) -> RolloutReport:
        totals = self._totals
        lengths = self._response_lengths
        device_seconds = {
            phase: total_seconds - self._initial_device_seconds[phase]
            for phase, total_seconds in self._engine_loop.status.device_seconds.items()
        }
        return RolloutReport(
            prompt_tokens=totals.prompt_tokens,
            cached_tokens=totals.cached_tokens,
            generated_tokens=totals.generated_tokens,
            preemptions=totals.preemptions,
            seconds=time.perf_counter() - self._start_time,
            prefill_seconds=device_seconds["prefill"],
            decode_seconds=device_seconds["decode"],
            draft_checks=totals.draft_checks,
            accepted_drafts=totals.accepted_drafts,
            draft_training_seconds=device_seconds["draft_training"],
            sample_count=totals.finished + totals.aborted,
            response_count=len(lengths),
            truncated_count=self._truncated_count,
            min_response_length=min(lengths, default=0),
            mean_response_length=sum(lengths) / max(len(lengths), 1),
            max_response_length=max(lengths, default=0),
        )

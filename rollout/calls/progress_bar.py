"""The progress bar of a blocking call."""

import time
from typing import Self

from tqdm import tqdm

from rollout.request_handle import RequestHandle, SampleUpdate

DELAY_SECONDS = 2


class ProgressBar:
    """Counts finished samples and their tokens. It appears only on a terminal.

    Create it before the call is submitted. The tokens of a running sample stay in the scheduler,
    so they are counted when it finishes.
    """

    def __init__(self, handle: RequestHandle, is_enabled: bool) -> None:
        self._start_time = handle.start_time
        self._bar = tqdm(
            total=len(handle.samples),
            unit="sample",
            delay=DELAY_SECONDS,
            leave=False,
            disable=None if is_enabled else True,  # None shows the bar only on a terminal.
        )
        self._prompt_token_count = 0
        self._generated_token_count = 0
        self._earlier_token_counts: list[int] = []  # Not zero for a continued sample.
        if not self._bar.disable:
            self._earlier_token_counts = [len(sample.logprobs) for sample in handle.samples]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()

    def record_update(self, update: SampleUpdate) -> None:
        if self._bar.disable:
            return
        finished_count = 0
        for index, sample in update.items():
            if sample.finish_reason is not None:
                finished_count += 1
                new_token_count = len(sample.logprobs) - self._earlier_token_counts[index]
                self._generated_token_count += new_token_count
                self._prompt_token_count += sample.request.prompt_length
        self._bar.set_postfix_str(self._format_token_counts(), refresh=False)
        self._bar.update(finished_count)

    def _format_token_counts(self) -> str:
        # A call that only scores generates nothing.
        token_count = self._generated_token_count or self._prompt_token_count
        unit = "tokens" if self._generated_token_count else "prompt tokens"
        rate = token_count / (time.perf_counter() - self._start_time)
        return f"{token_count:,} {unit}, {rate:,.0f} tokens/s"

"""Token and sample counts of one call and of the whole engine. The field names are public."""

from dataclasses import asdict, dataclass

from rollout.engine.request import Sample


@dataclass(kw_only=True)
class SampleTotals:
    """Sums over samples that have finished or were aborted."""

    finished: int = 0
    aborted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_checks: int = 0
    accepted_drafts: int = 0

    def add_sample(self, sample: Sample) -> None:
        if sample.finish_reason == "abort":
            self.aborted += 1
        else:
            self.finished += 1
        self.prompt_tokens += sample.request.prompt_length
        self.cached_tokens += sample.cached_token_count
        self.generated_tokens += len(sample.logprobs)
        self.preemptions += sample.preemption_count
        self.draft_checks += sample.verify_step_count
        self.accepted_drafts += sample.accepted_draft_count

    def subtract_earlier_decoding(self, sample: Sample) -> None:
        """Exclude what a continued sample generated in earlier calls, whose reports counted it."""
        self.generated_tokens -= len(sample.logprobs)
        self.preemptions -= sample.preemption_count
        self.draft_checks -= sample.verify_step_count
        self.accepted_drafts -= sample.accepted_draft_count


@dataclass(kw_only=True)
class Load(SampleTotals):
    """The result of `Engine.load`: the current load, and totals since the engine started."""

    running: int  # Samples.
    waiting: int
    paused: bool
    kv_tokens: int  # Held by running samples.
    kv_capacity: int


@dataclass
class RolloutReport:
    """The token counts, the times and the response lengths of one call.

    A response is a sample that reached a stop or its length limit during the call, even if `keep`
    dropped it. Its length includes the tokens of earlier calls. `score` has no responses.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0  # Prompt tokens whose KV was reused.
    generated_tokens: int = 0
    preemptions: int = 0
    seconds: float = 0.0
    prefill_seconds: float = 0.0  # Device time, which includes concurrent calls.
    decode_seconds: float = 0.0
    draft_checks: int = 0  # Verification steps, summed over the samples.
    accepted_drafts: int = 0  # Tokens in addition to the one that every step yields.
    draft_training_seconds: float = 0.0  # Part of `seconds`.
    sample_count: int = 0  # Includes aborted samples.
    response_count: int = 0
    truncated_count: int = 0  # Responses with the finish reason "length".
    min_response_length: int = 0
    mean_response_length: float = 0.0
    max_response_length: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_check(self) -> float:
        """The mean number of tokens that a verification step yields."""
        return 1 + self.accepted_drafts / max(self.draft_checks, 1)

    @property
    def mean_prompt_length(self) -> float:
        return self.prompt_tokens / max(self.sample_count, 1)

    @property
    def truncation_rate(self) -> float:
        """The fraction of the responses that reached their length limit."""
        return self.truncated_count / max(self.response_count, 1)

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Return every field and property as a number, for a logger. The keys never vary."""
        metrics = asdict(self) | {
            "tokens_per_second": self.tokens_per_second,
            "tokens_per_check": self.tokens_per_check,
            "mean_prompt_length": self.mean_prompt_length,
            "truncation_rate": self.truncation_rate,
        }
        return {prefix + name: value for name, value in metrics.items()}

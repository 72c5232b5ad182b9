"""Generation requests, their parameters, and the samples that they produce."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rollout.engine.grammar import CompiledGrammar, GrammarKind, GrammarSource
from rollout.engine.media import PromptMedia
from rollout.engine.validation import parse_struct

MAX_STOP_ID_COUNT = 64
MAX_BIAS_COUNT = 1024
MAX_GRAMMAR_LENGTH = 1 << 17  # In characters.
GRAMMAR_KEYS = get_args(GrammarKind)
JSON_GRAMMAR_KEYS = ("json_schema", "structural_tag")  # A caller may give these as dicts.
MAX_SAMPLE_COUNT = 1 << 20
MAX_INT64 = (1 << 63) - 1  # The largest integer that a message to a worker can carry.
MIN_SAMPLING_TEMPERATURE = 1e-6  # Lower temperatures select greedy decoding.
EMPTY_FLOATS = np.empty(0, np.float32)

TokenIds = NDArray[np.int32]
NonNegativeInt = Annotated[int, Meta(ge=0, le=MAX_INT64)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
AdapterName = Annotated[str, Meta(min_length=1, max_length=1024)]
GrammarText = Annotated[str, Meta(max_length=MAX_GRAMMAR_LENGTH)]
# The distribution that a logprob refers to:
#   sampled: the one that the token is sampled from, after top-k, top-p and min-p.
#   temperature: the same, but before top-k, top-p and min-p.
#   policy: the model's logits divided by the temperature, without any bias, penalty or grammar.
#   raw: the model's logits.
LogprobKind = Literal["sampled", "temperature", "policy", "raw"]
FinishReason = Literal["stop", "length", "abort"]


class SamplingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sampling parameters, under SGLang's names.

    The defaults leave the model's distribution unchanged. The checkpoint's generation config does
    not override them.
    """

    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLE_COUNT)] = 1
    max_new_tokens: NonNegativeInt | None = 128
    min_new_tokens: NonNegativeInt = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INT64)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=2)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[NonNegativeInt, float], Meta(max_length=MAX_BIAS_COUNT)] = {}
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=64)] = ()
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    ignore_eos: bool = False
    sampling_seed: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    stream_interval: Annotated[int, Meta(ge=1, le=1 << 30)] = 1
    json_schema: GrammarText | None = None
    regex: GrammarText | None = None
    ebnf: GrammarText | None = None
    choice: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    structural_tag: GrammarText | None = None
    lora_path: AdapterName | None = None  # The name of a loaded adapter. None: the base model.

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"`min_new_tokens` ({self.min_new_tokens}) exceeds `max_new_tokens` "
                f"({self.max_new_tokens})"
            )
        for stop_string in self.stop_strings:
            # A lone surrogate raises ValueError here, instead of failing a whole step later.
            stop_string.encode()
        for token_id, bias in self.logit_bias.items():
            if not bias < 1e9:  # Also rejects NaN.
                raise ValueError(
                    "each value of `logit_bias` must be a number below 1e9, or -inf, "
                    f"but token id {token_id} has {bias}"
                )
        self._validate_grammar()

    def _validate_grammar(self) -> None:
        sources = self._list_grammar_sources()
        if not sources:
            return
        source, *other_sources = sources
        if other_sources:
            raise ValueError(f"`{source.kind}` cannot be combined with `{other_sources[0].kind}`")
        if len(source.text) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"`{source.kind}` is longer than {MAX_GRAMMAR_LENGTH} characters")
        source.text.encode()  # A lone surrogate raises ValueError.
        if self.ignore_eos or self.min_new_tokens > 0:
            raise ValueError(
                f"`{source.kind}` cannot be combined with `ignore_eos` or `min_new_tokens`, since "
                "only a stop token can follow a complete match"
            )

    def _list_grammar_sources(self) -> list[GrammarSource]:
        texts: dict[GrammarKind, str | None] = {
            "json_schema": self.json_schema,
            "regex": self.regex,
            "ebnf": self.ebnf,
            "choice": None if self.choice is None else json.dumps(self.choice, ensure_ascii=False),
            "structural_tag": self.structural_tag,
        }
        return [
            GrammarSource(kind=kind, text=text) for kind, text in texts.items() if text is not None
        ]

    @property
    def grammar_source(self) -> GrammarSource | None:
        return next(iter(self._list_grammar_sources()), None)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_SAMPLING_TEMPERATURE

    @property
    def has_truncation(self) -> bool:
        """Whether top-k, top-p or min-p restricts the distribution."""
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def excludes_tokens(self) -> bool:
        """Whether truncation or a grammar gives tokens a sampling mask."""
        return self.has_truncation or self.grammar_source is not None

    @property
    def has_penalty_or_bias(self) -> bool:
        return (
            self.repetition_penalty != 1
            or self.presence_penalty != 0
            or self.frequency_penalty != 0
            or bool(self.logit_bias)
        )

    @property
    def has_logit_adjustments(self) -> bool:
        """Whether a penalty, `logit_bias` or `min_new_tokens` modifies the logits."""
        return self.has_penalty_or_bias or self.min_new_tokens > 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop


def parse_sampling_params(raw_params: Mapping[str, Any]) -> SamplingParams:
    """Validate a caller's sampling parameters.

    None selects a key's default, except that `max_new_tokens=None` generates up to the context
    length.
    """
    if isinstance(raw_params, Mapping):
        raw_params = {
            key: _encode_json_grammar(key, value) if key in JSON_GRAMMAR_KEYS else value
            for key, value in raw_params.items()
            if value is not None or key == "max_new_tokens"
        }
    return parse_struct(raw_params, SamplingParams, "sampling parameters")


def _encode_json_grammar(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"sampling parameters: `{key}` is not JSON: {error}") from None


class OutputOptions(Struct, frozen=True, kw_only=True):
    """What a request returns in addition to its token ids."""

    logprobs: LogprobKind = "sampled"
    top_logprobs_num: Annotated[int, Meta(ge=0, le=1024)] = 0
    token_ids_logprob: Annotated[tuple[NonNegativeInt, ...], Meta(max_length=1024)] = ()
    logprob_start_len: NonNegativeInt | None = None  # The first prompt position to score.
    prompt_temperature: Annotated[float, Meta(ge=MIN_SAMPLING_TEMPERATURE, le=1e6)] = 1.0
    return_kept_set: bool = False  # Return each output token's sampling mask.
    return_entropy: bool = False
    return_routed_experts: bool = False
    # Return the class scores or the hidden state that would predict the last prompt token, instead
    # of its logprob. `logprob_start_len` must be that token's position.
    return_pooled_output: bool = False
    stream: bool = False
    is_chat: bool = False  # The output is a new message, so its text does not continue the prompt.


@dataclass(slots=True, frozen=True, kw_only=True)
class LoadedAdapter:
    """One version of an unmerged LoRA adapter, on one rank."""

    slot: int
    version: str
    cache_salt: str  # Random, so that no other version or request can have it.


@dataclass(slots=True, frozen=True, kw_only=True)
class Request:
    """A validated request for one sample of one prompt."""

    request_id: int  # Unique among an engine's unfinished requests.
    prompt_token_ids: TokenIds
    sampling_params: SamplingParams
    output_options: OutputOptions
    seed: int  # A signed 64-bit seed for this sample's sampling noise.
    max_length: int  # Includes the prompt.
    stop_token_ids: tuple[int, ...]  # Includes the EOS ids, unless `ignore_eos` is set.
    # Requests share KV only if their salts are equal. The salt does not affect sampling.
    cache_salt: str | None = None
    grammar: CompiledGrammar | None = None  # Of `sampling_params.grammar_source`.
    media: PromptMedia | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_token_ids)

    @property
    def needs_unadjusted_logits(self) -> bool:
        """Whether the logprobs must come from logprob details, rather than from the sampler.

        The sampler sees the logits only after they have been adjusted.
        """
        is_unadjusted_kind = self.output_options.logprobs in ("policy", "raw")
        is_adjusted = self.sampling_params.has_logit_adjustments or self.grammar is not None
        return is_unadjusted_kind and is_adjusted

    @property
    def records_details_in_graph(self) -> bool:
        """Whether the decode graph records logprob details for all output tokens."""
        options = self.output_options
        if options.token_ids_logprob or self.needs_unadjusted_logits:
            return False
        return options.top_logprobs_num > 0 or options.return_kept_set

    @property
    def logprob_details_end(self) -> int:
        """The sequence length up to which the host computes output tokens' logprob details.

        It reads each step's logits, which rules out multi-step decoding.
        """
        options = self.output_options
        params = self.sampling_params
        if self.records_details_in_graph:
            return 0
        if options.top_logprobs_num > 0 or options.token_ids_logprob or options.return_kept_set:
            return self.max_length
        if not self.needs_unadjusted_logits:
            return 0
        if params.has_penalty_or_bias or self.grammar is not None:
            return self.max_length
        return min(self.prompt_length + params.min_new_tokens, self.max_length)


class TokenLogprobs(Struct, frozen=True, kw_only=True, gc=False):
    """The logprob details of one token position. A rollout creates millions of these."""

    logprob: float
    entropy: float
    top_logprobs: Sequence[tuple[float, int]]  # (logprob, token id), in descending order.
    token_ids_logprobs: Sequence[float]  # One for each id in `OutputOptions.token_ids_logprob`.
    # The ids that the grammar, top-k, top-p and min-p left: int32 ids in ascending order, or a
    # uint8 bitmap in which bit `id % 8` of byte `id // 8` is set for each.
    sampling_mask: np.ndarray | None
    # The logprob normalized over `sampling_mask`. It may be None if `logprob` is that.
    sampling_logprob: float | None = None


@dataclass(slots=True, kw_only=True)
class Sample:
    """A request and its output so far.

    While the request is running, the scheduler's request table holds its new tokens. They are
    appended here when it finishes or is preempted.
    """

    request: Request
    token_ids: TokenIds  # The prompt, followed by the output.
    logprobs: NDArray[np.float32] = field(default_factory=lambda: EMPTY_FLOATS)
    # Empty unless `return_entropy` is set.
    entropies: NDArray[np.float32] = field(default_factory=lambda: EMPTY_FLOATS)
    # (weight version, output length after the last token sampled from that version).
    version_spans: tuple[tuple[str, int], ...] = ()
    # For all output tokens with `Request.records_details_in_graph`, and otherwise for the first
    # ones, at least up to `Request.logprob_details_end`.
    output_details: list[TokenLogprobs] = field(default_factory=list)
    prompt_details: list[TokenLogprobs] = field(default_factory=list)
    # [positions, layers, top k] if `return_routed_experts` is set.
    routed_experts: np.ndarray | None = None
    pooled_output: NDArray[np.float32] | None = None
    is_prefilled: bool = False  # The prompt has been prefilled, and scored, at least once.
    cached_token_count: int = 0
    preemption_count: int = 0
    verify_step_count: int = 0  # Decode steps that verified draft tokens.
    accepted_draft_count: int = 0
    finish_reason: FinishReason | None = None
    matched_stop: int | str | None = None  # The stop token id or stop string.
    error: str | None = None
    weight_version: str = ""

    @property
    def output_token_ids(self) -> TokenIds:
        return self.token_ids[self.request.prompt_length :]

    def record_weight_version(self, version: str, output_length: int) -> None:
        """Attribute the output tokens after the last span, up to `output_length`, to `version`."""
        spans = self.version_spans
        last_version, recorded_length = spans[-1] if spans else (None, 0)
        if output_length <= recorded_length:
            return
        if last_version == version:
            spans = spans[:-1]
        self.version_spans = (*spans, (version, output_length))

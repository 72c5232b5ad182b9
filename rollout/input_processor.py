"""Tokenizes and validates a call's prompts and parameters."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from rollout.chat import is_reply_expected
from rollout.engine.config import EngineConfig
from rollout.engine.grammar import CompiledGrammar
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.request import (
    MAX_SAMPLE_COUNT,
    MAX_STOP_ID_COUNT,
    OutputOptions,
    Sample,
    SamplingParams,
    TokenIds,
)
from rollout.grammars.compiler import GrammarCompiler
from rollout.grammars.protocol import CompileJob
from rollout.groups import PartialGroup, is_sample_complete
from rollout.multimodal_tokenizer import MultimodalTokenizer, TokenizedPrompt, has_media
from rollout.prompt_input import PromptInput, ValidatedPrompt
from rollout.prompt_tokenizer import PromptTokenizer
from rollout.sample_factory import SampleFactory

MAX_PREPROCESSING_THREAD_COUNT = 8


class InputProcessor:
    """Validation changes no state, so a rejected call affects no later seed."""

    def __init__(
        self,
        model_info: ModelInfo,
        config: EngineConfig,
        context_length: int,
        sample_factory: SampleFactory,
        check_queue_capacity: Callable[[int], None],
        check_adapter: Callable[[str | None], None],
        dtype: torch.dtype,
        processor: Any,
    ) -> None:
        self._vocab_size = model_info.spec.vocab_size
        self._vocab_limit = model_info.vocab_limit
        self._has_lm_head = model_info.spec.pooling is None
        self._eos_token_ids = model_info.eos_token_ids
        self._context_length = context_length
        self._check_queue_capacity = check_queue_capacity
        self._check_adapter = check_adapter
        self._sample_factory = sample_factory
        self._grammar_compiler = GrammarCompiler(model_info.tokenizer, self._vocab_limit)
        self.prompt_tokenizer = PromptTokenizer(
            model_info.tokenizer, self._vocab_size, context_length
        )
        self._takes_media = model_info.spec.vision is not None
        self.multimodal_tokenizer = MultimodalTokenizer(
            prompt_tokenizer=self.prompt_tokenizer,
            spec=model_info.spec.vision,
            processor=processor,
            config=config,
            dtype=dtype,
            context_length=context_length,
        )

    def close(self) -> None:
        self._grammar_compiler.close()

    def build_groups(
        self, prompt_inputs: list[PromptInput], field: str, reserved_ids: range | None = None
    ) -> list[list[Sample]]:
        """Return each prompt's samples, or raise ValueError naming `field` and the prompt."""
        self.check_sample_count(prompt_inputs, field)
        prompts = []
        previous = None
        with self.preprocess_media(prompt_inputs):
            for index, prompt_input in enumerate(prompt_inputs):
                try:
                    previous = self.validate_prompt(prompt_input, previous)
                except ValueError as error:
                    raise ValueError(f"{field}[{index}]: {error}") from None
                prompts.append(previous)
        return self._sample_factory.create_groups(prompts, reserved_ids)

    @contextmanager
    def preprocess_media(self, prompt_inputs: Sequence[PromptInput]) -> Iterator[None]:
        """Tokenize the prompts with media in threads. Call `validate_prompt` inside the block."""
        if not self._takes_media or len(prompt_inputs) < 2:
            yield
            return
        pool = ThreadPoolExecutor(MAX_PREPROCESSING_THREAD_COUNT)
        try:
            for previous, entry in zip([None, *prompt_inputs], prompt_inputs, strict=False):
                is_repeated = previous is not None and entry.has_same_prompt(previous)
                if not is_repeated and has_media(entry.prompt, entry.media_sources):
                    entry.tokenization = pool.submit(self._tokenize_prompt, entry)
            yield
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def check_sample_count(self, prompt_inputs: Sequence[PromptInput], field: str) -> None:
        sample_count = sum(prompt_input.sampling_params.n for prompt_input in prompt_inputs)
        if sample_count > MAX_SAMPLE_COUNT:
            raise ValueError(
                f"{field} and n ask for {sample_count:,} samples, but the limit for one call is "
                f"{MAX_SAMPLE_COUNT:,}"
            )
        self._check_queue_capacity(sample_count)

    def validate_prompt(
        self, prompt_input: PromptInput, previous: ValidatedPrompt | None
    ) -> ValidatedPrompt:
        """Tokenize and check one prompt. Work that it shares with `previous` is not repeated."""
        prompt = prompt_input.prompt
        template_variables = prompt_input.template_variables
        sampling_params = prompt_input.sampling_params
        # Trainers repeat a prompt for each sample, and comparing is far cheaper than converting.
        if previous and prompt_input.has_same_prompt(previous.prompt_input):
            token_ids = previous.token_ids
            media = previous.media
        elif prompt_input.tokenization is not None:
            token_ids, media = prompt_input.tokenization.result()
        else:
            token_ids, media = self._tokenize_prompt(prompt_input)
        self._check_output_options(prompt_input.output_options, token_ids)
        if previous and sampling_params is previous.prompt_input.sampling_params:
            stop_token_ids = previous.stop_token_ids
            grammar = previous.grammar
        else:
            self._check_sampling_params(sampling_params)
            stop_token_ids = self._get_stop_token_ids(sampling_params)
            grammar = self._compile_grammar(sampling_params, stop_token_ids)
        _check_cache_salt(prompt_input.cache_salt)
        is_chat = prompt_input.is_chat
        if is_chat is None:
            is_chat = is_reply_expected(prompt, template_variables)
        elif not isinstance(is_chat, bool):
            raise ValueError(f"is_chat must be a bool, not {type(is_chat).__name__}")
        return ValidatedPrompt(
            prompt_input=prompt_input,
            token_ids=token_ids,
            media=media,
            stop_token_ids=stop_token_ids,
            grammar=grammar,
            output_options=_resolve_options(prompt_input.output_options, sampling_params, is_chat),
        )

    def continue_group(
        self, group: PartialGroup, index: int, output_options: OutputOptions
    ) -> PartialGroup:
        """Return a copy of `unfinished[index]` whose incomplete samples can be submitted again."""
        if not isinstance(group, PartialGroup):
            raise ValueError(
                f"unfinished[{index}] must be a PartialGroup from a batch's unfinished, "
                f"not {type(group).__name__}"
            )
        request = group.samples[0].request
        is_chat = request.output_options.is_chat
        expected_options = _resolve_options(output_options, request.sampling_params, is_chat)
        if request.output_options != expected_options:
            raise ValueError(
                f"unfinished[{index}] needs the logprobs, top_logprobs_num and return_ arguments "
                "that it began with"
            )
        max_token_id = max(sample.token_ids.max() for sample in group.samples)
        if request.max_length > self._context_length or max_token_id >= self._vocab_size:
            raise ValueError(
                f"unfinished[{index}] comes from an engine with a longer context or another "
                "vocabulary"
            )
        if request.media is not None and not self._takes_media:
            raise ValueError(f"unfinished[{index}] has media, but the model takes only text")
        self._check_routed_experts(output_options)
        self._check_adapter(request.sampling_params.lora_path)
        return replace(group, samples=[self._continue_sample(sample) for sample in group.samples])

    def _tokenize_prompt(self, prompt_input: PromptInput) -> TokenizedPrompt:
        prompt = prompt_input.prompt
        template_variables = prompt_input.template_variables
        tokenized = self.multimodal_tokenizer.tokenize_prompt(
            prompt, template_variables, prompt_input.media_sources
        )
        if template_variables is not None:
            self.prompt_tokenizer.check_template_variables(prompt, template_variables)
        return tokenized

    def _continue_sample(self, sample: Sample) -> Sample:
        if is_sample_complete(sample):
            return sample
        (request_id,) = self._sample_factory.reserve_request_ids(1)
        request = sample.request
        grammar = self._compile_grammar(request.sampling_params, request.stop_token_ids)
        return replace(
            sample,
            request=replace(request, request_id=request_id, grammar=grammar),
            output_details=sample.output_details.copy(),
            finish_reason=None,
        )

    def _check_sampling_params(self, sampling_params: SamplingParams) -> None:
        self._check_adapter(sampling_params.lora_path)
        if sampling_params.stop:
            self.prompt_tokenizer.check_tokenizer("stop")
        _check_token_ids("logit_bias", sampling_params.logit_bias, self._vocab_limit)
        _check_token_ids("stop_token_ids", sampling_params.stop_token_ids, self._vocab_size)

    def _get_stop_token_ids(self, sampling_params: SamplingParams) -> tuple[int, ...]:
        if sampling_params.ignore_eos:
            return ()
        stop_token_ids = set(self._eos_token_ids)
        # An id from `vocab_limit` up is never sampled.
        stop_token_ids.update(
            token_id for token_id in sampling_params.stop_token_ids if token_id < self._vocab_limit
        )
        if len(stop_token_ids) > MAX_STOP_ID_COUNT:
            raise ValueError(
                f"stop_token_ids and the model's EOS ids are more than {MAX_STOP_ID_COUNT} ids"
            )
        return tuple(stop_token_ids)

    def _compile_grammar(
        self, sampling_params: SamplingParams, stop_token_ids: tuple[int, ...]
    ) -> CompiledGrammar | None:
        source = sampling_params.grammar_source
        if source is None:
            return None
        self.prompt_tokenizer.check_tokenizer(source.kind)
        if not stop_token_ids:
            raise ValueError(f"{source.kind} needs stop_token_ids, since the model has no EOS id")
        job = CompileJob(
            source=source,
            stop_token_ids=tuple(sorted(stop_token_ids)),
            skip_special_tokens=sampling_params.skip_special_tokens,
        )
        return self._grammar_compiler.compile_grammar(job)

    def _check_output_options(self, output_options: OutputOptions, token_ids: TokenIds) -> None:
        if not (self._has_lm_head or output_options.return_pooled_output):
            raise ValueError("a reward or embedding model has no LM head: use encode")
        self._check_routed_experts(output_options)
        _check_token_ids("token_ids_logprob", output_options.token_ids_logprob, self._vocab_limit)
        start = output_options.logprob_start_len
        if start is None:
            return
        if start > len(token_ids):
            raise ValueError(
                f"logprob_start_len {start} is past the prompt's {len(token_ids)} tokens"
            )
        max_scored_id = token_ids[max(start, 1) :].max(initial=0)  # Position 0 has no logprob.
        _check_token_ids("the prompt to score", [max_scored_id], self._vocab_limit)

    def _check_routed_experts(self, output_options: OutputOptions) -> None:
        if output_options.return_routed_experts and not self._sample_factory.records_routed_experts:
            raise ValueError(
                "return_routed_experts needs the engine's option enable_return_routed_experts"
            )


def _check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and max(token_ids) >= vocab_size:
        raise ValueError(f"{field} has id {max(token_ids)}, outside the vocabulary of {vocab_size}")


def _check_cache_salt(cache_salt: object) -> None:
    if isinstance(cache_salt, str):
        cache_salt.encode()  # A lone surrogate raises ValueError here, and would fail a step later.
    elif cache_salt is not None:
        raise ValueError(f"cache_salt must be a string, not {type(cache_salt).__name__}")


def _resolve_options(
    output_options: OutputOptions, sampling_params: SamplingParams, is_chat: bool
) -> OutputOptions:
    """Return the output options of one prompt, given those of its call."""
    if output_options.return_kept_set and not sampling_params.excludes_tokens:
        # Every sampling mask would be the whole vocabulary.
        output_options = structs.replace(output_options, return_kept_set=False)
    if is_chat:
        output_options = structs.replace(output_options, is_chat=True)
    return output_options

"""The public `Engine` class. Each method delegates to one of the engine's components."""

import os
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch

from rollout.adapter_client import AdapterClient
from rollout.arguments import (
    Array,
    Mask,
    Prompt,
    Prompts,
    SamplingArgument,
    TemplateArgument,
    ToolsArgument,
)
from rollout.batch import RolloutBatch
from rollout.calls.batch_call import BatchArguments, BatchCall
from rollout.calls.context import CallContext
from rollout.calls.encode_call import EncodeArguments, EncodeCall
from rollout.calls.generate_arguments import GenerateArguments, TokenIdsArgument
from rollout.calls.generate_call import GenerateCall
from rollout.calls.rollout_call import RolloutArguments, RolloutCall
from rollout.calls.runner import CallRunner
from rollout.calls.score_call import ScoreArguments, ScoreCall
from rollout.control_client import ControlClient
from rollout.engine.model_loader.model_info import log_fallbacks, read_model_info
from rollout.engine.model_loader.weight_schema import NamedTensors
from rollout.engine.request import LogprobKind
from rollout.engine.status import PauseMode
from rollout.engine_loop import EngineLoop
from rollout.engine_monitor import EngineMonitor
from rollout.executor.factory import create_executor
from rollout.executor.node_agent import NodeAgent
from rollout.groups import PartialGroup
from rollout.input_processor import InputProcessor
from rollout.media_prompt import parse_media_arguments
from rollout.memory_client import MemoryClient
from rollout.model_source import ModelArgument, ModelSource
from rollout.output_processor import OutputProcessor
from rollout.policy_writer import Policy, PolicyWriter
from rollout.sample_factory import SampleFactory
from rollout.sample_result import SampleResult
from rollout.sglang_format import Outcome
from rollout.stats import Load, RolloutReport
from rollout.transfer_client import TransferClient
from rollout.weight_client import WeightClient, WeightVersion

# As in SGLang, the arguments decide between a dict, a list of dicts and an iterator of dicts. A
# union type would force every caller to narrow it.
GenerateOutput = Any


class Engine:
    """Generates rollouts. Calls from any number of threads and event loops share one batch.

    Invalid input raises a ValueError that names the argument, before anything starts. A call that
    needs released memory or missing weights raises RuntimeError.

    With `node_rank` above 0, the constructor never returns: it runs this node's workers, and raises
    SystemExit when node 0 shuts down.

    Args:
        model_path: A checkpoint directory, a model name on the Hugging Face Hub, a GGUF file, or a
            transformers model, whose weights are copied. All ranks of a sharded model must call.
        tokenizer: A transformers tokenizer, which is copied. Default: the checkpoint's, and for
            a model in memory that of the checkpoint that it was loaded from.
        processor: A transformers processor for images and videos, which also supplies the
            tokenizer and the chat template. Default: the checkpoint's.
        options: The fields of `rollout.engine.config.EngineConfig`, which have SGLang's names.

    Attributes:
        tokenizer: None if the checkpoint has none, or under `skip_tokenizer_init`.
        token_bytes: The bytes of each of the tokenizer's tokens. None if `tokenizer` is.
        vocab_limit: Ids from this value up are never sampled, since the tokenizer lacks them.
        context_length: The maximum length of a prompt and its response together.
        labels: The name of each class score of a sequence classification model. Otherwise empty.
        weight_shapes: The shape of each weight, by its Hugging Face name.
        timings: The seconds of each start-up phase, and of the latest resume, update and release.
        worker_pids: The ids of the worker processes, under `placement="workers"`.
    """

    def __init__(
        self,
        model_path: ModelArgument | None = None,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        **options: Any,
    ) -> None:
        # `model_path` has a default only so that vLLM's `model=` gets an error that names it.
        start_time = time.perf_counter()
        source = ModelSource(model_path, tokenizer, processor, options)
        config = source.config
        if config.node_rank > 0:
            NodeAgent(config).serve_until_shutdown()
            raise SystemExit(0)
        with source.export_files() as rank_config:
            model_info = read_model_info(rank_config)
            model_info.spec.shard_for_tp(config.tp_size)  # Rejects a bad size before ranks start.
            log_fallbacks(model_info)
            config_seconds = time.perf_counter() - start_time
            executor = create_executor(rank_config, model_info)

        self._model_info = model_info
        self._engine_loop = EngineLoop(executor, config)
        self.context_length = self._engine_loop.status.context_length
        self.device = executor.device
        self.dtype = executor.weight_schema.dtype
        policy_writer = PolicyWriter(self._engine_loop, config, model_info)
        self._weight_client = WeightClient(self._engine_loop, config, policy_writer)
        self._memory_client = MemoryClient(self._engine_loop, self._weight_client, policy_writer)
        self._control_client = ControlClient(self._engine_loop, config)
        self._monitor = EngineMonitor(self._engine_loop, config, self.device, self.dtype)
        self._adapter_client = AdapterClient(self._engine_loop, executor.weight_schema)
        self._transfer_client = TransferClient(self._engine_loop, config)
        self._call_runner = CallRunner(self._engine_loop, config)
        sample_factory = SampleFactory(
            model_info, config, self.context_length, executor.first_request_id
        )
        self._input_processor = InputProcessor(
            model_info,
            config,
            context_length=self.context_length,
            sample_factory=sample_factory,
            check_queue_capacity=self._engine_loop.check_queue_capacity,
            check_adapter=self._adapter_client.check_adapter,
            dtype=self.dtype,
            processor=processor,
        )
        output_processor = OutputProcessor(model_info, returns_text=not config.skip_tokenizer_init)
        self._call_context = CallContext(
            engine_loop=self._engine_loop,
            call_runner=self._call_runner,
            input_processor=self._input_processor,
            sample_factory=sample_factory,
            output_processor=output_processor,
        )

        self.tokenizer = None if config.skip_tokenizer_init else model_info.tokenizer
        self.token_bytes = output_processor.token_bytes
        self.vocab_limit = model_info.vocab_limit
        self.labels = model_info.labels
        self.weight_shapes = dict(executor.weight_schema.shapes)
        self.worker_pids = executor.worker_pids
        self.timings = executor.timings
        self.timings["start_config"] = config_seconds
        if source.policy is not None:
            self._load_model(source.policy)

    def _load_model(self, model: torch.nn.Module) -> None:
        try:
            self._weight_client.update_weights_from_tensor(model)
            self._weight_client.end_weight_update()
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Free all memory and stop the workers. Calls that still wait for samples raise."""
        self._engine_loop.close()
        self._input_processor.close()

    # Generation

    def rollout(
        self,
        prompts: Prompts,
        sampling_params: SamplingArgument = None,
        *,
        image_data: Any = None,
        video_data: Any = None,
        tools: ToolsArgument = None,
        chat_template_kwargs: TemplateArgument = None,
        logprobs: LogprobKind = "sampled",
        top_logprobs_num: int = 0,
        return_entropy: bool = False,
        return_kept_set: bool = False,
        return_routed_experts: bool = False,
        labels: Sequence[Any] | None = None,
        unfinished: Sequence[PartialGroup] = (),
        enough: int | None = None,
        keep: Callable[[RolloutBatch], bool] | None = None,
        prompt_mask: Mask | None = None,
        is_chat: bool | Sequence[bool] | None = None,
        **sampling: Any,
    ) -> RolloutBatch:
        """Sample a group of `n` responses to each prompt, and return them as padded tensors.

        Args:
            prompts: A text, a chat, a list of token ids, or a list of those.
            sampling_params: SGLang's sampling keys, as one dict or one for each prompt.
            image_data: The images of a prompt's placeholders: one or a list, and for many prompts
                a list with an entry for each. A chat can instead have them in its content parts.
            video_data: The same for videos. Each is a file, an array or list of frames, or a
                (frames, metadata) tuple.
            tools: JSON schemas or functions for the chat template, as one list or one for each
                prompt. Tool calls in the responses are not parsed.
            chat_template_kwargs: The template's other variables: one dict, or one for each prompt.
            logprobs: The distribution that the logprobs are taken from. The default is the one
                that was sampled, after penalties, temperature and truncation.
            top_logprobs_num: Also return this many of that distribution's most likely tokens at
                each position, as `top_token_ids` and `top_logprobs`.
            return_entropy: Also return that distribution's entropy at each token.
            return_kept_set: Also return the ids that truncation left at each token.
            return_routed_experts: Also return the experts that each token was routed to.
            labels: Any object for each prompt, repeated in `batch.labels`. Default: its index.
            unfinished: An earlier batch's `unfinished` groups, to continue before the prompts.
            enough: Stop once this many groups are kept. The others go to `batch.unfinished`.
            keep: Called with each group when it completes. A false result drops the group. If it
                raises, the exception's `batch` attribute has the groups so far.
            prompt_mask: True at tokens and false at padding. Required with a two-dimensional
                tensor or array of ids.
            is_chat: Whether a prompt is a rendered chat, so that the response's text starts a new
                message instead of continuing the prompt. Default: true for lists of messages.
            sampling: Sampling keys for all prompts. `sampling_params` overrides them.

        Raises:
            SampleError: A sample's logits were not finite, or another thread aborted a sample
                and `enough` is not set.
        """
        arguments = RolloutArguments(
            prompts=prompts,
            prompt_mask=prompt_mask,
            image_data=image_data,
            video_data=video_data,
            is_chat=is_chat,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            sampling_params=sampling_params,
            sampling_defaults=sampling,
            output_options={
                "logprobs": logprobs,
                "top_logprobs_num": top_logprobs_num,
                "return_entropy": return_entropy,
                "return_kept_set": return_kept_set,
                "return_routed_experts": return_routed_experts,
            },
            labels=labels,
            unfinished=unfinished,
            enough=enough,
            keep=keep,
        )
        return RolloutCall(self._call_context, arguments).generate_batch()

    def score(
        self,
        prompts: Prompts | RolloutBatch,
        responses: Sequence[int] | Sequence[Sequence[int] | Array] | Array | None = None,
        *,
        prompt_mask: Mask | None = None,
        response_mask: Mask | None = None,
        tools: ToolsArgument = None,
        chat_template_kwargs: TemplateArgument = None,
        temperature: float = 1.0,
        top_logprobs_num: int = 0,
        return_entropy: bool = False,
        lora_path: str | Sequence[str | None] | None = None,
    ) -> RolloutBatch:
        """Return the logprobs of given responses under the current weights. Nothing is generated.

        `score(batch)` scores the rows of a `RolloutBatch`, and keeps its shape and labels.
        Otherwise `responses` has one list of token ids for each prompt. A two-dimensional tensor
        or array needs its mask, which is true at tokens and false at padding. No penalty or
        truncation applies. `lora_path` names a loaded adapter, for all responses or for each. The
        other arguments are as in `rollout`.
        """
        arguments = ScoreArguments(
            prompts=prompts,
            responses=responses,
            prompt_mask=prompt_mask,
            response_mask=response_mask,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            temperature=temperature,
            top_logprobs_num=top_logprobs_num,
            return_entropy=return_entropy,
            lora_path=lora_path,
        )
        return ScoreCall(self._call_context, arguments, is_async=False).get_batch()

    async def async_score(
        self,
        prompts: Prompts | RolloutBatch,
        responses: Sequence[int] | Sequence[Sequence[int] | Array] | Array | None = None,
        *,
        prompt_mask: Mask | None = None,
        response_mask: Mask | None = None,
        tools: ToolsArgument = None,
        chat_template_kwargs: TemplateArgument = None,
        temperature: float = 1.0,
        top_logprobs_num: int = 0,
        return_entropy: bool = False,
        lora_path: str | Sequence[str | None] | None = None,
    ) -> RolloutBatch:
        """Do what `score` does, from any event loop.

        Cancelling the task aborts the call. During a pause or an open weight update the call
        waits, where `score` raises.
        """
        arguments = ScoreArguments(
            prompts=prompts,
            responses=responses,
            prompt_mask=prompt_mask,
            response_mask=response_mask,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            temperature=temperature,
            top_logprobs_num=top_logprobs_num,
            return_entropy=return_entropy,
            lora_path=lora_path,
        )
        return await ScoreCall(self._call_context, arguments, is_async=True).get_batch_async()

    def encode(
        self,
        prompt: Prompts,
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        prompt_mask: Mask | None = None,
        tools: ToolsArgument = None,
        chat_template_kwargs: TemplateArgument = None,
        add_special_tokens: bool | None = None,
    ) -> GenerateOutput:
        """Return a reward model's class scores, or any other model's last hidden state.

        A chat gets no generation prompt. `add_special_tokens` is as in `tokenize`, and the other
        arguments that are not listed are as in `rollout`.

        Args:
            prompt: A text, a chat, a list of token ids, or a list of those.
            dimensions: Keep only this many leading values of a hidden state.
            normalize: Scale a hidden state to unit length. Class scores are always raw logits.

        Returns:
            A dict of `embedding` and `meta_info` for a single prompt, and otherwise a list of them.
        """
        arguments = EncodeArguments(
            prompt=prompt,
            dimensions=dimensions,
            normalize=normalize,
            prompt_mask=prompt_mask,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            add_special_tokens=add_special_tokens,
        )
        call = EncodeCall(self._call_context, self._model_info, arguments, is_async=False)
        return call.get_results()

    async def async_encode(
        self,
        prompt: Prompts,
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        prompt_mask: Mask | None = None,
        tools: ToolsArgument = None,
        chat_template_kwargs: TemplateArgument = None,
        add_special_tokens: bool | None = None,
    ) -> GenerateOutput:
        """Do what `encode` does, from any event loop. It waits and aborts like `async_score`."""
        arguments = EncodeArguments(
            prompt=prompt,
            dimensions=dimensions,
            normalize=normalize,
            prompt_mask=prompt_mask,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            add_special_tokens=add_special_tokens,
        )
        call = EncodeCall(self._call_context, self._model_info, arguments, is_async=True)
        return await call.get_results_async()

    def generate(
        self,
        prompt: Prompts | None = None,
        sampling_params: SamplingArgument = None,
        input_ids: Prompts | None = None,
        *,
        image_data: Any = None,
        video_data: Any = None,
        stream: bool = False,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        token_ids_logprob: TokenIdsArgument = None,
        rid: str | Sequence[str] | None = None,
        logprobs: LogprobKind = "temperature",
        return_entropy: bool = False,
        return_sampling_mask: bool = False,
        return_routed_experts: bool | None = False,
        return_text_offsets: bool = False,
        prompt_mask: Mask | None = None,
        is_chat: bool | Sequence[bool] | None = None,
        cache_salt: str | Sequence[str | None] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        **unsupported: object,
    ) -> GenerateOutput:
        """Generate with SGLang's arguments and results.

        An argument that may be a list takes one value, or one for each prompt. `logprobs`,
        `prompt_mask`, `is_chat`, `image_data` and `video_data` are as in `rollout`.

        Args:
            prompt: A text, a chat, or a list of those. Give either this or `input_ids`.
            sampling_params: SGLang's sampling keys.
            input_ids: A list of token ids, or a list of those.
            stream: Return an iterator of each sample's result so far, with its `index` in the
                call. A sample's text only grows. Closing the iterator aborts the call.
            return_logprob: Add the tokens' logprobs to `meta_info`. The next three need this.
            logprob_start_len: The first prompt position to score.
            top_logprobs_num: How many of the most likely tokens to return at each position.
            token_ids_logprob: Ids whose logprobs to return at each position.
            rid: A name for `abort_request`, and the prefix of the results' ids.
            return_entropy: Add `output_token_entropies`.
            return_sampling_mask: Add `output_token_sampling_mask`, the ids that truncation left,
                and `output_token_sampling_logprobs`, which are normalized over those ids.
            return_routed_experts: Add `routed_experts`.
            return_text_offsets: Add `output_text_offsets`, where each token starts in `text`.
            cache_salt: Requests reuse each other's KV only if their salts are equal.
            lora_path: The name of a loaded adapter. It overrides the sampling key.
            unsupported: SGLang's other arguments. `priority` and `session_id` have no effect. One
                that would change the result must be None, False or SGLang's default.

        Returns:
            A dict of `text`, `output_ids` and `meta_info` for one sample of a single prompt, and
            otherwise a flat list of them, grouped by prompt.
        """
        arguments = GenerateArguments(
            prompt=prompt,
            sampling_params=sampling_params,
            input_ids=input_ids,
            image_data=image_data,
            video_data=video_data,
            stream=stream,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob,
            rid=rid,
            logprobs=logprobs,
            return_entropy=return_entropy,
            return_sampling_mask=return_sampling_mask,
            return_routed_experts=return_routed_experts,
            return_text_offsets=return_text_offsets,
            prompt_mask=prompt_mask,
            is_chat=is_chat,
            cache_salt=cache_salt,
            lora_path=lora_path,
            unsupported=unsupported,
        )
        call = GenerateCall(self._call_context, arguments, is_async=False)
        return call.start_stream() if stream else call.get_results()

    async def async_generate(
        self,
        prompt: Prompts | None = None,
        sampling_params: SamplingArgument = None,
        input_ids: Prompts | None = None,
        *,
        image_data: Any = None,
        video_data: Any = None,
        stream: bool = False,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        token_ids_logprob: TokenIdsArgument = None,
        rid: str | Sequence[str] | None = None,
        logprobs: LogprobKind = "temperature",
        return_entropy: bool = False,
        return_sampling_mask: bool = False,
        return_routed_experts: bool | None = False,
        return_text_offsets: bool = False,
        prompt_mask: Mask | None = None,
        is_chat: bool | Sequence[bool] | None = None,
        cache_salt: str | Sequence[str | None] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        **unsupported: object,
    ) -> GenerateOutput:
        """Do what `generate` does, from any event loop. With `stream`, return an async iterator.

        Cancelling the task aborts the samples. During a pause or an open weight update the call
        waits, where `generate` raises.
        """
        arguments = GenerateArguments(
            prompt=prompt,
            sampling_params=sampling_params,
            input_ids=input_ids,
            image_data=image_data,
            video_data=video_data,
            stream=stream,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob,
            rid=rid,
            logprobs=logprobs,
            return_entropy=return_entropy,
            return_sampling_mask=return_sampling_mask,
            return_routed_experts=return_routed_experts,
            return_text_offsets=return_text_offsets,
            prompt_mask=prompt_mask,
            is_chat=is_chat,
            cache_salt=cache_salt,
            lora_path=lora_path,
            unsupported=unsupported,
        )
        call = GenerateCall(self._call_context, arguments, is_async=True)
        return await (call.start_stream_async() if stream else call.get_results_async())

    def submit_batch(
        self,
        input_ids: Sequence[Sequence[int] | Array],
        sampling_params: SamplingArgument = None,
        *,
        logprobs: LogprobKind | Sequence[LogprobKind] = "temperature",
        top_logprobs_num: int | Sequence[int] = 0,
        return_prompt_logprobs: bool | Sequence[bool] = False,
        return_sampling_mask: bool | Sequence[bool] = False,
        return_routed_experts: bool | Sequence[bool] = False,
        cache_salt: str | Sequence[str | None] | None = None,
        image_data: Any = None,
        video_data: Any = None,
        mm_processor_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    ) -> AsyncGenerator[list[SampleResult]]:
        """Queue independent prompts at once, and return an async iterator of their results.

        This is for adapters that batch their own clients' requests. It returns without waiting,
        and under `placement="trainer"` it counts as one call, even with no prompts. Each other
        argument is one value, or a list with one for each prompt.

        The iterator yields lists of `SampleResult`, each sample once, as they finish. An invalid
        prompt does not fail the others: it gets one result with `error` set. Closing the iterator
        after it has started aborts the remaining samples. During a pause or an open weight update
        the samples wait.
        """
        arguments = BatchArguments(
            input_ids=input_ids,
            sampling_params=sampling_params,
            cache_salt=cache_salt,
            image_data=image_data,
            video_data=video_data,
            mm_processor_kwargs=mm_processor_kwargs,
            output_arguments={
                "logprobs": logprobs,
                "top_logprobs_num": top_logprobs_num,
                "return_prompt_logprobs": return_prompt_logprobs,
                "return_sampling_mask": return_sampling_mask,
                "return_routed_experts": return_routed_experts,
            },
        )
        return BatchCall(self._call_context, arguments).submit_samples()

    def tokenize(
        self,
        prompt: Prompt,
        template_variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool | None = None,
        keep_null_arguments: bool = False,
        image_data: Any = None,
        video_data: Any = None,
    ) -> list[int]:
        """Return the token ids of one text, chat or list of ids, validated as for generation.

        A chat reaches its template without null fields, and with tool-call arguments as objects.
        A `developer` message becomes a `system` message if the template lacks that role.
        If the prompt has images or videos, their placeholders are expanded, and the list carries
        their pixels, so it can be passed as a prompt.

        Args:
            prompt: The text, chat or list of ids.
            template_variables: Passed to the chat template, such as `tools`,
                `add_generation_prompt` or `continue_final_message`.
            add_special_tokens: Whether the tokenizer adds tokens such as BOS. Default: true for a
                text, and false for a chat, whose template has them.
            keep_null_arguments: Keep nulls in tool-call arguments that are given as objects. By
                default they are taken for the nulls that Parquet adds.
            image_data: As in `rollout`.
            video_data: As in `rollout`.
        """
        return self._input_processor.multimodal_tokenizer.tokenize_prompt(
            prompt,
            template_variables,
            parse_media_arguments(image_data, video_data, 1, is_single_prompt=True)[0],
            add_special_tokens=add_special_tokens,
            keep_null_arguments=keep_null_arguments,
        ).to_list()

    @property
    def last_report(self) -> RolloutReport | None:
        """The report of the latest blocking call."""
        return self._call_runner.last_report

    # Control of running requests

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """Abort a sample by its id, a prompt's samples by their `rid`, or all samples.

        They return their tokens so far, with the finish reason "abort". When this returns, they
        hold no KV.
        """
        self._control_client.abort_request(rid, abort_all)

    def pause_generation(self, mode: PauseMode | Literal["wait"] = "abort") -> None:
        """Stop generating until `continue_generation`.

        Unfinished requests are aborted ("abort"), kept without their KV ("retract"), or kept with
        it ("in_place"), or they finish first ("wait"). Meanwhile asynchronous calls wait, and
        blocking calls raise.
        """
        self._control_client.pause_generation(mode)

    def continue_generation(self) -> None:
        """Commit any weight update and end the pause.

        If memory is released or weights are missing, this raises and the engine stays paused.
        """
        self._control_client.continue_generation()

    @property
    def is_paused(self) -> bool:
        """Whether `pause_generation` is in effect."""
        return self._engine_loop.status.is_paused

    # Memory. Without a pause, a release or a flush first waits for the unfinished requests.

    @property
    def is_memory_released(self) -> bool:
        """Whether the memory of the weights or of the KV cache is released."""
        return self._engine_loop.status.is_memory_released

    @contextmanager
    def awake(
        self,
        policy: Policy | None = None,
        *,
        verify: bool = False,
        weight_version: WeightVersion = None,
    ) -> Iterator[Self]:
        """Resume the memory and load `policy` for a `with` block. Release the memory on exit.

        Args:
            policy: A model, or its tensors by Hugging Face name. None keeps the present weights.
            verify: Compare a checksum of each weight with the policy's, which copies every weight
                to the host.
            weight_version: A label for the weights. Default: the number of the update.
        """
        with self._memory_client.awake(policy, verify=verify, weight_version=weight_version):
            yield self

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Release the memory of "weights", "kv_cache" or, by default, both.

        Released weights are lost unless `enable_weights_cpu_backup` is set.
        """
        self._memory_client.release_memory_occupation(tags)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Allocate the released memory of "weights", "kv_cache" or, by default, both."""
        self._memory_client.resume_memory_occupation(tags)

    def flush_cache(self) -> Outcome:
        """Drop all cached prefixes. This also closes an open partial weight update."""
        return self._memory_client.flush_cache()

    # Weights. Every update drops the cached prefixes and, without a pause, first waits for the
    # unfinished requests. `flush_cache=False` means that more calls of the same update follow.

    @property
    def weight_version(self) -> str:
        """The label of the last committed update, or its number if it had no label."""
        return self._engine_loop.status.weight_version

    def update_weights_from_tensor(
        self,
        named_tensors: Policy | Sequence[str | bytes],
        load_format: str | None = None,
        flush_cache: bool = True,
        weight_version: WeightVersion = None,
    ) -> Outcome:
        """Copy a model, tensors by Hugging Face name, or one SGLang payload for each rank."""
        return self._weight_client.update_weights_from_tensor(
            named_tensors, load_format, flush_cache, weight_version
        )

    def update_weights_from_buffer(
        self,
        handle: Any,
        pieces: Any,
        weight_version: WeightVersion = None,
        flush_cache: bool = True,
    ) -> Outcome:
        """Copy one bucket from another process's `weight_sync.Sender`.

        `handle` is the sender's, and `pieces` is one item of its `pack`. When this returns, the
        sender may refill its buffer.
        """
        return self._weight_client.update_weights_from_buffer(
            handle, pieces, weight_version, flush_cache
        )

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        weight_version: WeightVersion = None,
    ) -> tuple[bool, str, int]:
        """Load a whole checkpoint of the same architecture.

        The result is SGLang's (success, message, number of paused requests).
        """
        return self._weight_client.update_weights_from_disk(model_path, load_format, weight_version)

    def update_weights_from_adapter(
        self,
        named_tensors: NamedTensors,
        peft_config: Mapping[str, Any],
        weight_version: WeightVersion = None,
    ) -> Outcome:
        """Set the weights to the base plus one whole LoRA adapter, given by PEFT's names."""
        return self._weight_client.update_weights_from_adapter(
            named_tensors, peft_config, weight_version
        )

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
        timeout: float | None = None,
    ) -> Outcome:
        """Join a trainer's process group, as the ranks from `rank_offset` up.

        A group of the same name is replaced. `timeout` is in seconds. Its default and its maximum
        are half of `watchdog_timeout`.
        """
        return self._weight_client.init_weights_update_group(
            master_address, master_port, rank_offset, world_size, group_name, backend, timeout
        )

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        weight_version: WeightVersion = None,
    ) -> Outcome:
        """Receive the trainer's next broadcasts, one for each name.

        With `load_format="flattened_bucket"`, one broadcast has the bytes of all tensors.
        """
        return self._weight_client.update_weights_from_distributed(
            names, dtypes, shapes, group_name, flush_cache, load_format, weight_version
        )

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> Outcome:
        """Leave a group that `init_weights_update_group` joined."""
        return self._weight_client.destroy_weights_update_group(group_name)

    def init_weight_transfer_engine(self, init_info: Mapping[str, Any]) -> Outcome:
        """Connect to one of vLLM's trainer-side senders, in place of any earlier one.

        With `master_address` in vLLM's `init_info`, this joins the trainer's NCCL communicator, or
        a gloo group on the CPU. Otherwise the weights will arrive by CUDA IPC.
        """
        return self._transfer_client.init_weight_transfer_engine(init_info)

    def update_weights_from_transfer(self, update_info: Mapping[str, Any]) -> Outcome:
        """Receive the tensors that vLLM's `update_info` describes."""
        return self._transfer_client.update_weights_from_transfer(update_info)

    def shutdown_weight_transfer_engine(self) -> Outcome:
        """Disconnect from the sender of `init_weight_transfer_engine`, if there is one."""
        return self._transfer_client.shutdown_weight_transfer_engine()

    def begin_weight_update(self, selector: str = "all") -> Outcome:
        """Open an update of several calls. Nothing is generated until `end_weight_update`.

        An open update that receives no call for `watchdog_timeout` seconds is aborted.
        """
        return self._weight_client.begin_weight_update(selector)

    def end_weight_update(self, checksums: Mapping[str, int] | None = None) -> Outcome:
        """Commit the open update. Raise if weights are missing or differ from `checksums`."""
        return self._weight_client.end_weight_update(checksums)

    def abort_weight_update(self) -> Outcome:
        """Abandon the open update. All weights must be sent again before the next generation."""
        return self._weight_client.abort_weight_update()

    def update_weight_version(self, new_version: str | int) -> Outcome:
        """Give the present weights a new label."""
        return self._weight_client.update_weight_version(new_version)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """Return the first `truncate_size` rows of a weight, as lists of floats."""
        return self._weight_client.get_weights_by_name(name, truncate_size)

    def weight_checksums(self) -> dict[str, int]:
        """Return a CRC-32 of each unsharded weight's bytes, in the engine's dtype."""
        return self._weight_client.weight_checksums()

    # Unmerged LoRA adapters, which a request selects with `lora_path`. They need `enable_lora`.

    @property
    def lora_adapters(self) -> dict[str, str]:
        """The weight version of each loaded adapter, by its name."""
        return dict(self._engine_loop.status.adapter_versions)

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        weight_version: WeightVersion = None,
    ) -> Outcome:
        """Load the adapter that PEFT saved in `lora_path`, or replace the one named `lora_name`.

        This waits for no request. Those of a replaced adapter continue with the new one.
        `weight_version` defaults to the name and the number of its load, such as "math:2".
        """
        return self._adapter_client.load_lora_adapter(lora_name, lora_path, weight_version)

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: Mapping[str, Any],
        weight_version: WeightVersion = None,
    ) -> Outcome:
        """Do what `load_lora_adapter` does, with PEFT's state dict and config."""
        return self._adapter_client.load_lora_adapter_from_tensors(
            lora_name, tensors, config_dict, weight_version
        )

    def unload_lora_adapter(self, lora_name: str) -> Outcome:
        """Free an adapter's slot, and abort its unfinished requests."""
        return self._adapter_client.unload_lora_adapter(lora_name)

    # The draft model

    def train_draft(self, seconds: float) -> None:
        """Train the draft model on recent rollouts for about `seconds`, beyond its time budget."""
        self._control_client.train_draft(seconds)

    def save_draft(self, path: str | os.PathLike[str]) -> None:
        """Save the draft model in a directory, for `speculative_draft_model_path`."""
        self._control_client.save_draft(path)

    # Monitoring

    def load(self) -> Load:
        """Return the current load and the totals since the start. Never blocks."""
        return self._monitor.get_load()

    def check_health(self) -> None:
        """Raise if a rank is dead or stuck, or if a weight update has timed out."""
        self._monitor.check_health()

    def wait_for_kernels(self) -> None:
        """Wait for the background compilation that the first long prefill starts.

        Only benchmarks need this.
        """
        self._control_client.wait_for_kernels()

    def start_profile(self, output_dir: str | os.PathLike[str] = ".") -> None:
        """Start recording a `torch.profiler` trace of each rank's process."""
        self._control_client.start_profile(output_dir)

    def stop_profile(self) -> str:
        """Write the traces, and return the path of the first rank's."""
        return self._control_client.stop_profile()

    def get_server_info(self) -> dict[str, Any]:
        """Return the options, with the values that the engine chose for some unset ones."""
        return self._monitor.get_server_info()

    def get_model_info(self) -> dict[str, Any]:
        """Return the model's paths and weight version, under SGLang's names."""
        return self._monitor.get_model_info()

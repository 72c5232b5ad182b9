"""The messages between an executor and its workers.

Requests and samples are sent as arrays whose layout is derived from their dataclasses, so a new
field of `Request` or `Sample` needs no change here.
"""

import dataclasses
import operator
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct, defstruct, structs

# These two modules define commands that RpcRequest includes.
import rollout.executor.transfer_commands
import rollout.executor.weight_commands  # noqa: F401
from rollout.engine.config import EngineConfig
from rollout.engine.distributed.errors import SerializedError
from rollout.engine.media import MediaItem, PromptMedia
from rollout.engine.request import Request, Sample, SamplingParams, TokenIds
from rollout.engine.status import EngineStatus
from rollout.executor.commands import Command, WorkerContext


def _derive_struct(name: str, record_class: Any, excluded_names: Collection[str]) -> Any:
    """Return an array-like struct class with the other fields of the dataclass `record_class`."""
    fields = [
        (field.name, field.type)
        for field in dataclasses.fields(record_class)
        if field.name not in excluded_names
    ]
    return defstruct(name, fields, array_like=True, gc=False)


SampleState: Any = _derive_struct("SampleState", Sample, {"request", "token_ids"})
RequestSettings: Any = _derive_struct(
    "RequestSettings",
    Request,
    {"request_id", "seed", "prompt_token_ids", "sampling_params", "media"},
)
_get_sample_state = operator.attrgetter(*SampleState.__struct_fields__)
_get_request_settings = operator.attrgetter(*RequestSettings.__struct_fields__)


class WorkerArguments(Struct):
    """What a worker reads from its standard input when it starts."""

    config: EngineConfig
    rank: int
    device: str
    listen_address: str  # The IP address of its gloo groups.
    # The parent's multiprocessing key, which opens CPU tensors serialized in its process tree.
    authentication_key: bytes


class SampleOutput(Struct, array_like=True):
    """A `Sample` without its request and prompt, which the receiver already has."""

    request_id: int
    output_token_ids: TokenIds
    state: SampleState

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        return cls(
            request_id=sample.request.request_id,
            output_token_ids=sample.output_token_ids,
            state=SampleState(*_get_sample_state(sample)),
        )

    def to_sample(self, request: Request) -> Sample:
        return Sample(
            request=request,
            token_ids=np.concatenate([request.prompt_token_ids, self.output_token_ids]),
            **structs.asdict(self.state),
        )


class RequestGroup(Struct, array_like=True):
    """Requests that differ only in their ids and seeds, so that the rest is sent once."""

    prompt_token_ids: TokenIds
    sampling_params: SamplingParams
    settings: RequestSettings
    media: PromptMedia | None  # Its items have no tensors: see `SubmitSamples.media_items`.
    # For each request: its id, its seed, and its output so far if it continues a partial rollout.
    members: list[tuple[int, int, SampleOutput | None]]

    @classmethod
    def from_samples(cls, samples: list[Sample]) -> Self:
        members = []
        for sample in samples:
            has_output = sample.is_prefilled or sample.routed_experts is not None
            output = SampleOutput.from_sample(sample) if has_output else None
            members.append((sample.request.request_id, sample.request.seed, output))
        request = samples[0].request
        media = request.media
        if media is not None:
            media = replace(media, items=tuple(replace(item, tensors={}) for item in media.items))
        return cls(
            prompt_token_ids=request.prompt_token_ids,
            # `sampling_seed` is already part of each request's seed, and may exceed 64 bits.
            sampling_params=structs.replace(request.sampling_params, sampling_seed=None),
            settings=RequestSettings(*_get_request_settings(request)),
            media=media,
            members=members,
        )

    def iter_samples(self, media_items: dict[bytes, MediaItem]) -> Iterator[Sample]:
        media = self.media
        if media is not None:
            media = replace(media, items=tuple(media_items[key] for key in media.content_hashes))
        settings = structs.asdict(self.settings)
        for request_id, seed, output in self.members:
            request = Request(
                request_id=request_id,
                seed=seed,
                prompt_token_ids=self.prompt_token_ids,
                sampling_params=self.sampling_params,
                media=media,
                **settings,
            )
            if output is None:
                yield Sample(request=request, token_ids=self.prompt_token_ids)
            else:
                yield output.to_sample(request)


class SubmitSamples(Command[None]):
    """Queues samples on a core in another process."""

    groups: list[RequestGroup]
    # By content hash. Trainers send an image with each of a prompt's samples, in any order.
    media_items: dict[bytes, MediaItem] = msgspec.field(default_factory=dict)

    @classmethod
    def from_samples(cls, samples: list[Sample]) -> Self:
        runs = groupby(samples, _get_group_key)
        all_media = filter(None, (sample.request.media for sample in samples))
        return cls(
            groups=[RequestGroup.from_samples(list(run)) for _, run in runs],
            media_items={item.content_hash: item for media in all_media for item in media.items},
        )

    def to_samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.iter_samples(self.media_items)]

    def execute(self, context: WorkerContext) -> None:
        context.core.submit_samples(self.to_samples())


class StepReport(Struct, tag=True):
    """Sent by a replica's first rank after every step, and by any rank whose step fails."""

    outputs: list[SampleOutput]
    status: EngineStatus
    error: SerializedError | None = None


class RpcResponse(Struct, tag=True):
    """Sent by every rank when it has started, and after every command."""

    result: Any = None
    error: SerializedError | None = None
    status: EngineStatus | None = None  # None only if the worker failed to start.
    timings: dict[str, float] = {}


def _get_group_key(sample: Sample) -> tuple[object, ...]:
    """The samples of one prompt share these objects, so comparing their identity suffices."""
    request = sample.request
    return (
        id(request.prompt_token_ids),
        id(request.sampling_params),
        id(request.media),
        _get_request_settings(request),
    )


def _iter_subclasses(base_class: Any) -> Iterator[type]:
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


RpcRequest: Any = reduce(operator.or_, _iter_subclasses(Command))
WorkerReply = StepReport | RpcResponse

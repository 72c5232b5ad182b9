"""The executor for one engine core in each of a trainer's ranks.

Each `tp_size` consecutive ranks run one replica, and must make the same calls in the same order.
"""

import socket
import time
from datetime import timedelta

import torch.distributed as dist

from rollout.engine.config import EngineConfig
from rollout.engine.device.selection import resolve_device
from rollout.engine.distributed.errors import RankError, SerializedError
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.executor.base import PendingWork, Submission
from rollout.executor.local import LocalExecutor
from rollout.executor.process_groups import create_tp_group
from rollout.executor.rpc import SubmitSamples
from rollout.executor.serialization import decode_message, encode_message
from rollout.weight_sync.process_groups import LOOPBACK_ADDRESS

# The sampling noise of an unseeded request depends on its id, so ranks must not share ids.
REQUEST_IDS_PER_RANK = 1 << 40
RETRY_SECONDS = 0.005

MAX_MEDIA_BYTES = 3 << 30  # A MessagePack value is limited to 4 GiB.

SubmissionMessage = SubmitSamples | SerializedError


class TrainerExecutor(LocalExecutor):
    """A local executor whose core is one rank of a tensor-parallel group of trainer processes."""

    def __init__(self, config: EngineConfig, model_info: ModelInfo) -> None:
        if not dist.is_initialized():
            raise ValueError("placement 'trainer' needs torch.distributed to be initialized")
        world_size = dist.get_world_size()
        replica_count, remainder = divmod(world_size, config.tp_size)
        if remainder != 0 or config.dp_size not in (None, replica_count):
            raise ValueError(
                f"tp_size={config.tp_size} and dp_size={config.dp_size} "
                f"do not match the trainer's {world_size} ranks"
            )
        self.first_request_id = dist.get_rank() * REQUEST_IDS_PER_RANK
        self.is_shared = config.tp_size > 1
        self._tp_group = _connect_trainer_ranks(config) if self.is_shared else RankGroup()
        self._stalled_seconds = 0.0
        super().__init__(config, model_info, self._tp_group)

    def synchronize_pending_work(self, pending_work: PendingWork) -> PendingWork:
        """Start the ranks' n-th calls together, and a command once all ranks have reached it."""
        all_work: list[PendingWork] = self._tp_group.all_gather_object(
            "pending work", pending_work, PendingWork, reset_timeout=True
        )
        common_work = PendingWork(
            call_count=min(work.call_count for work in all_work),
            cancelled_request_ids=[
                request_id for work in all_work for request_id in work.cancelled_request_ids
            ],
            has_command=all(work.has_command for work in all_work),
            is_update_expired=any(work.is_update_expired for work in all_work),
        )
        has_new_work = (
            common_work.call_count > 0 or common_work.has_command or common_work.is_update_expired
        )
        if has_new_work or self.get_status().is_runnable:
            self._stalled_seconds = 0.0
        else:
            self._wait_for_other_ranks()
        return common_work

    def gather_submissions(self, submissions: list[Submission]) -> list[Submission]:
        if not self.is_shared:
            return submissions
        local_messages = [self._serialize_submission(submission) for submission in submissions]
        payloads = self._tp_group.all_gather_object(
            "submissions", encode_message(local_messages), bytes
        )
        messages_by_rank = [decode_message(data, list[SubmissionMessage]) for data in payloads]
        return [
            _merge_submissions(submission, messages)
            for submission, *messages in zip(submissions, *messages_by_rank, strict=True)
        ]

    def _serialize_submission(self, submission: Submission) -> SubmissionMessage:
        if isinstance(submission, Exception):
            return SerializedError.from_exception(submission, self._tp_group.global_rank)
        message = SubmitSamples.from_samples(submission)
        byte_count = sum(item.byte_count for item in message.media_items.values())
        if byte_count > MAX_MEDIA_BYTES:
            error = ValueError(
                f"the call's images and videos take {byte_count:,} bytes, but tensor-parallel "
                f"ranks exchange at most {MAX_MEDIA_BYTES:,}: split the call"
            )
            return SerializedError.from_exception(error, self._tp_group.global_rank)
        return message

    def _wait_for_other_ranks(self) -> None:
        time.sleep(RETRY_SECONDS)
        self._stalled_seconds += RETRY_SECONDS
        if self._stalled_seconds > self._tp_group.timeout_seconds:
            ranks = list(self._tp_group.ranks)
            raise self._tp_group.mark_failed(f"ranks {ranks} made different calls")


def _merge_submissions(
    local_submission: Submission, messages: list[SubmissionMessage]
) -> Submission:
    """Return one call's samples from all ranks, or an error: this rank's own if it has one."""
    if isinstance(local_submission, Exception):
        return local_submission
    samples = []
    for message in messages:
        if isinstance(message, SerializedError):
            return message.to_exception()
        samples += message.to_samples()
    return samples


def _connect_trainer_ranks(config: EngineConfig) -> RankGroup:
    """Create this rank's tensor-parallel group. It uses the trainer's store, but not its groups."""
    assert dist.group.WORLD is not None
    trainer_store = dist.group.WORLD.get_group_store()
    global_rank = dist.get_rank()
    tp_rank = global_rank % config.tp_size
    first_rank = global_rank - tp_rank
    ranks = range(first_rank, first_rank + config.tp_size)

    # The ranks may create several engines, and each needs keys of its own.
    group_prefix = f"rollout/{ranks}"
    engine_number = trainer_store.add(f"{group_prefix}/engine_count/{global_rank}", 1)
    store = dist.PrefixStore(f"{group_prefix}/{engine_number}", trainer_store)

    store.set(f"hostname/{global_rank}", socket.gethostname())
    hostnames = set()
    for rank in ranks:
        try:
            store.wait([f"hostname/{rank}"], timedelta(seconds=config.start_timeout_seconds))
        except RuntimeError as error:
            raise RankError(
                f"rank {rank} did not start an engine in {config.start_timeout_seconds:g} s"
            ) from error
        hostnames.add(store.get(f"hostname/{rank}"))
    listen_address = LOOPBACK_ADDRESS if len(hostnames) == 1 else None
    return create_tp_group(store, ranks, tp_rank, resolve_device(config), config, listen_address)

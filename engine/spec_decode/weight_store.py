"""Keeps the draft weights across memory releases and weight updates."""

import torch
from torch import Tensor

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME, VocabParallelEmbedding
from rollout.engine.spec_decode.drafter import DraftBuffers
from rollout.engine.spec_decode.weight_schema import D2T_NAME, check_d2t


class DraftWeightStore:
    """The device weights that the drafter reads, and a lazily updated host copy of them.

    The device weights are in the KV cache region, whose contents are lost on a release.
    """

    def __init__(
        self,
        *,
        tensors: dict[str, Tensor],
        buffers: DraftBuffers,
        copies_target_lm_head: bool,
        target_lm_head: VocabParallelEmbedding,
        target_vocab_size: int,
        communicator: Communicator | None,
    ) -> None:
        self._copies_target_lm_head = copies_target_lm_head
        self._target_vocab_size = target_vocab_size
        self.vocab_ids = buffers.vocab_ids
        self._index_buffers = buffers.index_buffers
        self._target_lm_head = target_lm_head
        self._communicator = communicator
        self.device_tensors = buffers.weights
        self._host_tensors = {}
        for name, tensor in self.device_tensors.items():
            host_tensor = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            if name in tensors:
                host_tensor.copy_(tensors[name])
            else:
                host_tensor.zero_()
            self._host_tensors[name] = host_tensor
        # An LM head that the checkpoint omits has no values until it is copied from the target.
        self._uninitialized_names = self.device_tensors.keys() - tensors.keys()
        self._is_on_device = False
        self._stale_host_names: set[str] = set()
        self.write_count = 0  # calls of `write_chunk`

    def prepare_device_weights(self) -> None:
        """Restore the device weights if they were released, and recompute what derives from them.

        Every tensor-parallel rank must call this, with the target's weights loaded.
        """
        if not self._is_on_device:
            self._is_on_device = True
            for name, tensor in self._host_tensors.items():
                self.device_tensors[name].copy_(tensor)
        for indices in self._index_buffers:
            torch.arange(len(indices), out=indices, device=indices.device)
        if D2T_NAME in self.device_tensors:
            self.vocab_ids += self.device_tensors[D2T_NAME]
        if self._copies_target_lm_head:
            self.gather_target_lm_head(self.vocab_ids, out=self.device_tensors[LM_HEAD_WEIGHT_NAME])
            self._stale_host_names.add(LM_HEAD_WEIGHT_NAME)
            self._uninitialized_names.clear()

    def gather_target_lm_head(self, token_ids: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the target's LM head rows for `token_ids`, in `out` if it is given.

        Under tensor parallelism, each rank gives the rows of its shard and zeros to an all-reduce.
        """
        shard = self._target_lm_head.weight
        offsets = token_ids - self._target_lm_head.first_token_id
        clamped_offsets = offsets.clamp(0, len(shard) - 1)
        out = torch.index_select(shard, 0, clamped_offsets, out=out)
        if self._communicator is not None:
            is_outside_shard = clamped_offsets != offsets
            self._communicator.all_reduce(out.masked_fill_(is_outside_shard[:, None], 0))
        return out

    def broadcast_weights(self, tensors: dict[str, Tensor]) -> None:
        """Write the first tensor-parallel rank's `tensors` to the device weights of all ranks."""
        for name, tensor in tensors.items():
            self.device_tensors[name].copy_(tensor)
            if self._communicator is not None:
                self._communicator.broadcast(self.device_tensors[name])
        self._stale_host_names.update(tensors)

    def write_chunk(self, name: str, rows: Tensor, first_row: int) -> None:
        """Write rows from a weight update. This works while the device weights are released."""
        self._update_host_tensors()
        if name == D2T_NAME:
            check_d2t(rows, self._target_vocab_size, first_row)
        row_range = slice(first_row, first_row + len(rows))
        self._host_tensors[name][row_range].copy_(rows)
        if self._is_on_device:
            self.device_tensors[name][row_range].copy_(rows)
        self.write_count += 1

    def get_host_tensors(self) -> dict[str, Tensor]:
        self._update_host_tensors()
        return self._host_tensors

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the host tensors that have values."""
        return {
            name: tensor
            for name, tensor in self.get_host_tensors().items()
            if name not in self._uninitialized_names
        }

    def offload_to_host(self) -> None:
        """Call before the device weights are released."""
        self._update_host_tensors()
        self._is_on_device = False

    def _update_host_tensors(self) -> None:
        for name in self._stale_host_names:
            self._host_tensors[name].copy_(self.device_tensors[name])
        self._stale_host_names.clear()

"""Chooses the vocabulary of a training interval, and gathers the LM heads for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.engine.spec_decode.training.replay_buffer import ReplayBuffer
from rollout.engine.spec_decode.weight_schema import D2T_NAME
from rollout.engine.spec_decode.weight_store import DraftWeightStore


class LmHeads(NamedTuple):
    """Frozen LM heads with a row for each token that the loss covers. They may be one tensor."""

    target: Tensor
    draft: Tensor


def prepare_lm_heads(
    spec: TrainingSpec, store: DraftWeightStore, replay_buffer: ReplayBuffer
) -> LmHeads:
    """A draft model that copies the target's LM head first gets the most frequent token ids.

    Every tensor-parallel rank must call this.
    """
    weights = store.device_tensors
    vocab_size = spec.draft_spec.vocab_size
    if spec.copies_target_lm_head:
        target_ids = replay_buffer.get_most_frequent_ids(vocab_size)
        store.broadcast_weights({D2T_NAME: torch.from_numpy(target_ids - np.arange(vocab_size))})
        store.prepare_device_weights()
        if vocab_size == spec.loss_vocab_size:
            return LmHeads(target=weights[LM_HEAD_WEIGHT_NAME], draft=weights[LM_HEAD_WEIGHT_NAME])

    vocab_ids = store.vocab_ids
    frequent_rows = replay_buffer.get_most_frequent_ids(
        spec.loss_vocab_size, candidate_ids=vocab_ids.to("cpu", copy=True).numpy()
    )
    rows = torch.from_numpy(frequent_rows).to(vocab_ids.device)
    target = store.gather_target_lm_head(vocab_ids[rows])
    draft = weights[LM_HEAD_WEIGHT_NAME][rows] if LM_HEAD_WEIGHT_NAME in weights else target
    if spec.lm_head_extension_name is not None:
        draft = torch.cat([draft, weights[spec.lm_head_extension_name][rows]], dim=1)
    return LmHeads(target=target, draft=draft)

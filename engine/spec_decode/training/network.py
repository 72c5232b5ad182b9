"""What the trainer needs to know about a draft model of any architecture."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch

# The loss covers the most frequent tokens of a larger draft vocabulary, to bound its memory.
MAX_LOSS_VOCAB_SIZE = 32768


@dataclass(frozen=True, kw_only=True)
class TrainingSpec:
    """The description of a trainable draft model, which exists before its device memory."""

    draft_spec: ModelSpec  # `vocab_size` is the size of the draft vocabulary
    target_vocab_size: int
    aux_hidden_size: int  # of the target's hidden states that the model reads for one token
    trainable_shapes: dict[str, torch.Size]  # by weight name
    # How many tokens pass through the layers in one step, for each token of the batch.
    forward_token_ratio: float
    # If set, training chooses the draft vocabulary, and the LM head has the target's rows for it.
    copies_target_lm_head: bool = False
    # A frozen weight [draft vocabulary, size] that is appended to the columns of the LM head.
    lm_head_extension_name: str | None = None

    @property
    def loss_vocab_size(self) -> int:
        return min(self.draft_spec.vocab_size, MAX_LOSS_VOCAB_SIZE)


class DraftPass(NamedTuple):
    """The predictions of one draft depth. Each one's parent is the previous token of the batch."""

    hidden_states: Tensor  # the input of the LM head
    token_indices: slice  # the batch tokens whose next-token distribution they predict


class DraftNetwork(Protocol):
    """The function that a drafter computes with the inference kernels, written for autograd."""

    def prepare_interval(self) -> None:
        """Read what the network needs of the target's weights. Every rank calls this."""

    def compute_passes(self, batch: TrainingBatch, weights: dict[str, Tensor]) -> list[DraftPass]:
        """Return one pass for each depth. `weights` are the trainable ones.

        All shapes must be static, so that the step can be captured in a CUDA graph.
        """

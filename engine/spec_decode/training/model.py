"""The loss and the optimizer step of a draft model of any architecture.

All shapes are static, so that the step can be captured in a CUDA graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.muon import MuonOptimizer
from rollout.engine.spec_decode.training.network import DraftNetwork, TrainingSpec
from rollout.kernels.ops import get_ops

# The peak learning rate up to BASE_HIDDEN_SIZE. It is inversely proportional to larger sizes.
BASE_LEARNING_RATE = 3e-3
BASE_HIDDEN_SIZE = 1024
# The loss mixes cross-entropy, which converges quickly, with total variation distance, which is
# the rejection probability. The weight of cross-entropy is exp(-CROSS_ENTROPY_DECAY * overlap),
# where overlap = 1 - total variation distance in the previous step.
CROSS_ENTROPY_DECAY = 2.0


@contextmanager
def _isolate_autograd() -> Iterator[None]:
    """Make autograd independent of an RL trainer in the same process.

    Its backward pass may occupy autograd's worker thread, and its saved-tensor hooks would break
    the graph capture.
    """
    with (
        autograd.set_multithreading_enabled(False),
        autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


class TrainableDraftModel:
    """Distills the target's next-token distribution into the draft model. It starts on the host."""

    def __init__(
        self,
        spec: TrainingSpec,
        network: DraftNetwork,
        tensors: dict[str, Tensor],
        *,
        is_pretrained: bool,
        pin_memory: bool,
    ) -> None:
        self._network = network
        hidden_size = spec.draft_spec.hidden_size
        self.optimizer = MuonOptimizer(
            {name: tensors[name] for name in spec.trainable_shapes},
            learning_rate=BASE_LEARNING_RATE * min(BASE_HIDDEN_SIZE / hidden_size, 1),
            is_pretrained=is_pretrained,
            pin_memory=pin_memory,
        )
        # The mean cross-entropy and overlap of the last step's first draft pass.
        self._last_metrics = torch.zeros(2, dtype=torch.float32, device="cpu")

    @property
    def last_cross_entropy(self) -> Tensor:
        return self._last_metrics[0]

    def move_to(self, device: torch.device) -> None:
        self.optimizer.move_to(device)
        self._last_metrics = self._last_metrics.to(device)

    def has_finite_weights(self) -> bool:
        return bool(self.optimizer.ema_weights.sum().isfinite())

    def get_ema_weights(self) -> dict[str, Tensor]:
        """Return the moving average of the trainable weights, which is what the drafter uses."""
        return self.optimizer.unflatten_weights(self.optimizer.ema_weights)

    @_isolate_autograd()
    def train_step(
        self, batch: TrainingBatch, target_lm_head: Tensor, draft_lm_head: Tensor
    ) -> None:
        """Run one optimizer step. Both LM heads are frozen, and have rows for the same tokens."""
        ops = get_ops(batch.aux_hidden_states.device)
        dtype = batch.aux_hidden_states.dtype
        flat_weights = self.optimizer.weights.to(dtype).detach()
        token_count = len(batch.positions)
        # The cuDNN backend takes seconds to build its plan.
        with torch.enable_grad(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            weights = self.optimizer.unflatten_weights(flat_weights.requires_grad_())
            passes = self._network.compute_passes(batch, weights)

        # A fused kernel computes the loss and its gradient, so autograd never stores logits.
        logits = flat_weights.new_empty(token_count, len(draft_lm_head), dtype=torch.float32)
        # Context tokens may have no final hidden state, and NaN would survive their weight of 0.
        final_hidden_states = batch.final_hidden_states.masked_fill(
            batch.span_offsets[:, None] < 0, 0
        )
        ops.compute_logits(final_hidden_states, target_lm_head, logits)
        target_probs = logits.softmax(1).to(dtype)
        logit_gradients = torch.empty_like(target_probs)
        cross_entropy_weight = (-CROSS_ENTROPY_DECAY * self._last_metrics[1:]).exp()
        # A token's weight is the probability that the draft tokens before it are accepted.
        token_weights = (batch.span_offsets >= 0).float()
        hidden_state_gradients = []
        for depth, (hidden_states, token_indices) in enumerate(passes):
            count = len(hidden_states)
            pass_weights = token_weights[token_indices]
            ops.compute_logits(hidden_states.detach(), draft_lm_head, logits[:count])
            token_metrics = ops.compute_draft_loss(
                logits[:count],
                target_probs[token_indices].contiguous(),
                pass_weights * (token_count / count),
                cross_entropy_weight,
                logit_gradients[:count],
            )
            hidden_state_gradients.append(logit_gradients[:count] @ draft_lm_head)
            if depth == 0:
                metric_sums = (token_metrics * pass_weights).sum(1)
                self._last_metrics.copy_(metric_sums / pass_weights.sum().clamp(min=1))
            overlaps = token_metrics[1]
            acceptance_probs = torch.zeros_like(token_weights)
            acceptance_probs[token_indices] = pass_weights * overlaps
            has_parent_in_span = batch.span_offsets > depth
            token_weights = acceptance_probs.roll(1) * has_parent_in_span
        outputs = [draft_pass.hidden_states for draft_pass in passes]
        (gradient,) = autograd.grad(outputs, flat_weights, hidden_state_gradients)
        self.optimizer.step(gradient)

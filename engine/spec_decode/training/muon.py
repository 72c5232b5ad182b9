"""The Muon optimizer (Jordan et al., 2024) on one flat tensor.

Unlike `torch.optim.Muon`, its step can be captured in a CUDA graph, and its whole state moves
between the host and the device in one copy.
"""

import math
from itertools import groupby

import torch
from torch import Tensor

# The momentum coefficient is 1 - 1 / horizon. Early gradients go stale quickly, so the horizon
# starts short and grows.
MIN_MOMENTUM_HORIZON_STEPS = 5
MAX_MOMENTUM_HORIZON_STEPS = 20
MOMENTUM_HORIZON_GROWTH_PER_STEP = 0.01

WEIGHT_DECAY = 0.05
WARMUP_STEPS = 10
DECAY_STEPS = 400
# The policy keeps changing, so the learning rate never decays below this fraction of its peak.
MIN_LEARNING_RATE_FRACTION = 0.1

# The exponential moving average (EMA) of the weights spans about the last tenth of the steps. It
# has the effect of learning rate annealing at whichever step training stops.
EMA_HORIZON_FRACTION = 0.1
MAX_EMA_HORIZON_STEPS = 1000

MATRIX_UPDATE_RMS = 0.2  # that of a typical Adam update
VECTOR_UPDATE_SIZE = 0.5
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class MuonOptimizer:
    """Holds fp32 master weights, their momentum and their EMA, initially on the host.

    Matrices get orthogonalized Nesterov updates, and vectors get sign updates. With
    `is_pretrained`, the learning rate stays at its minimum after the warmup.
    """

    weights: Tensor
    ema_weights: Tensor
    step_count: Tensor
    learning_rate_scale: Tensor

    def __init__(
        self,
        tensors: dict[str, Tensor],
        *,
        learning_rate: float,
        is_pretrained: bool,
        pin_memory: bool,
    ) -> None:
        # Equal shapes are adjacent in the flat tensor, so they are updated as one batch.
        names = sorted(tensors, key=lambda name: (-tensors[name].ndim, *tensors[name].shape))
        self._shapes = {name: tensors[name].shape for name in names}
        self._learning_rate = learning_rate
        self._is_pretrained = is_pretrained
        weights = torch.cat(
            [tensors[name].detach().to("cpu", torch.float32).flatten() for name in names]
        )
        self._host_state = torch.zeros(
            3 * len(weights) + 2, dtype=torch.float32, device="cpu", pin_memory=pin_memory
        )
        self._bind_state(self._host_state)
        self.learning_rate_scale.fill_(1)
        self.weights.copy_(weights)
        self.ema_weights.copy_(weights)

    def unflatten_weights(self, flat_weights: Tensor) -> dict[str, Tensor]:
        """Return named views of a tensor that has the layout of `self.weights`."""
        parts = flat_weights.split([shape.numel() for shape in self._shapes.values()])
        return {
            name: part.view(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def move_to(self, device: torch.device) -> None:
        if device.type == self._state.device.type:
            return
        if device.type == "cpu":
            self._bind_state(self._host_state.copy_(self._state))
        else:
            self._bind_state(self._host_state.to(device))

    def add_delta(self, tensors: dict[str, Tensor], step_count: int) -> None:
        """Add `tensors` to the weights and to their EMA, and advance the schedules."""
        ema_weights = self.unflatten_weights(self.ema_weights)
        for name, weight in self.unflatten_weights(self.weights).items():
            delta = tensors[name].to(weight.device)
            weight.add_(delta)
            ema_weights[name].add_(delta)
        self.step_count.add_(step_count)

    def step(self, gradient: Tensor) -> None:
        """Apply one update. All schedules are computed on the device, from `step_count`."""
        step_count = self.step_count.add_(1)
        learning_rate = self._compute_learning_rate(step_count)
        momentum_horizon = (
            MIN_MOMENTUM_HORIZON_STEPS + step_count * MOMENTUM_HORIZON_GROWTH_PER_STEP
        )
        beta = 1 - 1 / momentum_horizon.clamp(max=MAX_MOMENTUM_HORIZON_STEPS)
        torch.addcmul(gradient, self._momentum, beta, out=self._momentum)
        nesterov = torch.addcmul(gradient, self._momentum, beta, out=torch.empty_like(gradient))

        start = 0
        for shape, equal_shapes in groupby(self._shapes.values()):
            end = start + len(list(equal_shapes)) * shape.numel()
            weights = self.weights[start:end].view(-1, *shape)
            direction = nesterov[start:end].view(-1, *shape)
            if len(shape) == 2:
                update_scale = MATRIX_UPDATE_RMS * math.sqrt(max(shape))
                weights.mul_(1 - learning_rate * WEIGHT_DECAY)
                weights.addcmul_(
                    _orthogonalize_matrices(direction), learning_rate, value=-update_scale
                )
            else:
                weights.addcmul_(direction.sign(), learning_rate, value=-VECTOR_UPDATE_SIZE)
            start = end

        ema_horizon = (1 + step_count * EMA_HORIZON_FRACTION).clamp(max=MAX_EMA_HORIZON_STEPS)
        self.ema_weights.lerp_(self.weights, 1 / ema_horizon)

    def _compute_learning_rate(self, step_count: Tensor) -> Tensor:
        """Linear warmup, then inverse square root decay."""
        decay: Tensor | float = MIN_LEARNING_RATE_FRACTION
        if not self._is_pretrained:
            decay = (1 + step_count / DECAY_STEPS).rsqrt().clamp(min=MIN_LEARNING_RATE_FRACTION)
        warmup = (step_count / WARMUP_STEPS).clamp(max=1)
        return self._learning_rate * self.learning_rate_scale * warmup * decay

    def _bind_state(self, state: Tensor) -> None:
        """Make every state attribute a view of `state`."""
        self._state = state
        self.weights, self._momentum, self.ema_weights = state[:-2].view(3, -1)
        self.step_count = state[-2:-1]
        self.learning_rate_scale = state[-1:]


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of a batch of matrices near 1, by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        if is_tall:
            x = torch.baddbmm(x, x, polynomial, beta=a)
        else:
            x = torch.baddbmm(x, polynomial, x, beta=a)
    return x

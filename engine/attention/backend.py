"""The types that attention backends share with the layers that call them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rollout.kernels.tables import LayerKV

# (queries, the layer's KV cache, its sliding window or 0, output). A backend plans a batch once,
# and returns such a function for all layers to call.
AttentionFunction = Callable[[Tensor, LayerKV, int, Tensor], None]


class HeadShape(NamedTuple):
    """The attention heads of one model on this rank."""

    head_count: int
    kv_head_count: int
    head_size: int

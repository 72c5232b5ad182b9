"""The target model's forward pass, which prefill and decode share."""

from typing import TYPE_CHECKING

from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.attention.gated_delta_backend import GatedDeltaBatch
from rollout.engine.layers.media_inputs import MediaInputs
from rollout.engine.model_runner.input_buffers import InputBuffers
from rollout.engine.models.decoder import Decoder
from rollout.engine.spec_decode.drafter import Drafter
from rollout.kernels.lora import LoraBatch
from rollout.kernels.tables import TokenBatch

if TYPE_CHECKING:
    from rollout.engine.model_runner.media_runner import MediaRunner


class ForwardPass:
    """Runs the target model, and passes its hidden states to the drafter if there is one."""

    def __init__(
        self,
        decoder: Decoder,
        drafter: Drafter | None,
        media_runner: "MediaRunner | None",
        buffers: InputBuffers,
    ) -> None:
        self._decoder = decoder
        self._drafter = drafter
        self.media_runner = media_runner  # prepares the `media` of a pass
        self._buffers = buffers
        self._window_groups = buffers.kv_cache.window_groups

    def compute_hidden_states(
        self,
        tokens: TokenBatch,
        attention_function: AttentionFunction,
        gated_delta_batch: GatedDeltaBatch | None,
        kv_only: bool = False,
        lora_batch: LoraBatch | None = None,
        media: MediaInputs | None = None,
    ) -> Tensor:
        """Write the KV of `tokens` and return their final hidden states, unless `kv_only`."""
        activations = self._buffers.activations.get_prefix(len(tokens.token_id))
        hook = None if self._drafter is None else self._drafter.capture_aux_hidden_state
        if self._window_groups is not None:
            self._window_groups.compute_slots(tokens)
        self._decoder.embed_tokens(tokens.token_id, activations.residual)
        self._decoder.forward(
            tokens,
            activations,
            attention_function,
            kv_only,
            hook,
            gated_delta_batch,
            lora_batch,
            media,
        )
        return activations.normed

    def update_draft_kv_cache(
        self, tokens: TokenBatch, hidden_states: Tensor, draft_attention: AttentionFunction | None
    ) -> None:
        """Call it after every pass, even one without drafts: the hidden states are not kept."""
        if self._drafter is not None:
            last_in_page = self._buffers.sampler_output.last_in_page[: len(hidden_states)]
            self._drafter.update_kv_cache(tokens, hidden_states, last_in_page, draft_attention)

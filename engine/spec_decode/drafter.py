"""The interfaces through which the engine uses a draft model of any architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.engine.attention.backend import AttentionFunction
from rollout.engine.distributed.communicator import Communicator
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.model_loader.weight_schema import DraftWeightSchema
from rollout.engine.models.decoder import Decoder
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.engine.spec_decode.checkpoint_writer import CheckpointWriter
from rollout.engine.spec_decode.cost_model import StepCosts
from rollout.engine.spec_decode.draft_cache import DraftCache
from rollout.engine.spec_decode.ngram import NgramBias
from rollout.engine.spec_decode.training.feature_writer import FeatureWriter
from rollout.engine.spec_decode.training.network import DraftNetwork, TrainingSpec
from rollout.kernels.tables import PagedTokenIds, RequestState, SamplerOutput, TokenBatch
from rollout.kernels.tuning import DeviceProfile

# Returns the attention function for (the tokens of one draft pass, their count per request).
AttentionFactory = Callable[[TokenBatch, int], AttentionFunction]


class StepBuffers(NamedTuple):
    """The model runner's tensors that a drafter uses. Every batch fills a prefix of them."""

    tokens: TokenBatch
    final_hidden_states: Tensor
    request_state: RequestState
    paged_token_ids: PagedTokenIds
    logits: Tensor  # free to use until the target model runs
    workspace: Tensor


class TrainableDrafter(NamedTuple):
    """The parts of a drafter that online training uses."""

    spec: TrainingSpec
    network: DraftNetwork
    feature_writer: FeatureWriter


class Drafter(Protocol):
    """Proposes draft tokens. Its methods are captured in CUDA graphs, so they never synchronize.

    A draft token is accepted only if it equals the target's own sample, so a drafter affects speed
    but not results.
    """

    @property
    def ngram_bias(self) -> NgramBias | None:
        """None with `speculative_disable_ngram_bias`."""

    @property
    def trainable(self) -> TrainableDrafter | None:
        """None unless the engine trains the draft model."""

    @property
    def needs_final_hidden_states(self) -> bool:
        """Whether a prefill must run the target's last layer beyond its KV write."""

    @property
    def needs_update_attention(self) -> bool:
        """Whether `update_kv_cache` runs attention, as it must for a later draft layer's KV."""

    def capture_aux_hidden_state(self, layer_index: int, residual: Tensor) -> None:
        """Receive the input of a target layer. The last call gives the output of the last layer."""

    def propose_tokens(
        self,
        tree: DraftTreeShape,
        tokens: TokenBatch,
        make_attention: AttentionFactory,
    ) -> None:
        """Choose the draft tokens of a decode step and their parents, before the target runs."""

    def update_kv_cache(
        self,
        tokens: TokenBatch,
        final_hidden_states: Tensor,
        ended_pages: Tensor,
        attention_function: AttentionFunction | None,
    ) -> None:
        """Write the draft KV of `tokens`, after every forward pass of the target.

        `ended_pages` holds a token's page if it is now the last token there, else the null page.
        `attention_function` covers `tokens` with the draft model's heads, and is None unless
        `needs_update_attention` is set.
        """

    def record_accepted_tokens(
        self, tree: DraftTreeShape, tokens: TokenBatch, sampled: SamplerOutput
    ) -> None:
        """Learn from a decode step, after `update_kv_cache`."""


class DraftBuffers(Protocol):
    """A draft model's device memory. It is released and resumed with the KV cache."""

    @property
    def spec(self) -> ModelSpec:
        """The shape of the draft layers."""

    @property
    def weights(self) -> dict[str, Tensor]:
        """The draft model's own weights, by name."""

    @property
    def vocab_ids(self) -> Tensor:
        """The target token id of each column of the draft logits."""

    @property
    def index_buffers(self) -> list[Tensor]:
        """Tensors that the weight store fills with 0, 1, 2, ... They include `vocab_ids`."""

    @property
    def first_kv_index(self) -> int:
        """The first position of a request that has draft KV."""

    @property
    def kv_planes(self) -> list[Tensor]:
        """Tensors [planes, pages, heads, page_size, head_size] that move with a token's KV."""

    @property
    def page_planes(self) -> list[Tensor]:
        """Tensors [planes, pages, ...] that are copied with a page."""

    def create_drafter(
        self,
        target: Decoder,
        vocab_limit: int,
        step_buffers: StepBuffers,
        communicator: Communicator | None,
    ) -> Drafter:
        """Return a drafter that uses these buffers and proposes ids below `vocab_limit`."""


class DraftModel(Protocol):
    """A draft model on the host, which the engine needs only while it starts."""

    @property
    def spec(self) -> ModelSpec:
        """The shape of the draft layers. Every tensor-parallel rank runs them unsharded."""

    @property
    def is_pretrained(self) -> bool:
        """False if the engine initializes the weights."""

    @property
    def copies_target_lm_head(self) -> bool:
        """Whether the LM head is a copy of the target's rows, which follows weight updates."""

    @property
    def weight_schema(self) -> DraftWeightSchema:
        """The names and shapes of the `draft.` weights."""

    @property
    def checkpoint_writer(self) -> CheckpointWriter | None:
        """None if the architecture cannot be saved."""

    @property
    def max_depth(self) -> int:
        """The depth of the deepest tree that the model can draft."""

    @property
    def training_spec(self) -> TrainingSpec | None:
        """None unless the engine trains the model."""

    def get_initial_tensors(self) -> dict[str, Tensor]:
        """Return the initial values of `DraftBuffers.weights`."""

    def create_cache(self, directory: Path, model_name: str) -> DraftCache | None:
        """Return the model's entry in the draft cache, or None if it is not cached."""

    def estimate_step_costs(
        self, target_spec: ModelSpec, dtype: torch.dtype, profile: DeviceProfile
    ) -> StepCosts:
        """Return the priors of the cost model. `target_spec` is this rank's shard."""

    def allocate_buffers(
        self,
        dtype: torch.dtype,
        resolved_config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
    ) -> DraftBuffers:
        """Allocate the device memory without writing it, so that a meta arena can measure it."""

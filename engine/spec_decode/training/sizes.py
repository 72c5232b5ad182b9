"""The batch size of draft training, and the device memory that follows from it."""

import torch

from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.spec_decode.training.feature_writer import TrainingBuffers
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.engine.spec_decode.training.replay_buffer import MAX_WINDOW_TOKEN_COUNT
from rollout.kernels.tables import DraftFeatures

CPU_BATCH_TOKEN_COUNT = 512
GPU_BATCH_TOKEN_COUNT = 4096
FEATURE_MEMORY_FRACTION = 1 / 40  # of the device
MAX_BUFFERED_BATCH_COUNT = 32
MIN_BUFFERED_TOKEN_COUNT = 8 * MAX_WINDOW_TOKEN_COUNT

# The optimizer's three fp32 tensors, and the step's weight copy, gradient and update.
OPTIMIZER_BYTES_PER_PARAMETER = 12
STEP_VALUES_PER_PARAMETER = 5
# Torch's allocator also reserves the unused parts of its segments.
FRAGMENTATION_FACTOR = 1.1


def get_max_batch_token_count(config: ResolvedConfig) -> int:
    return GPU_BATCH_TOKEN_COUNT if config.use_cuda_graphs else CPU_BATCH_TOKEN_COUNT


def get_training_dtype(engine_dtype: torch.dtype) -> torch.dtype:
    """Training in float16 would need loss scaling."""
    return torch.float32 if engine_dtype == torch.float32 else torch.bfloat16


def allocate_training_buffers(
    training_spec: TrainingSpec | None,
    dtype: torch.dtype,
    config: ResolvedConfig,
    allocate: Allocate,
) -> TrainingBuffers | None:
    """Return None for a draft model that is not trained."""
    if training_spec is None:
        return None
    hidden_size = training_spec.draft_spec.hidden_size
    bytes_per_token = (training_spec.aux_hidden_size + 2 * hidden_size) * dtype.itemsize
    max_bytes = FEATURE_MEMORY_FRACTION * config.device_profile.memory_bytes
    batch_token_count = get_max_batch_token_count(config)
    capacity = min(int(max_bytes / bytes_per_token), MAX_BUFFERED_BATCH_COUNT * batch_token_count)
    capacity = max(capacity, MIN_BUFFERED_TOKEN_COUNT)
    return TrainingBuffers(
        spec=training_spec,
        features=DraftFeatures(
            token_ids=allocate(torch.int32, capacity),
            embeddings=allocate(dtype, capacity, hidden_size),
            aux_hidden_states=allocate(dtype, capacity, training_spec.aux_hidden_size),
            final_hidden_states=allocate(dtype, capacity, hidden_size),
        ),
        recorded_ranges=allocate(torch.int32, config.max_running_requests, 3),
        feature_copies=allocate(torch.int32, config.max_decode_tokens, 3),
    )


def estimate_session_bytes(
    training_spec: TrainingSpec | None, engine_dtype: torch.dtype, config: ResolvedConfig
) -> int:
    """Return the peak memory that a `TrainingSession` takes from torch's allocator."""
    if training_spec is None:
        return 0
    spec = training_spec.draft_spec
    value_bytes = get_training_dtype(engine_dtype).itemsize
    parameter_count = sum(shape.numel() for shape in training_spec.trainable_shapes.values())
    parameter_bytes = OPTIMIZER_BYTES_PER_PARAMETER + STEP_VALUES_PER_PARAMETER * value_bytes
    # What autograd saves for one token in one layer and pass: the inputs of the norms and GEMMs,
    # the MLP's activations, and the attention's banded keys, values and bias.
    band_size = 2 * MAX_WINDOW_TOKEN_COUNT
    saved_count = 10 * spec.hidden_size + 4 * spec.dense_intermediate_size
    saved_count += 3 * (spec.query_size + spec.attention_gate_size)
    saved_count += 20 * spec.kv_size + band_size * spec.head_count // spec.kv_head_count
    token_value_count = training_spec.forward_token_ratio * spec.layer_count * saved_count
    token_value_count += training_spec.aux_hidden_size + 2 * spec.hidden_size
    # The logits and their softmax in fp32, then the target's probabilities and the gradient.
    vocab_size = training_spec.loss_vocab_size
    logit_bytes = vocab_size * (2 * torch.float32.itemsize + 2 * value_bytes)
    token_bytes = token_value_count * value_bytes + logit_bytes
    # Two LM heads, and their temporary copies unless they are the draft model's own.
    lm_head_count = 2 if training_spec.copies_target_lm_head else 4
    lm_head_bytes = lm_head_count * vocab_size * spec.hidden_size * value_bytes
    batch_bytes = int(get_max_batch_token_count(config) * token_bytes)
    tensor_bytes = parameter_count * parameter_bytes + lm_head_bytes + batch_bytes
    return int(FRAGMENTATION_FACTOR * tensor_bytes)

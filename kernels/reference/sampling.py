"""Gumbel-max sampling, with noise that depends only on the seed, the prefix and the token id."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.reference.request_state import find_active_tokens
from rollout.kernels.tables import INVALID_TOKEN_ID, RequestState, SamplerOutput, TokenBatch

# Philox4x32 passes BigCrush with seven or more rounds (Salmon, Moraes, Dror and Shaw, 2011).
PHILOX_ROUNDS = 7
_PHILOX_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_PHILOX_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_UINT32_MASK = 0xFFFFFFFF
# The largest fp32 number below 1.
MAX_UNIFORM = 1 - 2**-24


def sample_tokens(
    logits: Tensor,
    tokens: TokenBatch,
    requests: RequestState,
    workspace: Tensor,
    sampled: SamplerOutput,
) -> None:
    for token_index in find_active_tokens(tokens):
        row = int(tokens.row[token_index])
        temperature = float(requests.temperature[row])
        raw_logits = logits[token_index]
        scaled_logits = raw_logits / (temperature or 1)
        is_filtered = raw_logits < sampled.logit_threshold[token_index]
        filtered_logits = scaled_logits.masked_fill(is_filtered, -torch.inf)
        scores = filtered_logits
        if temperature:
            bits = generate_random_bits(
                seed=int(requests.seed[row]),
                prefix_hash=int(tokens.prefix_hash[token_index]),
                count=len(raw_logits),
            )
            scores = filtered_logits + compute_gumbel_noise(bits)
        token_id = int(scores.argmax())

        if requests.renormalize_logprobs[row]:
            logprobs = filtered_logits.log_softmax(0)
        elif requests.raw_logprobs[row]:
            logprobs = raw_logits.log_softmax(0)
        else:
            logprobs = scaled_logits.log_softmax(0)
        logprob = logprobs[token_id]
        sampled.token_id[token_index] = token_id if logprob.isfinite() else INVALID_TOKEN_ID
        sampled.logprob[token_index] = logprob
        sampled.entropy[token_index] = torch.special.entr(logprobs.exp()).sum()


def generate_random_bits(
    seed: int, prefix_hash: int, count: int, first_token_id: int = 0
) -> NDArray[np.uint32]:
    """Return 32 random bits for each of `count` token ids from `first_token_id`, a multiple of 4.

    The generator is Philox4x32 with the key `seed` and the counter (id // 4, 0, `prefix_hash`).
    """
    key_0, key_1 = _split_into_uint32(seed)
    id_counters = first_token_id // 4 + np.arange((count + 3) // 4)
    counter = (id_counters, 0, *_split_into_uint32(prefix_hash))
    state: list[np.ndarray] = [np.array(word, np.uint64, ndmin=1) for word in counter]
    for _ in range(PHILOX_ROUNDS):
        product_0 = state[0] * _PHILOX_MULTIPLIERS[0]
        product_2 = state[2] * _PHILOX_MULTIPLIERS[1]
        state = [
            (product_2 >> 32) ^ state[1] ^ key_0,
            product_2 & _UINT32_MASK,
            (product_0 >> 32) ^ state[3] ^ key_1,
            product_0 & _UINT32_MASK,
        ]
        key_0 = (key_0 + _PHILOX_KEY_INCREMENTS[0]) & _UINT32_MASK
        key_1 = (key_1 + _PHILOX_KEY_INCREMENTS[1]) & _UINT32_MASK
    return np.stack(state, axis=1).astype(np.uint32).ravel()[:count]


def compute_gumbel_noise(bits: NDArray[np.uint32]) -> Tensor:
    """Return -log(-log(1 - u)) for the uniform numbers u in `bits`. The result is always finite.

    Using 1 - u maps small u, where fp32 keeps all 32 bits, to the upper tail of the noise.
    """
    uniform = (torch.from_numpy(bits.astype(np.float32)) + 0.5) * 2.0**-32
    exponential = -torch.log1p(-uniform.clamp(max=MAX_UNIFORM))
    return -exponential.log()


def _split_into_uint32(value: int) -> tuple[int, int]:
    return value & _UINT32_MASK, (value >> 32) & _UINT32_MASK

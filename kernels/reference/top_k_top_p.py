"""Top-k, top-p and min-p as one logit threshold for each token, computed by sorting."""

import torch
from torch import Tensor

from rollout.kernels.tables import PADDING_INDEX, RequestState, TokenBatch


def compute_top_k_top_p_thresholds(
    logits: Tensor, tokens: TokenBatch, requests: RequestState, workspace: Tensor, out: Tensor
) -> None:
    out.fill_(-torch.inf)
    has_filter = (requests.top_k > 0) | (requests.top_p < 1) | (requests.min_p > 0)
    token_mask = (tokens.row != PADDING_INDEX) & has_filter[tokens.row]
    row = tokens.row[token_mask, None]
    temperature = requests.temperature[row]
    sorted_logits = logits[token_mask].sort(descending=True).values
    max_logit = sorted_logits[:, :1]

    top_k = torch.where(requests.top_k[row] > 0, requests.top_k[row], logits.shape[1])
    top_k_threshold = sorted_logits.gather(1, top_k.long() - 1)

    top_p = requests.top_p[row]
    weights = ((sorted_logits - max_logit) / temperature).double().exp()
    cumulative_weights = weights.masked_fill(sorted_logits < top_k_threshold, 0).cumsum(1)
    top_p_index = (cumulative_weights < top_p * cumulative_weights[:, -1:]).sum(1, keepdim=True)
    top_p_threshold = torch.where(top_p < 1, sorted_logits.gather(1, top_p_index), top_k_threshold)

    min_p_threshold = max_logit + temperature * requests.min_p[row].log()
    out[token_mask] = torch.maximum(top_p_threshold, min_p_threshold)[:, 0]

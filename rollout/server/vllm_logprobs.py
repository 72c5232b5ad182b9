"""vLLM's format for the top logprobs at one position."""

from typing import Any

from rollout.server.response_body import GenerateResult
from rollout.sglang_format import LogprobEntry

MIN_LOGPROB = -9999.0  # vLLM's substitute for -inf, which JSON cannot represent

RankedLogprobs = dict[int, dict[str, Any]]  # `logprob` and `rank`, by token id


def build_prompt_logprobs(
    results: list[GenerateResult], top_count: int | None
) -> list[RankedLogprobs | None] | None:
    """Return None unless they were requested, and a sample got as far as scoring the prompt."""
    if top_count is None:
        return None
    meta_infos = (result["meta_info"] for result in results)
    meta_info = next((info for info in meta_infos if info["input_token_logprobs"]), None)
    if meta_info is None:
        return None
    positions: list[RankedLogprobs | None] = [None]  # the first token has no logprob
    for position, entry in enumerate(meta_info["input_token_logprobs"][1:], start=1):
        top_entries = meta_info["input_top_logprobs"][position][:top_count] if top_count else []
        positions.append(rank_logprobs(entry, top_entries))
    return positions


def rank_logprobs(entry: LogprobEntry, top_entries: list[LogprobEntry]) -> RankedLogprobs:
    """Return the position's own token first, and then the other tokens of `top_entries`.

    A token outside `top_entries` gets the next rank, which is a lower bound. Clients sort by rank.
    """
    ranks = {token_id: rank for rank, (_, token_id, _) in enumerate(top_entries, start=1)}
    ranked_logprobs: RankedLogprobs = {}
    for logprob, token_id, _ in (entry, *top_entries):
        assert logprob is not None
        fields = {"logprob": max(logprob, MIN_LOGPROB), "rank": ranks.get(token_id, len(ranks) + 1)}
        ranked_logprobs.setdefault(token_id, fields)
    return ranked_logprobs

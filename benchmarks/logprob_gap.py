"""Compares the engine's bf16 logprobs, and transformers' own, with fp32 transformers.

`python -m benchmarks.logprob_gap [model]` prints the difference for each FP8 setting.
"""

import sys
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.engines import DEVICE, BenchmarkModel, start_engine
from benchmarks.results import Result
from benchmarks.workloads import REAL_MODEL, TokenIds
from rollout import Engine

QUESTIONS = (
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Think step by step.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a short story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "Give me a recipe for lentil soup.",
    "Compare renting a home with buying one.",
    "Prove that the sum of two odd numbers is even.",
)
GROUP_SIZE = 4
MAX_NEW_TOKENS = 256
PRECISION_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"kv_cache_dtype": "fp8_e4m3"},
    {"kv_cache_dtype": "fp8_e5m2"},
    {"quantization": "fp8"},
    {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
)


class SampledResponses(NamedTuple):
    prompts: list[TokenIds]
    responses: list[TokenIds]
    logprobs: torch.Tensor  # of all response tokens, concatenated


def measure_logprob_gap(engine: Engine, model_path: str) -> Result:
    """The result is the engine's mean absolute error divided by that of bf16 transformers."""
    sampled = _sample_responses(engine, model_path)
    fp32_logprobs = _compute_reference_logprobs(model_path, torch.float32, sampled)
    bf16_logprobs = _compute_reference_logprobs(model_path, torch.bfloat16, sampled)
    engine_gap = float((sampled.logprobs - fp32_logprobs).abs().mean())
    transformers_gap = float((bf16_logprobs - fp32_logprobs).abs().mean())
    details = {
        "engine_gap": engine_gap,
        "transformers_bf16_gap": transformers_gap,
        "tokens": len(fp32_logprobs),
    }
    note = "mean absolute logprob difference from fp32 transformers"
    return Result(
        name="gap", value=engine_gap / transformers_gap, unit="x", details=details, note=note
    )


def compare_precisions(model_path: str) -> None:
    model = BenchmarkModel(path=model_path, random_weights=False)
    common_options = {
        "random_seed": 0,
        "max_running_requests": len(QUESTIONS) * GROUP_SIZE,
        "max_total_tokens": 1 << 15,
    }
    for options in PRECISION_OPTIONS:
        with start_engine(model, common_options | options) as engine:
            sampled = _sample_responses(engine, model_path)
        gaps = sampled.logprobs - _compute_reference_logprobs(model_path, torch.float32, sampled)
        print(
            f"{options or 'bf16'}: mean {gaps.abs().mean():.4f}, "
            f"99th percentile {gaps.abs().quantile(0.99):.3f}, "
            f"KL {gaps.mean():.4f}, {len(gaps)} tokens",
            flush=True,
        )


def _sample_responses(engine: Engine, model_path: str) -> SampledResponses:
    chats = [[{"role": "user", "content": text}] for text in QUESTIONS for _ in range(GROUP_SIZE)]
    tokenizer: Any = AutoTokenizer.from_pretrained(model_path)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    batch = engine.rollout(prompts, temperature=1.0, max_new_tokens=MAX_NEW_TOKENS)
    rows = zip(batch.response_ids, batch.response_mask, strict=True)
    return SampledResponses(
        prompts=prompts,
        responses=[token_ids[mask].tolist() for token_ids, mask in rows],
        logprobs=batch.logprobs[batch.response_mask],
    )


@torch.inference_mode()
def _compute_reference_logprobs(
    model_path: str, dtype: torch.dtype, sampled: SampledResponses
) -> torch.Tensor:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype)
    model.to(DEVICE)
    logprobs = []
    for prompt, response in zip(sampled.prompts, sampled.responses, strict=True):
        token_ids = torch.tensor(prompt + response, device=DEVICE)
        logits = model(token_ids[None, :-1], logits_to_keep=len(response), use_cache=False).logits
        logprobs.append(
            logits[0].float().log_softmax(-1).gather(-1, token_ids[len(prompt) :, None])
        )
    return torch.cat(logprobs).flatten().cpu()


if __name__ == "__main__":
    compare_precisions(sys.argv[1] if len(sys.argv) > 1 else REAL_MODEL)

"""Times a workload with and without a grammar, LoRA adapters, tool calls or sampling masks."""

import argparse
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.engines import BenchmarkModel, start_engine
from benchmarks.results import THROUGHPUT_UNIT
from benchmarks.through_http import HttpClient, start_server
from benchmarks.throughput import EngineClient, measure_workload, warm_up
from benchmarks.workloads import (
    FORCED_WORKLOADS,
    NATURAL_WORKLOADS,
    REAL_MODEL,
    SHAPE_DIRECTORY,
    ForcedWorkload,
    TokenIds,
    load_chats,
)
from rollout import RolloutBatch
from rollout.cli.flags import parse_json_object, parse_positive_int
from rollout.server.http_server import raise_open_file_limit

ADAPTER_COUNT = 8
LORA_RANK = 32
# Random weights give near-uniform logits. The low temperature leaves a few tokens in the nucleus,
# as a trained model does, and temperature 1 leaves most of the vocabulary.
MASK_TEMPERATURES = (0.1, 1.0)
MASK_TOP_P = 0.95
MASK_SAMPLE_COUNT = 16  # The samples whose mask sizes are reported.
ANSWER_SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 3},
        "answer": {"type": "number"},
    },
    "required": ["steps", "answer"],
    "additionalProperties": False,
}
CALCULATOR = {
    "name": "calculate",
    "description": "Evaluate an arithmetic expression.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
}
TOOLS: list[Any] = [{"type": "function", "function": CALCULATOR}]
# SmolLM2's own template ignores tools.
TOOL_TEMPLATE = (
    "<|im_start|>system\nYou may call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@dataclass
class AdapterClient(EngineClient):
    """Assigns the adapters to consecutive groups of `group_size` samples in turn."""

    group_size: int = 1

    def make_batch_params(self, max_lengths: list[int], ignore_eos: bool) -> list[dict[str, Any]]:
        return [
            params | {"lora_path": str(index // self.group_size % ADAPTER_COUNT)}
            for index, params in enumerate(super().make_batch_params(max_lengths, ignore_eos))
        ]


@dataclass
class SchemaClient(EngineClient):
    """A grammar cannot ignore EOS, so this ignores the warm-up's `ignore_eos`."""

    def make_sampling_params(self, max_new_tokens: int, ignore_eos: bool) -> dict[str, Any]:
        return super().make_sampling_params(max_new_tokens, False) | {"json_schema": ANSWER_SCHEMA}


@dataclass
class MaskClient(EngineClient):
    """Asks for sampling masks, and records the size of each sample's last one."""

    last_mask_sizes: list[int] = field(default_factory=list)

    def call_rollout(self, prompts: list[TokenIds], params: list[dict[str, Any]]) -> RolloutBatch:
        batch = self.engine.rollout(prompts, params, return_kept_set=True)
        assert batch.kept_sets is not None
        self.last_mask_sizes = [
            len(masks[-1]) for masks in batch.kept_sets[:MASK_SAMPLE_COUNT] if masks
        ]
        return batch


def measure_masks(arguments: argparse.Namespace) -> float:
    """Return short-1.5b's time with masks divided by that without, at the worse temperature."""
    workload = FORCED_WORKLOADS["short-1.5b"]
    shape_directory = arguments.shape or SHAPE_DIRECTORY / workload.shape
    model = BenchmarkModel(str(shape_directory), random_weights=True)
    ratios = []
    with start_engine(model, arguments.engine) as engine:
        for temperature in MASK_TEMPERATURES:
            sampling = {"temperature": temperature, "top_p": MASK_TOP_P}
            mask_client = MaskClient(engine, "rollout", sampling)
            clients = {"plain": EngineClient(engine, "rollout", sampling), "masks": mask_client}
            ratios.append(_compare_clients(workload, clients, arguments.repeats))
            mask_size = statistics.median(mask_client.last_mask_sizes)
            print(f"temperature {temperature}, masks of about {mask_size} ids: {ratios[-1]:.3f}")
    return max(ratios)


def _compare_clients(
    workload: ForcedWorkload, clients: dict[str, EngineClient], repeats: int
) -> float:
    """Return the time of the second of two `clients`, divided by that of the first."""
    seconds = []
    for name, client in clients.items():
        warm_up(client, [workload])
        result = measure_workload(name, workload.run, client, "s", repeats)
        seconds.append(result.value)
        print(f"{name:<10}{result.value:.3f} s | {result.details}", flush=True)
    return seconds[1] / seconds[0]


def measure_lora(arguments: argparse.Namespace) -> float:
    """Return short-1.5b's time over the adapters, divided by its time on the base model."""
    workload = FORCED_WORKLOADS["short-1.5b"]
    shape_directory = arguments.shape or SHAPE_DIRECTORY / workload.shape
    model = BenchmarkModel(str(shape_directory), random_weights=True)
    options = {"enable_lora": True, "max_loaded_loras": ADAPTER_COUNT, "max_lora_rank": LORA_RANK}
    with start_engine(model, options | arguments.engine) as engine:
        tensors = make_adapter_tensors(engine.weight_shapes)
        peft_config = {"r": LORA_RANK, "lora_alpha": LORA_RANK}
        for index in range(ADAPTER_COUNT):
            engine.load_lora_adapter_from_tensors(str(index), tensors, peft_config)
        clients = {
            "base": EngineClient(engine, "generate", {}),
            "adapters": AdapterClient(engine, "generate", {}, group_size=workload.group_size),
        }
        return _compare_clients(workload, clients, arguments.repeats)


def make_adapter_tensors(weight_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Return random factors for all attention and MLP projections, under PEFT's names."""
    tensors = {}
    for name, shape in weight_shapes.items():
        if name.endswith("_proj.weight"):
            output_size, input_size = shape
            prefix = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{prefix}.lora_A.weight"] = 0.01 * torch.randn(LORA_RANK, input_size)
            tensors[f"{prefix}.lora_B.weight"] = 0.01 * torch.randn(output_size, LORA_RANK)
    return tensors


def measure_schema(arguments: argparse.Namespace) -> float:
    """Return gsm8k-wide's time per token with `ANSWER_SCHEMA`, divided by that without."""
    workload = NATURAL_WORKLOADS["gsm8k-wide"]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    run_workload = partial(workload.run, tokenizer=tokenizer, questions_path=arguments.gsm8k)
    model = BenchmarkModel(arguments.model, random_weights=False)
    with start_engine(model, arguments.engine) as engine:
        clients = {
            "plain": EngineClient(engine, "generate", {}),
            "schema": SchemaClient(engine, "generate", {}),
        }
        throughputs = {}
        for name, client in clients.items():
            warm_up(client, [workload])
            result = measure_workload(
                name, run_workload, client, THROUGHPUT_UNIT, arguments.repeats
            )
            throughputs[name] = result.value
            print(f"{name:<10}{result.value:,.0f} {result.unit} | {result.details}", flush=True)
    return throughputs["plain"] / throughputs["schema"]


def measure_tools(arguments: argparse.Namespace) -> float:
    """Return gsm8k-wide's time as chat completions with tools, divided by that on /generate."""
    workload = NATURAL_WORKLOADS["gsm8k-wide"]
    chats = load_chats(arguments.gsm8k)[: workload.step_count * workload.prompt_count]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompts: Any = tokenizer.apply_chat_template(
        chats, tools=TOOLS, chat_template=TOOL_TEMPLATE, return_dict=False
    )
    bodies: dict[bytes, list[dict[str, Any]]] = {b"/generate": [], b"/v1/chat/completions": []}
    for chat, prompt_ids in zip(chats, prompts, strict=True):
        for seed in range(workload.group_size):  # Equal seeds give both routes the same work.
            params = {"max_new_tokens": workload.max_length, "sampling_seed": seed}
            bodies[b"/generate"].append(_make_generate_body(prompt_ids, params))
            bodies[b"/v1/chat/completions"].append(_make_chat_body(chat, params))

    raise_open_file_limit()
    model = BenchmarkModel(arguments.model, random_weights=False)
    options = {"skip_tokenizer_init": False, "chat_template": TOOL_TEMPLATE} | arguments.engine
    batch_size = workload.prompt_count * workload.group_size
    best_seconds = []
    with start_server(model, options) as client:
        for path, path_bodies in bodies.items():
            _, *run_seconds = [  # The first run is a warm-up.
                _time_requests(client, path, path_bodies, batch_size)
                for _ in range(arguments.repeats + 1)
            ]
            best_seconds.append(min(run_seconds))
            print(f"{path.decode():<22}{best_seconds[-1]:.3f} s", flush=True)
    return best_seconds[1] / best_seconds[0]


def _make_generate_body(prompt_ids: TokenIds, params: dict[str, int]) -> dict[str, Any]:
    return {"input_ids": prompt_ids, "sampling_params": params}


def _make_chat_body(chat: list[dict[str, str]], params: dict[str, int]) -> dict[str, Any]:
    return {
        "messages": chat,
        "tools": TOOLS,
        "max_tokens": params["max_new_tokens"],
        "seed": params["sampling_seed"],
        "return_token_ids": True,
    }


def _time_requests(
    client: HttpClient, path: bytes, bodies: list[dict[str, Any]], batch_size: int
) -> float:
    client.flush_cache()
    start_time = time.perf_counter()
    for start in range(0, len(bodies), batch_size):
        client.post_concurrently(path, bodies[start : start + batch_size])
    return time.perf_counter() - start_time


BENCHMARKS = {
    "lora": measure_lora,
    "masks": measure_masks,
    "schema": measure_schema,
    "tools": measure_tools,
}


def main(argv: list[str] | None = None) -> float:
    """Return the time with the feature divided by the time without it."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "name", choices=BENCHMARKS, help="schema and tools run gsm8k-wide, the others short-1.5b"
    )
    add_argument("--gsm8k", type=Path, metavar="FILE", help="test.jsonl of GSM8K")
    add_argument("--model", default=REAL_MODEL, help=f"for gsm8k-wide (default: {REAL_MODEL})")
    add_argument("--shape", type=Path, metavar="DIRECTORY", help="replaces short-1.5b's model")
    add_argument("--repeats", type=parse_positive_int, default=2, help="runs to take the best of")
    add_argument("--engine", type=parse_json_object, default={}, help="more options, as JSON")
    arguments = parser.parse_args(argv)
    if arguments.name in ("schema", "tools") and arguments.gsm8k is None:
        parser.error(f"{arguments.name} needs --gsm8k")
    ratio = BENCHMARKS[arguments.name](arguments)
    print(f"With {arguments.name}, the workload takes {ratio:.3f} times as long.")
    return ratio


if __name__ == "__main__":
    main()

"""Times a decode step of each dense family against a Llama of equal size, on random weights.

python -m benchmarks.dense_families
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.engines import BenchmarkModel, start_engine
from benchmarks.step_cost import time_decode_step

MODEL_TYPES = ("gemma3_text", "glm4", "granite", "olmo2", "olmo3", "phi3")
ROW_COUNTS = (1, 32, 256)
SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 100352,
    "max_position_embeddings": 4096,
}
# Some families' default token ids are outside the vocabulary.
TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def measure_step_seconds(model_type: str) -> dict[int, float]:
    """Return the time of a step for each of `ROW_COUNTS`."""
    with tempfile.TemporaryDirectory() as directory:
        config = SHAPE | TOKEN_IDS | {"model_type": model_type}
        Path(directory, "config.json").write_text(json.dumps(config), encoding="utf-8")
        with start_engine(BenchmarkModel(path=directory, random_weights=True), {}) as engine:
            return {row_count: time_decode_step(engine, row_count) for row_count in ROW_COUNTS}


def main() -> None:
    llama_seconds = measure_step_seconds("llama")
    for model_type in MODEL_TYPES:
        for row_count, seconds in measure_step_seconds(model_type).items():
            ratio = seconds / llama_seconds[row_count]
            print(f"{model_type}, {row_count} rows: {seconds * 1000:.2f} ms, {ratio:.2f}x Llama")


if __name__ == "__main__":
    main()

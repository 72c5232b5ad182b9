"""TRL's own client against the HTTP server.

TRL imports its NCCL sender from vLLM, which is not installed. The tests replace it with gloo.
"""

import pytest
import torch
from trl.generation import vllm_client, vllm_generation

from rollout import Engine
from tests.trainers.trl.training import (
    ENGINE_OPTIONS,
    assert_rollouts_match_trainer,
    make_grpo_trainer,
    make_model,
)
from tests.utils.http_server import start_http_server
from tests.utils.models import VOCAB_LIMIT, make_tiny_tokenizer
from tests.utils.vllm_senders import BroadcastSender, pack_chunks

VLLM_BUFFER_BYTES = 1 << 30


@pytest.fixture(scope="module")
def server_url():
    """The server starts with other weights than the trainer."""
    tokenizer = make_tiny_tokenizer()
    model = make_model(tokenizer, seed=1)
    with (
        Engine(model, tokenizer=tokenizer, device="cpu", **ENGINE_OPTIONS) as engine,
        start_http_server(engine) as http,
    ):
        yield str(http.base_url).rstrip("/")


@pytest.fixture
def sender(monkeypatch):
    sender = BroadcastSender()

    def connect_sender(_init_info):
        sender.connect_gloo()

    def send_chunks(iterator, post_iter_func, **_):
        for chunk in pack_chunks(map(post_iter_func, iterator), VLLM_BUFFER_BYTES):
            sender.broadcast(chunk)

    def check_server(client, device):
        """TRL's version also requires a CUDA device."""
        assert client.get_server_info()["weight_transfer_config"] == {"backend": "gloo"}
        return torch.device(device)

    replacements = {
        "is_vllm_available": lambda min_version=None: min_version is None,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "get_ip": lambda: "127.0.0.1",
        "open_trainer_endpoint": connect_sender,
        "packed_nccl_broadcast_producer": send_chunks,
    }
    for name, value in replacements.items():
        monkeypatch.setattr(vllm_client, name, value, raising=False)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", replacements["is_vllm_available"])
    monkeypatch.setattr(vllm_client.VLLMClient, "_check_weight_transfer", check_server)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return sender


def test_grpo_trains_in_server_mode(tmp_path, server_url, sender):
    trainer = make_grpo_trainer(
        tmp_path,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server_url,
        vllm_group_port=sender.init_info["master_port"],
    )
    trainer.train()
    assert_rollouts_match_trainer(trainer)

    sequence = [1, 2, 3, 4]
    result = trainer.vllm_generation.vllm_client.get_sequence_logprobs([sequence], [2], 3)
    assert torch.tensor(result["logprob_token_ids"]).shape == (1, 2, 3)
    assert torch.tensor(result["logprob_token_ids"]).max() < VOCAB_LIMIT
    assert torch.tensor(result["actual_logprobs"]).isfinite().all()

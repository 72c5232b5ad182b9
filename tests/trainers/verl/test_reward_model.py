"""verl's reward loop scores responses with a classifier that the engine serves."""

from pathlib import Path

import httpx
import numpy as np
import pytest
import ray
import torch
import verl
from hydra import compose, initialize_config_dir
from verl import DataProto
from verl.experimental.reward_loop import RewardLoopManager

from tests.utils.classifiers import make_tiny_classifier
from tests.utils.models import make_tiny_tokenizer, save_checkpoint

PROMPT = [{"role": "user", "content": "2+2"}]
RESPONSES = ["4", "5"]


@pytest.fixture(autouse=True)
def _ray_cluster():
    ray.init(num_cpus=16, num_gpus=1, object_store_memory=200_000_000)
    yield
    ray.shutdown()


def make_config(policy_path, reward_model_path):
    settings = {
        "actor_rollout_ref.model.path": policy_path,
        "reward.num_workers": 1,
        "reward.reward_model.enable": True,
        "reward.reward_model.enable_resource_pool": True,
        "reward.reward_model.model_path": reward_model_path,
        "reward.reward_model.n_gpus_per_node": 1,
        "reward.reward_model.nnodes": 1,
        "reward.reward_model.rollout.name": "rollout_engine",
        "reward.reward_model.rollout.dtype": "float32",
        "reward.reward_model.rollout.tensor_model_parallel_size": 1,
        "reward.reward_model.rollout.prompt_length": 16,
        "reward.reward_model.rollout.response_length": 16,
    }
    with initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        return compose("ppo_trainer", [f"{name}={value}" for name, value in settings.items()])


def test_reward_scores_equal_those_of_transformers(checkpoint, tmp_path):
    tokenizer = make_tiny_tokenizer()
    classifier = make_tiny_classifier(num_labels=1)
    manager = RewardLoopManager(
        make_config(checkpoint, save_checkpoint(classifier, tmp_path, tokenizer))
    )
    responses = torch.tensor(
        [tokenizer.encode(text, add_special_tokens=False) for text in RESPONSES]
    )
    raw_prompts = np.empty(len(RESPONSES), object)
    raw_prompts.fill(PROMPT)
    data = DataProto.from_dict(
        tensors={
            "prompts": torch.zeros_like(responses),
            "responses": responses,
            "attention_mask": torch.ones(len(RESPONSES), 2, dtype=torch.int64),
        },
        non_tensors={"raw_prompt": raw_prompts},
    )
    scores = manager.compute_rm_score(data).batch["rm_scores"]

    chats = [[*PROMPT, {"role": "assistant", "content": text}] for text in RESPONSES]
    token_ids = tokenizer.apply_chat_template(chats, return_tensors="pt", return_dict=False)
    torch.testing.assert_close(scores, classifier(token_ids).logits, atol=1e-4, rtol=0)

    [address] = manager.reward_model_manager.server_addresses
    response = httpx.post(f"http://{address}/flush_cache", json={}, trust_env=False)
    assert response.status_code == 404

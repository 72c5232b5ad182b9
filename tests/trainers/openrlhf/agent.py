"""OpenRLHF's single-turn executor, extended to record each sample. The rollout actors load it."""

import itertools
import json
import os
from copy import deepcopy

import torch
import vllm
from openrlhf.utils.agent import SingleTurnAgentExecutor

from tests.trainers.openrlhf.cpu_platform import patch_gpu_uuids

patch_gpu_uuids()


def compute_lowercase_fraction(queries, prompts, labels):
    response = queries[0][len(prompts[0]) :]
    lowercase_count = sum(map(str.islower, response))
    return {"rewards": torch.tensor([lowercase_count / max(len(response), 1)])}


class AgentExecutor(SingleTurnAgentExecutor):
    def __init__(self):
        super().__init__("unused")
        self.reward_func = compute_lowercase_fraction
        self.sample_indices = itertools.count()

    async def execute(self, sampling_params, llm_engine, **kwargs):
        engine = llm_engine.llm.engine
        sample_index = next(self.sample_indices)
        # A tiny model would finish long before the trainer's update. To have samples running during
        # the update, repeat them until it has happened, with lengths that never all end together.
        should_span_update = sample_index >= int(os.environ["FIRST_REPEATED_SAMPLE_INDEX"])
        if should_span_update:
            sampling_params = deepcopy(sampling_params)
            sampling_params.max_tokens = 61 + 7 * sample_index
            sampling_params.min_tokens = sampling_params.max_tokens
        while True:
            output = await super().execute(
                sampling_params=sampling_params, llm_engine=llm_engine, **kwargs
            )
            if not should_span_update or engine.weight_version != "0":
                break

        [(prompt_length, _)] = output["action_ranges"]
        record = {
            "sample_index": sample_index,
            "token_ids": output["observation_tokens"],
            "prompt_length": prompt_length,
            "logprobs": output["rollout_log_probs"][prompt_length:],
            "gpu_ids": engine.get_server_info()["gpu_ids"],
            "vllm_path": vllm.__file__,
        }
        with open(os.environ["SAMPLES_FILE"], "a") as samples_file:
            print(json.dumps(record), file=samples_file)
        return output

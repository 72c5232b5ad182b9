"""One rank of a two-rank GRPO run. Its argument is the output directory."""

import sys

import torch.distributed as dist

from rollout.trainers.trl import attach
from tests.trainers.trl.training import (
    ENGINE_OPTIONS,
    GROUP_SIZE,
    assert_rollouts_match_trainer,
    make_grpo_trainer,
    make_tool_trainer,
)


def train_and_check(trainer, **engine_options):
    with attach(trainer, **ENGINE_OPTIONS, **engine_options):
        trainer.train()
    assert_rollouts_match_trainer(trainer)


def main(output_directory):
    # Each rank generates half of one prompt's samples.
    settings = {"per_device_train_batch_size": GROUP_SIZE // 2, "top_p": 0.8}
    for tp_size in (1, 2):
        train_and_check(
            make_grpo_trainer(output_directory, vllm_tensor_parallel_size=tp_size, **settings)
        )
    # The ranks have unequal numbers of tool calls, and TRL's config does not name the tp_size.
    train_and_check(make_tool_trainer(output_directory, **settings), tp_size=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

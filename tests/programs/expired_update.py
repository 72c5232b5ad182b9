"""Two trainer ranks share a replica, and leave a weight update open until it expires."""

import asyncio
import sys

import pytest
import torch.distributed as dist

from rollout import Engine
from tests.utils.assertions import assert_matches
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_tiny_model
from tests.utils.processes import wait_until
from tests.utils.stepping import TIMEOUT_SECONDS, get_engine_loop


def main(checkpoint):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    policy = make_tiny_model(seed=1)
    tensors = list(policy.state_dict().items())
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS, placement="trainer", tp_size=2) as engine:
        # A short watchdog_timeout would also apply to the collectives. Rank 0 expires first.
        get_engine_loop(engine).update_tracker.timeout_seconds = 1 + rank
        engine.update_weights_from_tensor(tensors[:5], weight_version="8")
        with pytest.raises(RuntimeError, match="no call for watchdog_timeout"):
            asyncio.run(engine.async_generate(input_ids=[1 + rank]))
        assert wait_until(lambda: not engine.load().paused, TIMEOUT_SECONDS)
        with pytest.raises(RuntimeError, match="no call for watchdog_timeout"):
            engine.check_health()

        engine.update_weights_from_tensor(tensors, weight_version="9")
        engine.check_health()
        assert assert_matches(engine, policy).versions == ["9"]
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

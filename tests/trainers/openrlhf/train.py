"""Runs `rollout openrlhf` on a Ray cluster that has fake GPUs and connects to no other host."""

import os
import sys
from functools import partial

from benchmarks.local_ray import keep_ray_local


def run_launcher():
    keep_ray_local()
    import ray

    from rollout.trainers.openrlhf.launch import main

    # Ray's workers inherit this variable, and OpenRLHF's need the cluster's real address in it.
    cluster_address = os.environ.pop("RAY_ADDRESS")
    ray.init = partial(
        ray.init,
        address=cluster_address,
        include_dashboard=False,
        object_store_memory=200 << 20,
        num_cpus=8,
        num_gpus=len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
    )
    return main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(run_launcher())

"""A verl platform plugin for training on the CPU. Every verl process imports this module."""

import contextlib
import os
from types import ModuleType

import torch
import torch.distributed as dist
from verl.plugin.platform import PlatformRegistry
from verl.plugin.platform.platform_cuda import PlatformCUDA

WORKER_GROUP_NAME = os.environ.get("WG_PREFIX")  # verl sets this only in worker processes


def return_zero(*_args, **_kwargs):
    return 0


# `torch.cpu`, plus the functions of `torch.cuda` that verl calls.
cpu_device_module = ModuleType("cpu")
vars(cpu_device_module).update(
    vars(torch.cpu),
    empty_cache=return_zero,
    memory_allocated=return_zero,
    memory_reserved=return_zero,
    max_memory_allocated=return_zero,
    max_memory_reserved=return_zero,
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda *_: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)
# verl pins the reference model's weights, which needs an accelerator.
torch.Tensor.pin_memory = lambda tensor: tensor

if WORKER_GROUP_NAME:
    store_path = os.path.join(os.environ["FILE_STORE_DIRECTORY"], WORKER_GROUP_NAME)
    os.environ["DIST_INIT_METHOD"] = f"file://{store_path}"


@PlatformRegistry.register("cpu")
class PlatformCPU(PlatformCUDA):
    """Ray schedules its workers on the fake GPUs that the tests declare."""

    device_name = "cpu"
    vendor_name = "cpu"
    device_module = cpu_device_module
    set_device = return_zero
    synchronize = return_zero
    manual_seed = return_zero
    manual_seed_all = return_zero
    set_allocator_settings = return_zero
    empty_cache = return_zero

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def communication_backend_name(self):
        """Also create the process group. verl would do so next, with an invalid backend string."""
        if WORKER_GROUP_NAME and not dist.is_initialized():
            dist.init_process_group(
                "gloo",
                os.environ["DIST_INIT_METHOD"],
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
            )
        return "gloo"

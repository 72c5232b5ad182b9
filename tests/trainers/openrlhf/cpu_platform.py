"""Patches that let OpenRLHF, which requires GPUs, train on the CPU."""

import os
import sys
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import DeviceMesh


class CpuDevice(str):
    """torch reads this as "cpu", while OpenRLHF's replay buffer formats it as a GPU index."""

    def __format__(self, _format_spec):
        return "0"


def patch_gpu_uuids():
    """Give each fake GPU the id that Ray assigned to it as its UUID."""

    def get_device_properties(device):
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        return SimpleNamespace(uuid=visible_devices.split(",")[0] if visible_devices else device)

    torch.cuda.get_device_properties = get_device_properties


def patch_training_process():
    import deepspeed

    patch_gpu_uuids()
    torch.cuda.current_device = lambda: CpuDevice("cpu")
    torch.cuda.set_device = lambda *_: None
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = lambda *_: None

    original_init = DeviceMesh.__init__

    def init_cpu_mesh(mesh, device_type, *args, **kwargs):
        original_init(mesh, "cpu", *args, **kwargs)

    DeviceMesh.__init__ = init_cpu_mesh

    deepspeed.get_accelerator()._communication_backend_name = "gloo"
    # DeepSpeed is installed without its compiled shared-memory and optimizer ops.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.DeepSpeedEngine.get_optimizer_configuration = lambda *_: (torch.optim.AdamW, {})

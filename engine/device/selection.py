"""Chooses the device of each rank from the engine's options."""

import torch

from rollout.engine.config import EngineConfig


def resolve_device(config: EngineConfig) -> torch.device:
    """Return the device of a rank that runs in this process."""
    device = _parse_device(config)
    if device.type == "cpu":
        return device
    return _get_gpu(_get_first_gpu_index(config, device, torch.cuda.current_device()))


def resolve_worker_devices(config: EngineConfig) -> list[torch.device]:
    """Return the device of each of this node's workers, without creating a CUDA context here."""
    device = _parse_device(config)
    worker_count = len(config.local_ranks)
    if device.type == "cpu":
        return [device] * worker_count
    current_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    first_index = _get_first_gpu_index(config, device, current_index)
    gpu_ids = config.gpu_ids or [
        first_index + local_rank * config.gpu_id_step for local_rank in range(worker_count)
    ]
    return [_get_gpu(index) for index in gpu_ids]


def _parse_device(config: EngineConfig) -> torch.device:
    try:
        device = torch.device(config.device_name)
    except RuntimeError as error:
        raise ValueError(f"device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(
            f"device {config.device!r} is not available: use 'cpu', or 'cuda' with an NVIDIA GPU"
        )
    return device


def _get_first_gpu_index(config: EngineConfig, device: torch.device, default_index: int) -> int:
    candidates = (device.index, config.base_gpu_id, default_index)
    return next(index for index in candidates if index is not None)


def _get_gpu(index: int) -> torch.device:
    if index >= torch.cuda.device_count():
        raise ValueError(f"device: there is no GPU {index}")
    return torch.device("cuda", index)

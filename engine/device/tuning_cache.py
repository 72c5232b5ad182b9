"""Reads and writes the file in which `rollout tune` keeps one kind of GPU's configurations."""

import logging
import os
import re
from pathlib import Path

import msgspec
import torch
from msgspec import Struct, structs

from rollout.engine.atomic_write import write_atomically
from rollout.engine.config import EngineConfig
from rollout.engine.user_cache import get_user_cache_directory
from rollout.kernels.tuned_configs import (
    NO_TUNED_CONFIGS,
    AttentionEntry,
    TunedConfigs,
    TunedEntry,
)
from rollout.kernels.tuning import DeviceProfile, get_device_profile
from rollout.kernels.tuning_candidates import list_attention_candidates, list_gemm_candidates

logger = logging.getLogger("rollout")

# Increase it when the format changes, or when a change to the kernels makes old timings invalid.
FORMAT_VERSION = 1
DIRECTORY_VARIABLE = "ROLLOUT_TUNING_CACHE"
DISABLED_VALUE = "none"
MAX_FILE_BYTES = 16 << 20


class TuningEnvironment(Struct, frozen=True, kw_only=True):
    """Everything that timings depend on. A file applies only if all fields are equal."""

    format_version: int
    device_name: str
    sm_count: int
    triton_version: str
    cuda_version: str  # It stands for the version of cuBLAS.


class _FileHeader(Struct):
    environment: TuningEnvironment


class _FileContents(_FileHeader):
    configs: TunedConfigs


class TuningCache:
    """The file of one kind of GPU. It has the entries of all models that were tuned there."""

    def __init__(
        self, directory: Path, environment: TuningEnvironment, profile: DeviceProfile
    ) -> None:
        device_name = re.sub(r"[^a-z0-9]+", "-", environment.device_name.lower())
        self.path = directory / f"{device_name}-{environment.sm_count}sm.json"
        self._environment = environment
        self._profile = profile

    def read_configs(self) -> TunedConfigs:
        """Return no entries if the file is missing. If it is unusable, also log why."""
        try:
            with self.path.open("rb") as file:
                return self._parse_configs(file.read(MAX_FILE_BYTES))
        except FileNotFoundError:
            return NO_TUNED_CONFIGS
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            logger.warning("Ignoring %s until `rollout tune` replaces it: %s.", self.path, error)
            return NO_TUNED_CONFIGS

    def write_configs(self, configs: TunedConfigs) -> None:
        contents = _FileContents(environment=self._environment, configs=configs)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(contents))

    def _parse_configs(self, data: bytes) -> TunedConfigs:
        # The header comes first, since the entries of another format may not parse.
        environment = structs.asdict(msgspec.json.decode(data, type=_FileHeader).environment)
        for name, expected in structs.asdict(self._environment).items():
            if environment[name] != expected:
                raise ValueError(f"its {name} is {environment[name]!r}, not {expected!r}")
        configs = msgspec.json.decode(data, type=_FileContents).configs
        for entry in configs.entries:
            if not self._is_candidate(entry):
                raise ValueError(f"{entry} is not a valid entry")
        return configs

    def _is_candidate(self, entry: TunedEntry) -> bool:
        """Another configuration could fail to compile, or write outside the workspace."""
        if not 1 <= entry.min_row_count <= entry.max_row_count:
            return False
        if isinstance(entry, AttentionEntry):
            return entry.choice in list_attention_candidates(entry.shape, self._profile)
        if min(entry.shape.N, entry.shape.K) < 1:
            return False
        return entry.choice in list_gemm_candidates(entry.shape, entry.max_row_count, self._profile)


def open_tuning_cache(device: torch.device) -> TuningCache | None:
    """Return the cache of the GPU `device`, or None if DIRECTORY_VARIABLE disables it."""
    directory = os.environ.get(DIRECTORY_VARIABLE) or get_user_cache_directory() / "tuning"
    if directory == DISABLED_VALUE:
        return None
    import triton  # The CPU path must work where Triton cannot be installed.

    profile = get_device_profile(device)
    environment = TuningEnvironment(
        format_version=FORMAT_VERSION,
        device_name=torch.cuda.get_device_name(device),
        sm_count=profile.sm_count,
        triton_version=triton.__version__,
        cuda_version=str(torch.version.cuda),
    )
    return TuningCache(Path(os.path.expanduser(directory)), environment, profile)


def load_tuned_configs(config: EngineConfig, device: torch.device) -> TunedConfigs:
    """Return the configurations for an engine. Deterministic inference never depends on timings."""
    if device.type != "cuda" or config.enable_deterministic_inference:
        return NO_TUNED_CONFIGS
    cache = open_tuning_cache(device)
    return NO_TUNED_CONFIGS if cache is None else cache.read_configs()

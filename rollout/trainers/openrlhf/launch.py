"""`rollout openrlhf`: runs OpenRLHF's PPO command with a `vllm` shim that only this job imports."""

import argparse
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from rollout.cli.flags import parse_json_object
from rollout.trainers.openrlhf.settings import OPENRLHF, LaunchSettings
from rollout.trainers.support import TrainerChangedError

PROGRAM_NAME = "rollout openrlhf"
TRAINING_MODULE = "openrlhf.cli.train_ppo_ray"
SHIM_DIRECTORY = Path(__file__).with_name("vllm_shim")
USAGE_ERROR_EXIT_CODE = 2
# Each unsupported argument, and the reason.
UNSUPPORTED_ARGUMENTS = {
    "ds.lora.rank": "OpenRLHF sends LoRA adapters unmerged and without their scale",
    "ds.load_in_4bit": "the engine needs floating-point weights",
}


def main(argv: list[str]) -> int:
    try:
        settings, openrlhf_arguments = _parse_arguments(argv)
        _check_installed_version()
        sys.path.insert(0, str(SHIM_DIRECTORY))
        # This import fails if the shim lacks a name that OpenRLHF needs.
        OPENRLHF.resolve_name("openrlhf.trainer.ray.vllm_engine:RolloutRayActor")
    except (ValueError, argparse.ArgumentError, TrainerChangedError) as error:
        print(f"{PROGRAM_NAME}: {error}", file=sys.stderr)
        return USAGE_ERROR_EXIT_CODE

    ray = OPENRLHF.resolve_name("ray")
    ray.init = partial(_init_ray, ray.init, settings)
    sys.argv = [TRAINING_MODULE, *openrlhf_arguments]
    runpy.run_module(TRAINING_MODULE, run_name="__main__", alter_sys=True)
    return 0


def _check_installed_version() -> None:
    try:
        installed_version = metadata.version("openrlhf")
    except metadata.PackageNotFoundError:
        raise ValueError(
            f"OpenRLHF is not installed: pip install openrlhf=={OPENRLHF.tested_version}"
        ) from None
    OPENRLHF.require_supported_version(installed_version)
    OPENRLHF.warn_if_newer_version(installed_version)


def _init_ray(
    original_init: Callable[..., Any],
    settings: LaunchSettings,
    runtime_env: dict[str, Any],
    **kwargs: Any,
) -> Any:
    """Add the shim to `py_modules`, which Ray copies to every node for this job only."""
    additions = {
        "py_modules": [str(SHIM_DIRECTORY / "vllm"), *runtime_env.get("py_modules", [])],
        "env_vars": runtime_env.get("env_vars", {}) | settings.to_environment(),
    }
    return original_init(runtime_env=runtime_env | additions, **kwargs)


def _parse_arguments(argv: list[str]) -> tuple[LaunchSettings, list[str]]:
    """Return the launcher's settings, and the arguments to pass on to OpenRLHF."""
    launcher_parser = argparse.ArgumentParser(
        PROGRAM_NAME, add_help=False, allow_abbrev=False, exit_on_error=False
    )
    launcher_parser.add_argument(
        "--engine-options", type=parse_json_object, default={}, metavar="JSON"
    )
    launcher_parser.add_argument("--vllm.sync_with_ray", dest="sync_with_ray", action="store_true")
    launcher_args, openrlhf_arguments = launcher_parser.parse_known_args(argv)
    OPENRLHF.warn_ignored_settings({"--vllm.sync_with_ray": launcher_args.sync_with_ray})

    # These stay in OpenRLHF's arguments, but it does not pass them to its engines.
    openrlhf_parser = argparse.ArgumentParser(PROGRAM_NAME, add_help=False)
    openrlhf_parser.add_argument("--ds.lora.rank", type=int)
    openrlhf_parser.add_argument("--ds.load_in_4bit", action="store_true")
    openrlhf_parser.add_argument("--train.full_determinism_enable", action="store_true")
    openrlhf_parser.add_argument("--vllm.sync_backend", default="nccl", choices=["nccl", "gloo"])
    openrlhf_args, _ = openrlhf_parser.parse_known_args(openrlhf_arguments)
    values = vars(openrlhf_args)
    for name, reason in UNSUPPORTED_ARGUMENTS.items():
        if values[name]:
            OPENRLHF.raise_unsupported(f"--{name}", values[name], reason)

    derived_options = {"enable_deterministic_inference": values["train.full_determinism_enable"]}
    settings = LaunchSettings(
        engine_options=derived_options | launcher_args.engine_options,
        sync_backend=values["vllm.sync_backend"],
    )
    return settings, openrlhf_arguments

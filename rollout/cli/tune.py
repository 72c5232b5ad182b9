"""Time kernel configurations for a model on this GPU, and save the fastest for later engines."""

import sys
from argparse import Namespace

from rollout.cli.flags import SubcommandParser, get_struct_arguments, parse_positive_int
from rollout.engine.config import EngineConfig, parse_engine_config

# The engine options that determine the kernels' shapes.
ENGINE_FIELDS = (
    "device",
    "dtype",
    "tp_size",
    "ep_size",
    "page_size",
    "quantization",
    "kv_cache_dtype",
    "json_model_override_args",
)
DEFAULT_SECONDS = 110


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)
    config = parse_engine_config(get_struct_arguments(arguments, EngineConfig))
    # Imported late, so that `--help` and argument errors do not wait for transformers.
    from rollout.autotune.timer import GraphTimer
    from rollout.autotune.tuner import list_workloads, tune_and_save
    from rollout.engine.device.selection import resolve_device
    from rollout.engine.device.stream import DeviceStream
    from rollout.engine.device.tuning_cache import DIRECTORY_VARIABLE, open_tuning_cache

    device = resolve_device(config)
    if device.type != "cuda":
        raise ValueError("tuning needs an NVIDIA GPU, but the device is the CPU")
    cache = open_tuning_cache(device)
    if cache is None:
        raise ValueError(f"{DIRECTORY_VARIABLE}=none disables the file that tuning would write")
    workloads = list_workloads(config, device)
    stream = DeviceStream(device)
    with stream.activate():
        tune_and_save(workloads, GraphTimer(stream), arguments.seconds, cache, sys.stdout)
    return 0


def _parse_arguments(argv: list[str]) -> Namespace:
    parser = SubcommandParser("tune", __doc__, model_usage="MODEL")
    parser.add_argument(
        "model_path", metavar="MODEL", help="a hub name or a directory; no weights are read"
    )
    parser.add_argument(
        "--seconds",
        type=parse_positive_int,
        default=DEFAULT_SECONDS,
        metavar="N",
        help=f"the time budget, compilation included (default: {DEFAULT_SECONDS})",
    )
    parser.add_engine_flags(exclude=set(EngineConfig.__struct_fields__) - set(ENGINE_FIELDS))
    return parser.parse_args(argv)

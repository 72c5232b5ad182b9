"""Serve a model over HTTP, with SGLang's, vLLM's and OpenAI's routes."""

import ipaddress
import os
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

import rollout
from rollout.cli.chat_flags import add_chat_flags
from rollout.cli.flags import (
    SubcommandParser,
    format_flag,
    get_struct_arguments,
    parse_positive_int,
)
from rollout.cli.nodes import run_workers_unless_node_0
from rollout.engine.config import IGNORED_OPTIONS, UNSUPPORTED_OPTIONS, EngineConfig
from rollout.server.config import DEFAULT_MAX_BODY_BYTES, IpNetwork, ServerConfig

API_KEY_VARIABLE = "ROLLOUT_API_KEY"
# Accepted as hidden flags. The engine ignores each of them, or raises an error that names it.
SGLANG_ONLY_OPTIONS = IGNORED_OPTIONS | UNSUPPORTED_OPTIONS.keys()


def main(argv: list[str]) -> int:
    arguments = _parse_arguments(argv)

    # Imported late, because it is slow to import and needs the `serve` extra.
    from rollout.server.http_server import open_listening_socket, run_server

    sglang_options = {
        name: _get_option_value(values)
        for name, values in vars(arguments).items()
        if name in SGLANG_ONLY_OPTIONS
    }
    config = ServerConfig(
        served_model_name=arguments.served_model_name or arguments.model_path,
        host=arguments.host,
        api_key=arguments.api_key or None,
        allowed_clients=tuple(arguments.allow_client),
        max_body_bytes=arguments.max_body_bytes,
        return_sampling_mask=arguments.return_sampling_mask,
        pack_routed_experts=arguments.pack_routed_experts,
        pull_weights_source_dir=arguments.pull_weights_source_dir,
        pull_weights_local_dir=arguments.pull_weights_local_dir,
        ignored_options=sglang_options,
        chat_template=arguments.chat_template,
        tool_call_parser=arguments.tool_call_parser,
        reasoning_parser=arguments.reasoning_parser,
    )
    engine_options = get_struct_arguments(arguments, EngineConfig) | sglang_options
    run_workers_unless_node_0(engine_options)
    with (
        suppress(KeyboardInterrupt),
        open_listening_socket(config, arguments.port) as listening_socket,
        rollout.Engine(**engine_options) as engine,
    ):
        run_server(engine, config, listening_socket)
    return 0


def _parse_arguments(argv: list[str]) -> Namespace:
    parser = SubcommandParser("serve", __doc__, model_usage="MODEL")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; unless it is loopback, it needs --api-key or "
        "--allow-client (default: 127.0.0.1)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=30000,
        metavar="N",
        help="the port to listen on; 0 selects a free port (default: 30000)",
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get(API_KEY_VARIABLE),
        metavar="KEY",
        help=f"the key that clients must send; prefer setting {API_KEY_VARIABLE}, because other "
        "users can see command lines",
    )
    parser.add_argument(
        "--allow-client",
        action="append",
        type=_parse_ip_network,
        default=[],
        metavar="ADDRESS",
        help="an IP address or CIDR network from which every user may call every route without "
        "an API key; can be repeated",
    )
    parser.add_argument(
        "--served-model-name",
        metavar="NAME",
        help="the model's name on the OpenAI and vLLM routes (default: the model path)",
    )
    parser.add_argument(
        "--max-body-bytes",
        type=parse_positive_int,
        default=DEFAULT_MAX_BODY_BYTES,
        metavar="N",
        help="the size limit of a request body (default: 64 MiB)",
    )
    add_chat_flags(parser)
    _add_trainer_flags(parser)
    # In a worker process, the engine's steps do not share a GIL with the HTTP server.
    parser.add_engine_flags(model_path=None, placement="workers")
    for name in SGLANG_ONLY_OPTIONS:
        parser.add_argument(
            format_flag(name), nargs="*", type=_parse_json_or_text, default=SUPPRESS, help=SUPPRESS
        )
    arguments = parser.parse_args(argv)
    if (arguments.model is None) == (arguments.model_path is None):
        parser.error("expected either MODEL or --model-path")
    if arguments.model is not None:
        arguments.model_path = arguments.model
    if arguments.placement == "trainer":
        parser.error("--placement trainer is only for an engine inside a trainer's processes")
    return arguments


def _add_trainer_flags(parser: SubcommandParser) -> None:
    parser.add_argument(
        "--return-sampling-mask",
        action="store_true",
        help="on /inference/v1/generate, return the token ids that top-k, top-p and min-p left, "
        "and normalize the logprobs over them",
    )
    parser.add_argument(
        "--pack-routed-experts",
        action="store_true",
        help="on /inference/v1/generate, return routed experts in the format of prime-rl and "
        "verifiers instead of vLLM's",
    )
    parser.add_argument(
        "--pull-weights-source-dir",
        type=Path,
        metavar="DIRECTORY",
        help="the directory that /pull_weights may read: slime's --update-weight-disk-dir",
    )
    parser.add_argument(
        "--pull-weights-local-dir",
        type=Path,
        metavar="DIRECTORY",
        help="the directory whose files /pull_weights may replace, which must be empty at first: "
        "slime's --update-weight-local-checkpoint-dir",
    )


def _parse_ip_network(text: str) -> IpNetwork:
    try:
        network = ipaddress.ip_network(text)
    except ValueError as error:
        raise ArgumentTypeError(f"expected an IP address or a CIDR network: {error}") from None
    if network.prefixlen == 0:
        raise ArgumentTypeError(f"{text} includes every address: use --api-key instead")
    return network


def _parse_json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text


def _get_option_value(values: list[Any]) -> Any:
    """A flag without values is a switch, and a single value is a scalar."""
    if not values:
        return True
    return values[0] if len(values) == 1 else values

"""Configuration of the HTTP server. The engine has its own, `EngineConfig`."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any

DEFAULT_MAX_BODY_BYTES = 64 << 20

IpNetwork = IPv4Network | IPv6Network


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The values of the `rollout serve` flags that are not engine options."""

    served_model_name: str
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    allowed_clients: tuple[IpNetwork, ...] = ()  # need no API key
    has_only_public_routes: bool = False  # for verl, which sends no key to a reward model
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    chat_template: str | None = None  # Jinja source
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    return_sampling_mask: bool = False  # on /inference/v1/generate
    pack_routed_experts: bool = False  # likewise
    pull_weights_source_dir: Path | None = None
    pull_weights_local_dir: Path | None = None
    # SGLang options that have no effect here. Clients read them back from /server_info.
    ignored_options: dict[str, Any] = field(default_factory=dict)

"""Prevents a Ray cluster that this process starts from connecting to other hosts."""

import os


def keep_ray_local() -> None:
    """Must be called before Ray is imported."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes the node's address 127.0.0.1
    os.environ["RAY_ADDRESS"] = "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    from ray._private.node import Node

    # The API server queries cloud metadata addresses, even with the dashboard and usage statistics
    # disabled. The assertion fails if a Ray release renames the method that starts it.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_args, **_kwargs: None  # type: ignore[method-assign]

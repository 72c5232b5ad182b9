"""The part of a command that runs on the nodes other than node 0."""

from typing import Any

import rollout


def run_workers_unless_node_0(engine_options: dict[str, Any]) -> None:
    """With `node_rank` above 0, run this node's workers and never return.

    Call it before opening any file or port of the command, which belong to node 0.
    """
    if engine_options.get("node_rank", 0) > 0:
        rollout.Engine(**engine_options)

"""slime's /pull_weights route, which prepares a checkpoint for /update_weights_from_disk."""

import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from rollout import Engine
from rollout.server.blocking_routes import BlockingRouteFactory
from rollout.server.config import ServerConfig
from rollout.server.endpoint import RouteSpec
from rollout.server.local_checkpoint import LocalCheckpoint
from rollout.server.request_body import RequestBody


class PullWeightsRequest(RequestBody):
    local_checkpoint_dir: str
    source_dir: str
    target_version: Annotated[int, Meta(ge=0)]


class PullWeightsRoute:
    """A pull replaces files, so a request can name only the directories of the server's flags."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine = engine
        self._config = config

    def get_routes(self) -> list[RouteSpec]:
        make_route = BlockingRouteFactory().make_route
        return [
            make_route("/pull_weights", self._pull_weights, PullWeightsRequest, methods=["POST"])
        ]

    def _pull_weights(
        self, local_checkpoint_dir: str, source_dir: str, target_version: int
    ) -> dict[str, Any]:
        options = self._engine.get_server_info()
        if options["nnodes"] > 1:
            raise ValueError(f"/pull_weights is not supported with nnodes={options['nnodes']}")
        checkpoint = LocalCheckpoint(
            directory=_check_directory(
                local_checkpoint_dir,
                self._config.pull_weights_local_dir,
                "--pull-weights-local-dir",
            ),
            source_directory=_check_directory(
                source_dir, self._config.pull_weights_source_dir, "--pull-weights-source-dir"
            ),
            base_directory=Path(options["model_path"]).expanduser(),
        )
        checkpoint.pull_version(target_version)
        return {"success": True, "message": "Success"}


def _check_directory(requested_path: str, allowed_directory: Path | None, flag: str) -> Path:
    if allowed_directory is None or (
        os.path.realpath(requested_path) != os.path.realpath(allowed_directory)
    ):
        raise ValueError(f"/pull_weights needs a server that has {flag} {requested_path}")
    return allowed_directory

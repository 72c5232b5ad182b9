"""Follows weight updates through the executor's status."""

import logging
import math
import time
import uuid

from rollout.engine.status import EngineStatus

logger = logging.getLogger("rollout")


class UpdateTracker:
    """Times an open weight update, records default weight versions and logs repeated updates.

    Attributes:
        timeout_seconds: How long an open update may go without a call.
        default_weights_ids: A random id for each default weight version that the engine has had.
            Every engine numbers its versions alike, so only the id identifies the weights.
    """

    def __init__(self, status: EngineStatus, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.default_weights_ids: dict[str, str] = {}
        self._deadline = math.inf
        self._update_call_count = status.update_call_count
        self._logged_repeat_count = 0
        self.record_status(status)

    @property
    def remaining_seconds(self) -> float:
        """The time until the open update expires. Infinite if no update is open."""
        return max(self._deadline - time.monotonic(), 0.0)

    @property
    def is_update_expired(self) -> bool:
        return self.remaining_seconds == 0

    def record_status(self, status: EngineStatus) -> None:
        if not status.is_update_open:
            self._deadline = math.inf
        elif status.update_call_count != self._update_call_count or self._deadline == math.inf:
            self._deadline = time.monotonic() + self.timeout_seconds
        self._update_call_count = status.update_call_count
        for version in status.default_versions:
            if version not in self.default_weights_ids:
                self.default_weights_ids[version] = uuid.uuid4().hex[:12]

    def log_repeated_update(self, status: EngineStatus) -> None:
        """Warn if a full update has changed no weight since the previous call."""
        if status.repeated_update_count > self._logged_repeat_count:
            self._logged_repeat_count = status.repeated_update_count
            logger.warning(
                "weight version %s changes nothing: is the trained policy being sent?",
                status.weight_version,
            )

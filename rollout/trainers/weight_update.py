"""Makes a weight update that a trainer sends in several calls atomic."""

from collections.abc import Iterator
from contextlib import contextmanager

from rollout import Engine


class AtomicWeightUpdate:
    """Wraps the calls of each update in `begin_weight_update` and `end_weight_update`.

    The engine generates nothing in between. The trainer's last call commits the update, even if
    frozen parameters were not sent, and a failure aborts it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_open = False

    @contextmanager
    def wrap_call(self, is_last: bool) -> Iterator[None]:
        """Wrap one call that writes weights. The first begins the update."""
        if not self._is_open:
            self._engine.begin_weight_update()
            self._is_open = True
        try:
            yield
        except BaseException:
            self.abort_if_open()
            raise
        if is_last:
            self._is_open = False
            self._engine.end_weight_update()

    def abort_if_open(self) -> None:
        """Discard an unfinished update. The engine then needs all weights before it generates."""
        if self._is_open:
            self._is_open = False
            self._engine.abort_weight_update()

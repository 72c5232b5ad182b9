"""Compatibility checks that all adapters share: versions, private names and settings."""

import logging
import pkgutil
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NoReturn

from packaging.version import Version

logger = logging.getLogger("rollout")


class TrainerChangedError(RuntimeError):
    """The installed trainer is too old, or lacks a name that its adapter uses."""


class TrainerCompatibility:
    """Reports the differences between one trainer and what its adapter supports.

    An adapter supports `tested_version` and has no code for older releases.
    """

    def __init__(self, trainer_name: str, tested_version: str) -> None:
        self.trainer_name = trainer_name
        self.tested_version = tested_version
        self._warned_topics: set[str] = set()

    def is_supported_version(self, installed_version: str) -> bool:
        return Version(installed_version) >= Version(self.tested_version)

    def require_supported_version(self, installed_version: str) -> None:
        if not self.is_supported_version(installed_version):
            raise TrainerChangedError(
                f"rollout-engine needs {self.trainer_name} {self.tested_version} or later, but "
                f"{installed_version} is installed: upgrade {self.trainer_name}"
            )

    def warn_if_newer_version(self, installed_version: str) -> None:
        if Version(installed_version).release > Version(self.tested_version).release:
            self._warn_once(
                "version",
                f"rollout-engine was tested with {self.trainer_name} {self.tested_version}, but "
                f"the newer {installed_version} is installed",
            )

    def resolve_name(self, name: str, parent: object = None) -> Any:
        """Import `"package.module:attribute"`, or get the dotted attribute `name` of `parent`."""
        try:
            if parent is None:
                return pkgutil.resolve_name(name)
            return attrgetter(name)(parent)
        except (ImportError, AttributeError) as error:
            raise TrainerChangedError(
                f"rollout-engine cannot resolve {self.trainer_name}'s {name}: {error}. "
                f"The adapter was tested with {self.trainer_name} {self.tested_version}"
            ) from error

    def warn_ignored_settings(self, settings: Mapping[str, object]) -> None:
        """Log one warning for each setting that only tunes another engine, unless None or False."""
        for name, value in settings.items():
            if value is not None and value is not False:
                self._warn_once(
                    name, f"{self.trainer_name}'s {name}={value!r} has no effect on rollout-engine"
                )

    def raise_unsupported(self, name: str, value: object, reason: str = "") -> NoReturn:
        """Raise `ValueError` for a setting that changes results and is not implemented."""
        message = f"{self.trainer_name}'s {name}={value!r} is not supported by rollout-engine"
        raise ValueError(f"{message}: {reason}" if reason else message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            logger.warning("%s", message)

"""Keeps the weight versions of continued groups distinct from this engine's default versions.

Default weight versions count from "0" in every engine, and those of an adapter from "NAME:1". After
a restart, a token in `unfinished` can therefore have the same version as the current weights,
although different weights sampled it. Such a version is renamed to `{version}@{weights_id}`. The
current version can change during the call, so the versions in `unfinished` get a marker prefix
before the call, and collisions are resolved when the results are built.
"""

from collections.abc import Callable
from dataclasses import replace

from rollout.engine_loop import EngineLoop
from rollout.groups import PartialGroup

EARLIER_VERSION_MARKER = "\0"
UNKNOWN_WEIGHTS_ID = "earlier"


class VersionResolver:
    """Resolves the versions of one `rollout` call. Create it before the call is submitted."""

    def __init__(self, engine_loop: EngineLoop) -> None:
        self._engine_loop = engine_loop
        self._default_weights_ids = engine_loop.update_tracker.default_weights_ids
        # This engine's default versions that are not current. The call cannot sample with them.
        self._replaced_versions = set(self._default_weights_ids)
        self._replaced_versions.difference_update(engine_loop.status.default_versions)
        self._has_marked_groups = False

    def mark_group(self, group: PartialGroup) -> PartialGroup:
        """Return a copy of a continued group in which all versions so far are marked."""
        self._has_marked_groups = True
        return _rename_versions(group, lambda version: EARLIER_VERSION_MARKER + version)

    def resolve_group(self, group: PartialGroup) -> PartialGroup:
        """Return the group without marks, and with colliding versions renamed."""
        if not self._has_marked_groups:
            return group
        return _rename_versions(group, lambda version: self._resolve_version(version, group))

    def resolve_unfinished_group(self, group: PartialGroup) -> PartialGroup:
        """Resolve a group, and record the current weights in it for the call that continues it."""
        status = self._engine_loop.status
        adapter_name = group.samples[0].request.sampling_params.lora_path
        version: str | None = status.weight_version
        if adapter_name is not None:
            version = status.adapter_versions.get(adapter_name)
        weights_id = None
        if version is not None and version in status.default_versions:
            weights_id = self._default_weights_ids[version]
        return replace(self.resolve_group(group), weights_id=weights_id)

    def _resolve_version(self, marked_version: str, group: PartialGroup) -> str:
        version = marked_version.removeprefix(EARLIER_VERSION_MARKER)
        if version == marked_version or version in self._replaced_versions:
            return version
        weights_id = self._default_weights_ids.get(version)
        if weights_id is None or weights_id == group.weights_id:
            return version
        return f"{version}@{group.weights_id or UNKNOWN_WEIGHTS_ID}"


def _rename_versions(group: PartialGroup, rename: Callable[[str], str]) -> PartialGroup:
    samples = []
    for sample in group.samples:
        renamed_sample = replace(sample, version_spans=())
        for version, output_length in sample.version_spans:
            renamed_sample.record_weight_version(rename(version), output_length)
        samples.append(renamed_sample)
    return replace(group, samples=samples)

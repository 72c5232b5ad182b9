"""Atomic file writes: a reader sees the old file or the complete new one, never a partial one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and move that file to `path` if the block succeeds.

    With `overwrite=False`, raise `FileExistsError` if `path` exists when the block ends.
    """
    # Unlike NamedTemporaryFile, a temporary directory gives the file the default permissions.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rollout-") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        if not overwrite:
            # Claims the name with O_EXCL. Many network file systems do not support os.link.
            path.touch(exist_ok=False)
        temporary_path.replace(path)

"""The amount of host memory that this process may use."""

import os
from contextlib import suppress
from pathlib import Path

# A container's limit, under cgroup v2 and v1.
CGROUP_LIMIT_PATHS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def get_host_memory_bytes() -> int:
    """Return the machine's memory, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or holds "max".
            limits.append(int(path.read_text()))
    return min(limits)

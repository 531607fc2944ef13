"""Checks an allocation against the available memory of the machine and of the container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import psutil

# A smaller allocation is not worth the time that the check takes.
_MIN_CHECKED_FLOATS = 2**22
# The arrays that are checked are float64.
_BYTES_PER_FLOAT = 8
# Where Linux mounts the control groups, which hold a container's memory limit.
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# Lists the control groups of this process.
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroup v1: the mount point, the limit and usage files, and the key of the reclaimable cache.
_CGROUP_V1_NAMES = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
# The same names for cgroup v2, which has a single hierarchy.
_CGROUP_V2_NAMES = "", "memory.max", "memory.current", "inactive_file"


def check_memory(n_floats: int, description: str, remedy: str) -> None:
    """Raise a MemoryError unless `n_floats` floats can be allocated and written.

    The message starts with the `description` of the allocation, and ends with the `remedy`.
    """
    if n_floats < _MIN_CHECKED_FLOATS:
        return
    required_bytes = _BYTES_PER_FLOAT * n_floats
    requirement = f"{description} needs {required_bytes / 1e9:,.1f} GB"
    try:
        np.empty(n_floats)  # never written to, so no page is committed
    except MemoryError:
        raise MemoryError(f"{requirement}, which cannot be allocated. {remedy}") from None
    free_bytes = min([psutil.virtual_memory().available, *_iter_cgroup_free_bytes()])
    if required_bytes > free_bytes:
        raise MemoryError(f"{requirement}, but only {free_bytes / 1e9:,.1f} GB is free. {remedy}")


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit on this process, which psutil ignores."""
    entries = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group_name in (entry.split(":", 2) for entry in entries):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount_point, *file_names = _CGROUP_V1_NAMES if controllers else _CGROUP_V2_NAMES
        # An ancestor's limit applies too, and a container may mount its group as the root.
        group = PurePosixPath(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                yield _read_free_bytes(_CGROUP_ROOT / mount_point / ancestor, *file_names)


def _read_free_bytes(directory: Path, limit_name: str, usage_name: str, cache_name: str) -> int:
    free_bytes = int((directory / limit_name).read_text())
    with suppress(OSError):
        free_bytes -= int((directory / usage_name).read_text())
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
        free_bytes += int(statistics.get(cache_name, 0))
    return max(free_bytes, 0)

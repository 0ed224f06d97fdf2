"""What this process may really use: the machine's memory, and its cgroup's limits."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shmring._os.system import IS_LINUX, IS_WINDOWS
from shmring.errors import RingMemoryError

if IS_WINDOWS:
    from shmring._os import windows
else:
    import resource

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_MARGIN = 256 << 20
_DEFAULT_MAPPINGS = 65_530

# Per cgroup version: the limit's file, the usage's file, and the prefix in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_bytes() -> int:
    """Bytes that can be taken now while leaving the rest of the program a margin."""
    total, free = memory_limit()
    return max(0, free - min(_MARGIN, total // 8))


def memory_limit() -> tuple[int, int]:
    """The tightest limit on this process's memory, and the bytes free under it."""
    if not IS_LINUX:  # Ours lies in temporary files, which the system writes out if it must.
        total = _total_memory()
        return total, min(total, shutil.disk_usage(tempfile.gettempdir()).free)
    machine = _table(_PROC / "meminfo")
    total = machine["MemTotal:"] * 1024
    free = machine.get("MemAvailable:", machine["MemFree:"]) * 1024
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit() and int(limit) < machine["MemTotal:"] * 1024:
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                cache += stat.get("slab_reclaimable", 0)  # Reading many files fills it.
                total = min(total, int(limit))
                free = min(free, int(limit) - int(usage) + cache)
    return total, free


def require_bytes(needed: int, what: str) -> None:
    """Refuse an allocation that would end in the OOM killer."""
    if os.environ.get("SHMRING_MEMORY_CHECK") == "0":
        return
    available = available_bytes()
    if needed > available:
        raise RingMemoryError(
            f"{what} needs {needed:,} bytes, but only {available:,} are available. "
            "Lower batch_size, prefetch or num_workers, check the fields' shapes, "
            "or raise the memory limit. If more is free than that, set SHMRING_MEMORY_CHECK=0."
        )


def address_space_bytes() -> float:
    """What `ulimit -v` allows. Only for Linux."""
    soft, _ = resource.getrlimit(resource.RLIMIT_AS)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def most_mappings() -> int:
    return int(_read(_PROC / "sys/vm/max_map_count") or _DEFAULT_MAPPINGS)


def cpu_quota() -> int | None:
    """The tightest cgroup quota, in whole CPUs."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        quota = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if all(word.isdigit() for word in quota):
            quotas.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(quotas, default=None)


def _total_memory() -> int:
    if IS_WINDOWS:
        return windows.total_memory()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors. In a container only the last may exist."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        if not names or controller in names.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield _CGROUPS / (controller if names else "") / folder


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

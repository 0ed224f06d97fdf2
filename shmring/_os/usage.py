"""The CPU time and memory of a process and its descendants, read from /proc."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        # The command's name comes before the parent's id, and may hold spaces and brackets.
        if fields := _read(name, "stat").rpartition(")")[2].split():
            children.setdefault(int(fields[1]), []).append(int(name))
    found = list(children.get(root, ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """CPU time so far of those processes that still exist, all their threads included."""
    total = 0.0
    for pid in pids:
        try:
            # clock_getcpuclockid(pid), which Python lacks. /proc counts only in 10 ms ticks.
            total += time.clock_gettime((~pid << 3) | 2)
        except OSError:
            continue
    return total


def scheduler_seconds(pids: Iterable[int]) -> tuple[float, float]:
    """How long their living threads have been on a CPU, and how long they have waited for one."""
    running = waiting = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                if fields := _read(pid, f"task/{thread}/schedstat").split():
                    running, waiting = running + int(fields[0]), waiting + int(fields[1])
    return running / 1e9, waiting / 1e9


def pss_bytes(pids: Iterable[int]) -> int:
    """Proportional set size: a page that several of the processes share counts once."""
    lines = (line for pid in pids for line in _read(pid, "smaps_rollup").splitlines())
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def list_thread_names() -> list[str]:
    """Of this process, native threads included. The main thread is first."""
    return [_read("self", f"task/{tid}/comm").strip() for tid in os.listdir("/proc/self/task")]


def cpu_model() -> tuple[str | None, bool]:
    """Its name, and whether this is a virtual machine."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None), any(" hypervisor" in line for line in lines)


def _read(pid: int | str, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""

"""The CPUs that this process may use, and its share of them among the ranks on the machine."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import threadpoolctl

from shmring._os.limits import cpu_quota
from shmring._os.system import IS_LINUX

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_DEVICES = Path("/dev")


def usable_cpus() -> int:
    """This process's share of the CPUs: affinity and quota, divided among the local ranks."""
    if not IS_LINUX:
        return os.cpu_count() or 1
    own = len(allowed_cpus())
    shared = min(os.cpu_count() or own, cpu_quota() or sys.maxsize)
    # srun and mpirun share out the whole machine, and may have bound each rank to its part.
    ranks = _count("SLURM_NTASKS_PER_NODE") or _count("OMPI_COMM_WORLD_LOCAL_SIZE")
    if launched := _count("LOCAL_WORLD_SIZE"):
        # torchrun shares out its own CPUs, and with --numa-binding it binds each rank too.
        ranks, shared = launched, min(shared, max(own, _launchers_cpus()))
    elif ranks <= 1:
        ranks, shared = _unannounced_ranks(), min(shared, own)
    return max(1, min(own, shared // ranks))


def allowed_cpus() -> set[int]:
    """The affinity as it was before OpenMP, if told to, bound this thread to one core."""
    cpus = set(os.sched_getaffinity(0))
    if any(name in os.environ for name in _OPENMP_BINDING):
        for library in (
            threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
        ):
            cpus |= _openmp_places(library.dynlib)
    return cpus


def spread_over(cpus: set[int]) -> None:
    """In a worker: undo the binding that it inherited from OpenMP, and keep it from returning."""
    if any(name in os.environ for name in _OPENMP_BINDING):
        os.environ["OMP_PROC_BIND"] = "false"
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


def _openmp_places(library: ctypes.CDLL) -> set[int]:
    cpus: set[int] = set()
    if hasattr(library, "omp_get_num_places"):
        for place in range(library.omp_get_num_places()):
            ids = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, ids)
            cpus.update(ids)
    return cpus


def _launchers_cpus() -> int:
    try:
        return len(os.sched_getaffinity(os.getppid()))
    except OSError:
        return 0


def _unannounced_ranks() -> int:
    """Lightning and `mp.spawn` tell only the size of the whole job. One rank has one GPU."""
    world = _count("WORLD_SIZE")
    distributed = sys.modules.get("torch.distributed")
    if not world and distributed and distributed.is_available() and distributed.is_initialized():
        world = distributed.get_world_size()
    if world <= 1:
        return 1
    return min(world, len(list(_DEVICES.glob("nvidia[0-9]*"))) or world)


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0

import os

import pytest

from shmring import RingMemoryError
from shmring._os import cpus, limits

pytestmark = pytest.mark.light

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine of 64 CPUs and 64 GiB, described by the files given."""
    monkeypatch.setattr(limits, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cpus, "_DEVICES", tmp_path / "dev")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name in (
        "LOCAL_WORLD_SIZE",
        "WORLD_SIZE",
        "SLURM_NTASKS_PER_NODE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        meminfo = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {32 << 20} kB"
        for name, text in {"proc/meminfo": meminfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


def test_cgroup_v2_limits_of_an_ancestor_count(machine):
    machine(
        {
            "proc/self/cgroup": "0::/pod/job",
            "cgroup/pod/job/memory.max": "max",
            "cgroup/pod/job/cpu.max": "max 100000",
            "cgroup/pod/memory.max": 4 * GIB,
            "cgroup/pod/memory.current": 3 * GIB,
            "cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB}",
            "cgroup/pod/cpu.max": "550000 100000",
        }
    )
    assert (limits.memory_limit(), cpus.usable_cpus()) == ((4 * GIB, 2 * GIB), 6)
    with pytest.raises(RingMemoryError, match="needs 2,147,483,648 bytes, but only 1,879,048,192"):
        limits.require_bytes(2 * GIB, "A ring")


def test_cgroup_v1_limits_count_inside_a_container(machine):
    machine(
        {
            "proc/self/cgroup": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x",
            "cgroup/memory/memory.limit_in_bytes": 2 * GIB,
            "cgroup/memory/memory.usage_in_bytes": GIB,
            "cgroup/cpu/cpu.cfs_quota_us": 300000,
            "cgroup/cpu/cpu.cfs_period_us": 100000,
        }
    )
    assert (limits.memory_limit(), cpus.usable_cpus()) == ((2 * GIB, GIB), 3)


@pytest.mark.parametrize(
    ("variable", "affinity", "share"),
    [("LOCAL_WORLD_SIZE", 32, 4), ("SLURM_NTASKS_PER_NODE", 8, 8), ("NO_RANKS", 5, 5)],
)
def test_local_ranks_share_the_cpus(machine, monkeypatch, variable, affinity, share):
    machine({})
    monkeypatch.setenv(variable, "8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
    assert cpus.usable_cpus() == share


@pytest.mark.parametrize(("bound", "share"), [(64, 8), (32, 8), (8, 8), (2, 2)])
def test_numa_binding_does_not_divide_the_cpus_twice(machine, monkeypatch, bound, share):
    machine({})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else bound))
    assert cpus.usable_cpus() == share


@pytest.mark.parametrize(
    ("world", "gpus", "share"), [(8, 8, 8), (32, 4, 16), (2, 8, 32), (4, 0, 16)]
)
def test_ranks_of_lightning_and_mp_spawn_share_the_cpus(machine, monkeypatch, world, gpus, share):
    machine({"dev/nvidiactl": "", **{f"dev/nvidia{n}": "" for n in range(gpus)}})
    monkeypatch.setenv("WORLD_SIZE", str(world))
    assert cpus.usable_cpus() == share


def test_reclaimable_memory_is_free_and_the_check_can_be_turned_off(machine, monkeypatch):
    stat = f"anon {GIB}\nslab_reclaimable {3 * GIB}"
    files = {"memory.max": 4 * GIB, "memory.current": 4 * GIB, "memory.stat": stat}
    machine({"proc/self/cgroup": "0::/", **{f"cgroup/{name}": files[name] for name in files}})
    assert limits.memory_limit() == (4 * GIB, 3 * GIB)
    with pytest.raises(RingMemoryError, match="SHMRING_MEMORY_CHECK=0"):
        limits.require_bytes(5 * GIB, "A ring")
    monkeypatch.setenv("SHMRING_MEMORY_CHECK", "0")
    limits.require_bytes(5 * GIB, "A ring")

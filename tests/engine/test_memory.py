import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from shmring import Field, RingLoader, RingMemoryError
from tests.engine.support import NoisyFill, run
from tests.support import wait_until

pytestmark = pytest.mark.survival

NUMBERS = r"needs [\d,]+ bytes, but only [\d,]+ are available"

BIG = """
class Big:
    def __init__(self, megabytes, length):
        self.size, self.length = megabytes << 20, length
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        return np.broadcast_to(np.uint8(index), self.size)

class BigFill(Big):
    spec = property(lambda self: (Field(self.size, "uint8"),))
    def fill(self, index, out, rng):
        out[0][:] = index
"""


@pytest.fixture
def small_shm():
    """A command prefix that gives its process a private 64 MB /dev/shm, as Docker does."""
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    for flags in ("-m", "-Urm"):
        wrapper = ["unshare", flags, "sh", "-c", mount, "sh"]
        if shutil.which("unshare"):
            trial = subprocess.run([*wrapper, "true"], capture_output=True, check=False)
            if not trial.returncode:
                return wrapper
    pytest.skip("this user may not create a mount namespace")


@pytest.fixture
def small_cgroup():
    """A command prefix that puts its process in a new 512 MB cgroup, nested in the present one."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        if names not in ("memory", ""):
            continue
        folder = Path("/sys/fs/cgroup", names, path.lstrip("/"), f"shmring-test-{os.getpid()}")
        if not (folder.parent / "cgroup.procs").exists():
            continue
        try:
            folder.mkdir()
        except OSError:
            continue
        try:
            limit = folder / ("memory.limit_in_bytes" if names else "memory.max")
            if limit.exists():
                limit.write_text(str(512 << 20))
                members = folder / "cgroup.procs"
                yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]
                wait_until(lambda: not members.read_text())  # noqa: B023
                return
        finally:
            folder.rmdir()
    pytest.skip("this user may not create a memory cgroup")


def test_gigabyte_ring_works_with_a_64_mb_dev_shm(tmp_path, small_shm):
    main = """
        with RingLoader(BigFill(64, 20), 4, num_workers=2) as loader:
            say([(int(rows[0, 0]), int(rows[-1, -1])) for (rows,) in loader])
            say(loader.stats().ring_bytes >= 1 << 30, os.listdir("/dev/shm"))
    """
    lines = run(tmp_path, main, top=BIG, wrapper=small_shm)
    assert lines == [str([(first, first + 3) for first in range(0, 20, 4)]), "True []"]


def test_shortage_in_dev_shm_is_an_error_and_not_a_bus_error(tmp_path, small_shm):
    main = """
        def attempt(dataset):
            try:
                list(RingLoader(dataset, 4, num_workers=2, start_method="fork"))
            except RingMemoryError as error:
                say("/dev/shm" in str(error))
        from shmring._os import memory
        memory._memfd = lambda: None  # As in a sandbox that lacks it.
        attempt(BigFill(32, 20))
        with open("/dev/shm/ballast", "wb", 0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        attempt(Noisy())
    """
    assert run(tmp_path, main, top=BIG, wrapper=small_shm) == ["True", "True"]


def test_ring_beyond_the_cgroups_limit_is_refused_and_a_smaller_one_works(tmp_path, small_cgroup):
    main = """
        class Late(Big):
            def __getitem__(self, index):
                return np.broadcast_to(np.uint8(0), 300 << 20 if index >= 8 else 8)
        for dataset, workers in (BigFill(40, 64), 2), (Big(40, 64), 2), (Big(20, 64), 8), (Late(0, 64), 2):
            try:
                with RingLoader(dataset, 4, num_workers=workers, max_restarts=0) as loader:
                    for number, batch in enumerate(loader):
                        assert isinstance(dataset, Late)
            except RingMemoryError as error:
                say(error)
        with RingLoader(Big(4, 64), 4, num_workers=2) as loader:
            say(sum(1 for _ in loader))
    """  # noqa: E501
    *refusals, batches = run(tmp_path, main, top=BIG, wrapper=small_cgroup)
    assert len(refusals) == 4 and all(re.search(NUMBERS, refusal) for refusal in refusals)
    assert batches == "16"


@pytest.mark.parametrize("shape", [(10**6, 10**6, 3), (2**62, 2**62)])
def test_absurd_field_is_refused_with_numbers(shape):
    dataset, spec = NoisyFill(), (Field(shape, "float32"),)
    dataset.spec = spec
    with pytest.raises(RingMemoryError, match=NUMBERS):
        RingLoader(dataset, 4)
    dataset.spec = lambda rng: spec
    with RingLoader(dataset, 4, num_workers=1) as loader:  # noqa: SIM117
        with pytest.raises(RingMemoryError, match=NUMBERS):
            next(iter(loader))


def test_absurd_slot_bytes_is_refused_at_construction():
    with pytest.raises(RingMemoryError, match=NUMBERS):
        RingLoader(range(8), slot_bytes=1 << 50)


def test_fourteen_million_samples_cost_one_index_array(tmp_path):
    main = """
        import json, tracemalloc
        length = 14_000_000
        for options in {}, {"shuffle": True}, {"shuffle": True, "rank": 1, "world_size": 3}:
            with RingLoader(range(length), 256, seed=0, num_workers=1, **options) as loader:
                tracemalloc.start()
                loader.load_state_dict({**loader.state_dict(), "batches": len(loader) - 2})
                assert len(list(loader)) == 2  # This prefetches from the next epoch's order.
                next(iter(loader))
                say(tracemalloc.get_traced_memory()[1] / length, len(json.dumps(loader.state_dict())))
                tracemalloc.stop()
    """  # noqa: E501
    plain, *shuffled = [[float(word) for word in line.split()] for line in run(tmp_path, main)]
    assert plain[0] < 0.1
    assert all(per_sample < 4.1 and state < 400 for per_sample, state in shuffled)

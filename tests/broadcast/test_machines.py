"""Rings in processes that lock their memory or close their descriptors."""

import contextlib
import errno
import gc
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from shmring import Ring
from shmring._broadcast import table
from tests.broadcast.support import SPEC, number_of, numbers, open_rings, put

pytestmark = pytest.mark.light

MCL_CURRENT, MCL_FUTURE, NOT_PERMITTED = 1, 2, 77
CLOSED = "descriptor that shmring needs has been closed"


@pytest.mark.parametrize("flags", [MCL_CURRENT, MCL_FUTURE], ids=["current", "future"])
def test_a_process_that_locks_its_memory_reads_what_was_written(flags):
    # A new program, since locking all of this one's memory would copy it.
    code = f"""
import contextlib, ctypes, sys
from shmring import Ring
from tests.broadcast.support import number_of, put
with Ring(slots=2) as ring, ring.reader() as reader:
    for number in range(12):
        if number == 4 and ctypes.CDLL(None).mlockall({flags}):
            sys.exit({NOT_PERMITTED})
        put(ring, number)
        assert number_of(reader.read(0)) == number
        with contextlib.suppress(TimeoutError):
            reader.read(0)  # With nothing to read, it prepares a mapping.
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], timeout=60)
    if done.returncode == NOT_PERMITTED:
        pytest.skip("mlockall is not permitted here")
    assert done.returncode == 0


def test_slots_beyond_a_processs_share_of_mappings_are_mapped_for_each_use(publish, monkeypatch):
    gc.collect()
    monkeypatch.setattr(table, "_MOST_KEPT_MAPPED", len(table._kept_mapped) + 20)
    before = open_rings()
    with Ring(slots=200, spec=SPEC) as ring, ring.reader() as one, ring.reader() as other:
        for first in (0, 200):
            wanted = list(range(first, first + 200))
            for number in wanted:
                publish(ring, number)
            for reader in (one, other):
                assert numbers(reader.read(0) for _ in wanted) == wanted
        assert open_rings() < before + 40


@contextlib.contextmanager
def own_files_in_place_of_all_descriptors(folder):
    """Checks afterwards that nothing has written to them, or closed them."""
    end = max(map(int, os.listdir("/proc/self/fd"))) + 1
    os.closerange(3, end)
    paths = [folder / str(number) for number in range(3, end)]
    files = {path: os.open(path, os.O_RDWR | os.O_CREAT) for path in paths}
    yield
    for path, fd in files.items():
        assert os.path.samestat(os.fstat(fd), path.stat()) and path.stat().st_size == 0


def run_in_fork(function):
    """Without multiprocessing, whose own descriptors would be closed too."""
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("used_before", [False, True])
def test_a_child_that_closes_its_descriptors_gets_errors_and_harms_nothing(
    name, tmp_path, publish, used_before
):
    def daemon():
        mine = ring.reader() if used_before else None
        if used_before:
            publish(ring, 0), mine.read(0), publish(ring, 1)
        with own_files_in_place_of_all_descriptors(tmp_path):
            calls = [lambda: publish(ring, -1), ring.reader, ring.finish, lambda: ring.readers]
            for call in calls + ([mine.read] * 2 if used_before else []):
                with pytest.raises(OSError, match=CLOSED):
                    call()
            if used_before:
                mine.close()
            ring.close()
            publish(Ring.attach(name), 2)

    with Ring(name, spec=SPEC) as ring, ring.reader() as reader:
        run_in_fork(daemon)
        ring.finish()
        assert numbers(reader) == ([0, 1, 2] if used_before else [2])


def test_closing_a_ring_whose_numbers_a_new_one_has_got_leaves_that_whole(name):
    def daemon():
        os.closerange(3, 1 << 16)
        old = Ring.attach(name)
        put(old, 0)
        os.closerange(3, 1 << 16)
        new = Ring.attach(name)
        put(new, 1)
        old.close()
        put(new, 2)
        assert number_of(new.reader().read(0)) == 0

    with Ring(name) as ring, ring.reader() as reader:
        run_in_fork(daemon)
        ring.finish()
        assert numbers(reader) == [0, 1, 2]


def test_a_creator_that_closes_its_descriptors_keeps_its_own_files(name, tmp_path):
    def daemon():
        ring = Ring(name)
        with own_files_in_place_of_all_descriptors(tmp_path):
            ring.close()

    run_in_fork(daemon)


def test_a_ring_closes_where_a_listening_socket_cannot_be_shut_down(name, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))

    monkeypatch.setattr(socket.socket, "shutdown", refuse)
    threads = threading.active_count()
    for _ in range(2):  # The name comes free.
        with Ring(name) as ring:
            Ring.attach(name).put(1)
            reader = ring.reader()
        assert list(reader) == [1] and threading.active_count() == threads

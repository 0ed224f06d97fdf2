"""Rings between processes: names, children, other users, and small machines."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shmring import Ring, RingError, RingLoader
from shmring._broadcast import table
from shmring._os import names
from tests.broadcast.support import SPEC, exit_code, number_of, numbers, process, put, write
from tests.support import Numbered, labels, wait_until

pytestmark = pytest.mark.light

ROOT, NOBODY = Path(__file__).parents[2], 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def write_numbers(ring, first, stop, step=1):
    with ring:
        for number in range(first, stop, step):
            (write if number % 2 else put)(ring, number)


def echo(ring, answers):
    answers.put(numbers(ring.reader()))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_reader_gets_every_writers_items_in_one_order(method):
    with (
        Ring(slots=3, spec=SPEC) as ring,
        Ring() as answers,
        process(echo, ring, answers, method=method),
        process(echo, ring, answers, method=method),
    ):
        wait_until(lambda: ring.readers == 2)
        with (
            process(write_numbers, ring, 0, 600, 2, method=method) as even,
            process(write_numbers, ring, 1, 600, 2, method=method) as odd,
        ):
            assert exit_code(even) == exit_code(odd) == 0
        ring.finish()
        orders = answers.reader()
        order = orders.read(30)
        assert orders.read(30) == order and len(order) == 600
    for first in (0, 1):
        assert [n for n in order if n % 2 == first] == list(range(first, 600, 2))


def test_a_pool_can_be_given_a_ring(name):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for ring in (Ring(name, spec=SPEC), Ring(spec=SPEC)):
            with ring:
                pool.apply(write_numbers, (ring, 0, 4))
                reader = ring.reader()
            assert numbers(reader) == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="Pass the ring"):
        pickle.dumps(reader)


def test_an_unrelated_program_waits_for_the_name_and_learns_the_spec(name):
    code = f"""
from tests.broadcast.support import *
from shmring import Ring
print(flush=True)
with Ring.attach({name!r}, timeout=30) as ring:
    assert (ring.spec, ring.slots, ring.overwrite) == (SPEC, 2, False)
    for number in range(20):
        write(ring, number)
    ring.finish()
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with Ring(name, slots=2, spec=SPEC) as ring:
            assert numbers(ring.reader()) == list(range(20))
    assert other.returncode == 0


def test_a_name_in_use_a_missing_ring_and_another_version_are_clear_errors(name, monkeypatch):
    with pytest.raises(FileNotFoundError, match="No ring is named"):
        Ring.attach(name, timeout=0.03)
    with Ring(name) as ring:
        with pytest.raises(FileExistsError, match="is in use"):
            Ring(name)
        Ring.attach(name).put(5)
        assert ring.reader().read() == 5
        monkeypatch.setattr(table, "VERSION", 2)
        with pytest.raises(RingError, match="version 1 of shmring's protocol"):
            Ring.attach(name)


@as_root
def test_another_user_gets_nothing_from_the_creator(name):
    address = names.address(name)

    def ask():
        os.setuid(NOBODY)
        with pytest.raises(FileNotFoundError):
            Ring.attach(name)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            assert socket.recv_fds(connection, 8, 1)[:2] == (b"", [])

    with Ring(name), process(ask) as other:
        assert exit_code(other) == 0


@as_root
def test_another_user_cannot_pose_as_the_creator(name):
    address = names.address(name)

    def pose():
        os.setuid(NOBODY)
        names.address = lambda _: address
        with Ring(name):
            time.sleep(60)

    with process(pose), pytest.raises(PermissionError, match=f"user {NOBODY}"):
        Ring.attach(name, timeout=30)


@pytest.mark.parametrize("overwrite", [False, True])
def test_when_the_creator_dies_all_get_an_error_though_its_fork_lives_on(name, overwrite):
    reading, writing = os.pipe()

    def create():
        ring = Ring(name, slots=4, overwrite=overwrite)
        put(ring, 0), put(ring, 1)
        if os.fork() == 0:
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)
        put(ring, 2)
        time.sleep(60)

    try:
        with process(create) as creator, Ring.attach(name, timeout=30) as ring:
            reader = ring.reader()
            assert numbers(reader.read(30) for _ in range(3)) == [0, 1, 2]
            creator.kill()
            with pytest.raises(RingError, match="creator died"):
                next(reader)
            with pytest.raises(RingError, match="creator died"):
                put(ring, 3)
            late = ring.reader()
            assert numbers(next(late) for _ in range(3)) == [0, 1, 2]
            Ring(name).close()  # The name is free again.
    finally:
        os.close(writing), os.close(reading)


def test_a_writer_that_waits_for_room_hears_of_the_creators_death(name):
    def create():
        with Ring(name, slots=1) as ring:
            ring.reader().read()
            os.kill(os.getpid(), signal.SIGKILL)

    with process(create), pytest.raises(RingError, match="creator died"):
        ring = Ring.attach(name, timeout=30)
        while True:
            ring.put(0)


def test_a_fork_keeps_its_parents_item_unchanged_but_not_its_reader():
    def check(held):
        go.reader().read(30)
        assert number_of(held) == 0
        with pytest.raises(RuntimeError, match="reader was started in another process"):
            reader.read()

    with Ring(slots=1, overwrite=True) as ring, Ring() as go, ring.reader() as reader:
        put(ring, 0)
        with process(check, reader.read()) as child:
            reader.close()
            for number in range(1, 10):
                put(ring, number)
            assert ring.readers == 0
            go.put(None)
            assert exit_code(child) == 0


def test_a_fork_within_a_write_block_cannot_change_the_item_and_keeps_no_memory(name):
    def scribble():
        go.reader().read(30)
        kept.pop()[:] = 9
        assert len(open_descriptors(ring)) == 1
        ring.close()

    def open_descriptors(ring):
        inode = os.fstat(ring._writer.protocol.table.file.fd).st_ino
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return [path for path in paths if os.path.exists(path) and os.stat(path).st_ino == inode]

    with Ring(name, spec=SPEC) as ring, Ring() as go, contextlib.ExitStack() as stack:
        with ring.write() as out:
            kept, out["number"] = [out["data"]], 1
            child = stack.enter_context(process(scribble))
            kept.pop()[:] = 1
        held = ring.reader().read()
        go.put(None)
        assert exit_code(child) == 0 and number_of(held) == 1


def test_a_loader_feeds_a_ring_whose_readers_its_workers_do_not_keep():
    with Ring(slots=16) as ring, ring.reader() as reader:
        with RingLoader(Numbered(), 4, num_workers=2) as loader:
            for batch in loader:
                ring.put(batch)
        ring.finish()
        assert labels(reader) == list(range(40))


@pytest.mark.parametrize("memfd", [True, False])
def test_a_small_dev_shm_is_enough_or_a_clear_error_and_a_kill_leaves_nothing(memfd):
    code = f"""
import os, numpy as np, shmring
from shmring._os import memory
if not {memfd}:
    memory._memfd = lambda: None
ring = shmring.Ring("small")
try:
    for number in range(8):
        ring.put(np.full(20 << 20, number, np.uint8))
except shmring.RingMemoryError:
    print("full")
print(ring.reader().read().sum(), flush=True)
os.kill(os.getpid(), 9)
"""
    script = 'mount -t tmpfs -o size=64m none /dev/shm || exit 77; "$1" -c "$2"; ls -A /dev/shm'
    command = ["unshare", "-rmn", "sh", "-c", script, "sh", sys.executable, code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 77 or done.stderr.startswith("unshare"):
        pytest.skip("mounting is not allowed here")
    assert done.stdout == ("0\n" if memfd else "full\n0\n"), done.stderr

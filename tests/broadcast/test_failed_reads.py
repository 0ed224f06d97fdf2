"""A read that fails or is interrupted loses no item, leaks nothing, and misleads no thread."""

import contextlib
import gc
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shmring import Ring
from shmring._broadcast.reader import _Reading
from shmring._broadcast.subscription import Subscription
from tests.broadcast.support import SPEC, WIDTH, exit_code, number_of, numbers, process, put, write
from tests.engine.support import descriptors
from tests.traps import Interrupt, Trap, interrupt

pytestmark = pytest.mark.light


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def no_descriptors():
    return limited(resource.RLIMIT_NOFILE, 0)


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("latest", [False, True])
def test_a_read_that_finds_no_descriptor_leaves_its_item(latest, transform):
    with Ring() as ring, ring.reader(latest, device_transform=transform) as reader:
        put(ring, 0)
        for _ in range(2):
            with pytest.raises(OSError, match="ulimit -n"), no_descriptors():
                reader.read(0)
        assert number_of(reader.read(0)) == 0 and reader.dropped == 0


@pytest.mark.parametrize("spare", [0.5, 1.5], ids=["to see it", "to lease or unpickle it"])
@pytest.mark.parametrize("make", [bytes, np.ones], ids=["bytes", "array"])
def test_a_read_that_finds_no_memory_leaves_its_item(make, spare):
    count = 128 << 20 if make is bytes else 16 << 20  # 128 MiB, far more than a heap keeps free.

    def read():
        with Ring() as ring, ring.reader() as reader:
            ring.put(make(count))
            with open("/proc/self/statm") as sizes:
                used = int(sizes.read().split()[0]) * resource.getpagesize()
            most = used + int(spare * (128 << 20))
            with pytest.raises((OSError, MemoryError)), limited(resource.RLIMIT_AS, most):
                reader.read(0)
            assert len(reader.read(0)) == count and reader.dropped == 0

    with process(read) as child:
        assert exit_code(child) == 0


class Unreadable:
    def __reduce__(self):
        return os.stat, ("",)


def test_an_item_that_can_never_be_read_takes_one_turn_and_is_counted():
    def transform(found):
        if found == "too large":
            raise MemoryError
        return found

    with Ring() as ring, ring.reader(device_transform=transform) as reader:
        for found in (Unreadable(), "too large", "fine"):
            ring.put(found)
        for error in (FileNotFoundError, MemoryError):
            with pytest.raises(error):
                reader.read(0)
        assert reader.read(0) == "fine" and reader.dropped == 2


@pytest.fixture
def leaks_nothing():
    """Meanwhile the collector is off, or a trap could strike in a finaliser, which drops it."""
    gc.collect()
    before = descriptors()
    gc.disable()
    yield
    gc.enable()
    gc.collect()
    assert descriptors() <= before


@pytest.mark.usefixtures("leaks_nothing")
@pytest.mark.parametrize("raised", [Interrupt, TimeoutError, ValueError])
def test_a_handlers_exception_anywhere_in_a_read_arrives_and_costs_nothing(on_signal, raised):
    def handler():
        raise raised("from the handler")

    def read_one(reader):
        found.append(reader.read(0))
        try:
            reader.read(0)  # It finds nothing, and prepares the next lease.
        except TimeoutError as error:
            if "handler" in str(error):
                raise

    on_signal(handler)
    trap, number = Trap(), 0
    with Ring(slots=1) as ring, ring.reader(device_transform=dict) as reader:
        while number < 20 or trap.sprung:
            put(ring, number := number + 1, timeout=0)
            found = []
            try:
                with trap:
                    read_one(reader)
            except raised:
                assert trap.sprung
            else:
                assert not trap.sprung
            assert numbers(found or [reader.read(0)]) == [number], trap.sprung
        assert reader.dropped == 0 and len(trap.tried) > 70


@pytest.mark.usefixtures("leaks_nothing")
def test_a_write_interrupted_anywhere_leaks_nothing_and_its_arrays_reach_no_item(on_signal):
    on_signal(interrupt)
    trap = Trap()
    with Ring(slots=1, spec=SPEC, overwrite=True) as ring:
        write(ring, 0)
        while not trap.tried or trap.sprung:
            kept = np.empty(1)
            with contextlib.suppress(Interrupt), trap, ring.write() as out:
                out["data"], out["number"] = np.full(WIDTH, 7), 7
                kept = out["data"]
            assert_cannot_reach(ring, kept, trap.sprung)
    assert len(trap.tried) > 60


def test_an_array_kept_from_a_write_that_finds_no_descriptor_reaches_no_item():
    with Ring(slots=1, spec=SPEC, overwrite=True) as ring, contextlib.ExitStack() as shortage:
        with pytest.raises(OSError, match="ulimit -n"), ring.write() as out:
            out["data"], out["number"] = np.full(WIDTH, 7), 7
            kept = out["data"]
            shortage.enter_context(no_descriptors())
        shortage.close()
        assert_cannot_reach(ring, kept)
        assert (kept[1:] == 7).all()


def assert_cannot_reach(ring, kept, note=None):
    with ring.reader(latest=True) as reader:
        for number in range(4):
            put(ring, number)
            kept[0] = -1
            assert (reader.read(0)["data"] == number).all(), note


def test_a_thread_gets_the_item_that_it_transformed(monkeypatch):
    def let_another_thread_read(*arguments, **options):
        answer = run(*arguments, **options)
        if threading.current_thread() is threading.main_thread():
            others.append(pool.submit(reader.read, 0).result())
        return answer

    others, run = [], _Reading.run
    monkeypatch.setattr(_Reading, "run", let_another_thread_read)
    with Ring() as ring, ThreadPoolExecutor(1) as pool:
        ring.put(0), ring.put(1)
        with ring.reader(device_transform=lambda number: (number, threading.get_ident())) as reader:
            assert reader.read(0) == (0, threading.get_ident())
        assert others == [(1, pool.submit(threading.get_ident).result())]


@pytest.mark.parametrize("transform", [None, int])
def test_an_interrupted_threads_item_waits_for_it_only_after_a_transform(
    transform, monkeypatch, on_signal
):
    on_signal(interrupt)
    with Ring() as ring, ring.reader(device_transform=transform) as reader:
        ring.put(0), ring.put(1)
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            patch.setattr(
                Subscription, "tell_writers", lambda _: signal.raise_signal(signal.SIGUSR1)
            )
            reader.read(0)
        with ThreadPoolExecutor(1) as pool:
            order = [pool.submit(reader.read, 0).result(), reader.read(0)]
        assert order == ([0, 1] if transform is None else [1, 0])

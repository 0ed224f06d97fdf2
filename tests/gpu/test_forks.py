"""Processes that are forked or killed while the driver holds a ring's pages."""

import multiprocessing
import os
import signal

import pytest

from shmring import RingLoader
from tests.output.scenarios import Rows, assert_rows

pytestmark = [
    pytest.mark.rest,
    pytest.mark.timeout(40),
    pytest.mark.parametrize("pinning", ["register", "stage"]),
]


@pytest.fixture
def make(backend, pinning, width):
    options = {"output": backend, "device": "cuda", "pinning": pinning, "start_method": "fork"}
    return lambda: RingLoader(Rows(48, width), 2, num_workers=1, prefetch=2, **options)


def take(epoch, count):
    return [next(epoch)[0] for _ in range(count)]


@pytest.mark.filterwarnings("ignore:.*A new worker takes over")
def test_killed_workers_replacement_writes_what_the_device_reads(make, pinning):
    others = set(multiprocessing.active_children())
    with make() as loader:
        epoch = iter(loader)
        results = take(epoch, 8)
        assert loader.stats().pinning == pinning
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGKILL)
        assert_rows(results + take(epoch, 16), 24)
        assert (loader.stats().restarts, loader.stats().pinning) == (1, pinning)


def test_workers_forked_after_registration_write_what_the_device_reads(make):
    with make() as loader:
        assert_rows(take(iter(loader), 8), 8)
        loader.restart()
        assert_rows([rows for rows, _ in loader], 24)


def test_second_loader_may_fork_run_and_close_in_the_first_ones_epoch(make, pinning):
    with make() as first:
        epoch = iter(first)
        ours, theirs = take(epoch, 8), []
        with make() as second:
            other_epoch = iter(second)
            for _ in range(8):
                theirs += take(other_epoch, 1)
                ours += take(epoch, 1)
            assert first.stats().pinning == second.stats().pinning == pinning
        assert_rows(ours + take(epoch, 8), 24)
    assert_rows(theirs, 8)


def test_second_loader_outlives_the_one_that_it_was_forked_beside(make):
    with make() as first:
        assert_rows(take(iter(first), 8), 8)
        with make() as second:
            epoch = iter(second)
            results = take(epoch, 4)
            first.close()
            assert_rows(results + take(epoch, 20), 24)

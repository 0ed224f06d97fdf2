"""After an exception or an interrupt, a loader goes on or says that it cannot, and closes."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shmring import Field, RingLoader, ShmringError, WorkerTimeoutError
from tests.engine.support import At, Noisy, alive, descriptors, fail, hang, indices, run
from tests.support import Computed, wait_until, worker_pids
from tests.traps import Interrupt, Trap, interrupt

# Python drops an exception that strikes while it finalises an object.
pytestmark = [
    pytest.mark.survival,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def test_forever_goes_on_after_a_samples_exception():
    with RingLoader(Noisy(8, At({2}, fail)), 2, num_workers=1, start_method="fork") as loader:
        stream = loader.forever()
        for _ in range(3):
            assert indices([next(stream)]) == [0, 1]
            with pytest.raises(ValueError, match="a bad sample"):
                next(stream)
            assert indices([next(stream), next(stream)]) == [4, 5, 6, 7]


def test_forever_goes_on_after_a_timeout():
    may_go = multiprocessing.RawValue("b")
    dataset = Noisy(4, At({2}, lambda: wait_until(lambda: may_go.value)))
    with RingLoader(dataset, 2, num_workers=1, timeout=1, start_method="fork") as loader:
        stream = loader.forever()
        next(stream)
        with pytest.raises(WorkerTimeoutError):
            next(stream)
        may_go.value = 1
        assert indices([next(stream), next(stream)]) == [2, 3, 0, 1]


def test_a_stuck_worker_is_replaced_whatever_is_called_after_its_timeout():
    dataset = Noisy(8, At({6}, hang, 1))
    with RingLoader(dataset, 2, num_workers=1, timeout=1, start_method="fork") as loader:
        superseded = iter(loader)
        with pytest.raises(WorkerTimeoutError):
            list(loader)
        with pytest.raises(ShmringError, match="was ended by a later iter"):
            next(superseded)
        assert indices(loader) == list(range(8))


def test_threads_that_share_forever_go_on_after_a_timeout_at_its_first_batch():
    may_go = multiprocessing.RawValue("b")
    dataset = Noisy(4, At({0}, lambda: wait_until(lambda: may_go.value)))
    with RingLoader(dataset, 2, num_workers=1, timeout=0.5, start_method="fork") as loader:
        stream = loader.forever()
        with ThreadPoolExecutor(2) as pool:
            waits = [pool.submit(next, stream) for _ in range(2)]
        assert [type(wait.exception()) for wait in waits] == [WorkerTimeoutError] * 2
        may_go.value = 1
        assert indices([next(stream)]) == [0, 1]


def test_forever_is_never_ended_or_shortened_by_an_interrupt(on_signal):
    on_signal(interrupt)
    trap = Trap()
    with RingLoader(Computed(2, int), num_workers=1, start_method="fork") as loader:
        while True:
            loader.set_epoch(0)
            stream, held = loader.forever(), []
            try:
                with trap:
                    while len(held) < 5:
                        held.append(next(stream))
            except Interrupt:
                try:
                    while len(held) < 5:
                        held.append(next(stream))
                except ShmringError as error:
                    assert "interrupted" in str(error), trap.sprung
            assert [batch.item() for batch in held] == [0, 1, 0, 1, 0][: len(held)], trap.sprung
            if not trap.sprung:
                break
    assert len(trap.tried) > 100


def test_a_close_that_is_interrupted_anywhere_can_be_finished(on_signal):
    on_signal(interrupt)
    trap, before, tracebacks = Trap(), descriptors(), []
    while True:
        loader = RingLoader(Noisy(8), 4, num_workers=1, start_method="fork")
        next(iter(loader))
        pids = worker_pids(loader)
        try:
            with trap:
                loader.close()
        except Interrupt as error:
            tracebacks.append(error)  # As a notebook keeps them.
        loader.close()
        assert not any(map(alive, pids)), trap.sprung
        if not trap.sprung:
            break
    del tracebacks, loader
    assert len(trap.tried) > 50 and descriptors() <= before


@pytest.mark.parametrize("raised", [Interrupt, TimeoutError])
def test_a_row_thread_left_by_an_interrupt_never_writes_to_a_later_batch(on_signal, raised):
    may_go, written = threading.Event(), threading.Event()

    class Stalls:
        spec, stalled = (Field((20_000,), "int32"),), False

        def __len__(self):
            return 40

        def fill(self, index, out, rng):
            if late := index == 1 and not self.stalled:
                self.stalled = True
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                may_go.wait(30)
            out[0][...] = -1 if late else index
            if late:
                written.set()

    def handler():
        raise raised

    on_signal(handler)
    with RingLoader(Stalls(), 4, num_workers=0, threads_per_worker=4) as loader:
        epoch = iter(loader)
        with pytest.raises(raised):
            next(epoch)
        held = [next(epoch)[0] for _ in range(3)]
        may_go.set()
        assert written.wait(30)
    first = 0 if raised is Interrupt else 4  # An ordinary exception takes its batch's place.
    assert [row.min() for batch in held for row in batch] == list(range(first, first + 12))


def test_stats_is_safe_on_a_thread_while_the_program_forks():
    done, seen = threading.Event(), []

    def monitor():
        try:
            while not done.is_set():
                loader.stats()
        except Exception as error:
            seen.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with RingLoader(Noisy(400), 2, num_workers=1) as loader:
        (thread := threading.Thread(target=monitor)).start()
        try:
            for _ in loader:
                os.waitpid(os.fork() or os._exit(0), 0)
        finally:
            done.set()
            thread.join()
            sys.setswitchinterval(interval)
    assert seen == []


def test_closing_imports_nothing_since_a_finalizer_may_do_it_within_an_import(tmp_path):
    main = """
        loader = RingLoader(range(8), 2, num_workers=1)
        list(loader)
        before = set(sys.modules)
        loader.close()
        say(set(sys.modules) - before)
    """
    assert run(tmp_path, main) == ["set()"]

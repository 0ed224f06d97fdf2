import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import warnings

import pytest

from shmring import RingLoader, WorkerDiedError
from tests.engine.support import (
    START_METHODS,
    At,
    Noisy,
    NoisyFill,
    Stream,
    alive,
    die,
    digests,
    hang,
    indices,
    run,
)
from tests.support import wait_until, worker_pids

pytestmark = pytest.mark.survival

KINDS = pytest.mark.parametrize("kind", [Noisy, NoisyFill])
QUIET = pytest.mark.filterwarnings("ignore:Worker .* takes over")


def segfault(depth=80):
    """From deep down, so that the stack dump is long."""
    if depth:
        segfault(depth - 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exit_beside_a_thread():
    threading.Thread(target=hang, daemon=False).start()
    sys.exit(3)


def loader_of(dataset, **options):
    defaults = {"shuffle": True, "seed": 1, "num_workers": 2, "start_method": "fork"}
    return RingLoader(dataset, 4, **{**defaults, **options})


def undisturbed(dataset, epochs=1):
    with loader_of(dataset, num_workers=0) as loader:
        return [found for _ in range(epochs) for found in digests(loader)]


@KINDS
@pytest.mark.parametrize(
    ("act", "words"),
    [
        (die, "killed by SIGKILL"),
        (segfault, "killed by SIGSEGV"),
        (lambda: os._exit(0), "exited with code 0"),
        (exit_beside_a_thread, "exited with code 3"),
    ],
)
def test_epoch_with_a_death_is_identical_to_one_without(kind, act, words):
    # With few in flight, the next epoch's sample 7 cannot be the one to die.
    with loader_of(kind(24, At({7}, act, 1)), prefetch=2) as loader:
        with pytest.warns(RuntimeWarning, match=f"{words} on sample 7"):
            assert digests(loader) == undisturbed(kind())
        assert loader.stats().restarts == 1


@QUIET
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_killed_from_outside_are_replaced(method):
    with loader_of(NoisyFill(80), start_method=method) as loader:
        epoch = iter(loader)
        found = digests([next(epoch)])
        for pid in worker_pids(loader):
            os.kill(pid, signal.SIGKILL)
        assert found + digests(epoch) == undisturbed(NoisyFill(80))
        assert loader.stats().restarts == 2


@QUIET
def test_death_among_threads_is_redone():
    with loader_of(NoisyFill(24, At({7}, die, 1)), threads_per_worker=2) as loader:
        assert digests(loader) == undisturbed(NoisyFill())


@QUIET
@KINDS
@pytest.mark.parametrize("limit", [1, 3])
def test_sample_that_always_kills_is_named_with_its_signal(kind, limit):
    mishap = At({9}, segfault, 100)
    with loader_of(
        kind(24, mishap), sampler=range(24), shuffle=False, max_restarts=limit
    ) as loader:
        epoch = iter(loader)
        assert indices([next(epoch), next(epoch)]) == list(range(8))
        with pytest.raises(WorkerDiedError, match=r"(?s)SIGSEGV on sample 9\b.*in segfault"):
            next(epoch)
        assert indices(epoch) == list(range(12, 24))
    assert 100 - mishap.left.value == limit + 1


@QUIET
def test_max_restarts_does_not_bound_the_life_of_the_run():
    mishap = At({7}, die, 0)
    with loader_of(Noisy(24, mishap), sampler=range(24), shuffle=False, max_restarts=1) as loader:
        for _ in range(6):
            mishap.left.value = 1
            assert indices(loader) == list(range(24))
        assert loader.stats().restarts == 6


@pytest.mark.parametrize(("kind", "options"), [(Stream, {}), (Noisy, {"max_restarts": 0})])
def test_death_that_cannot_be_redone_is_an_error_and_the_next_epoch_is_whole(kind, options):
    with loader_of(kind(24, At({9}, die, 1)), shuffle=False, num_workers=1, **options) as loader:
        with pytest.raises(WorkerDiedError, match=r"SIGKILL on (item|sample) 9"):
            list(loader)
        assert indices(loader) == list(range(24))


def test_death_is_noticed_at_the_next_batch_of_a_slow_consumer():
    with loader_of(Noisy(400), prefetch=30, max_restarts=0) as loader:
        epoch = iter(loader)
        next(epoch)
        os.kill(pid := worker_pids(loader)[0], signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        time.sleep(0.3)  # The step.
        with pytest.raises(WorkerDiedError):
            next(epoch)


@QUIET
def test_death_is_noticed_while_the_workers_own_child_lives():
    read, write = os.pipe()

    def leave_a_child():
        if not os.fork():
            os.close(write)
            os.read(read, 1)
            os._exit(0)
        die()

    try:
        with loader_of(Noisy(24, At({7}, leave_a_child, 1))) as loader:
            assert digests(loader) == undisturbed(Noisy())
    finally:
        os.close(read)
        os.close(write)


@QUIET
def test_worker_that_always_dies_at_its_start_is_an_error():
    loader = loader_of(Noisy(), worker_init_fn=lambda _: die())
    with loader, pytest.raises(WorkerDiedError, match="before its first batch"):
        list(loader)


@pytest.mark.parametrize("pidfd", [True, False])
def test_deaths_are_mended_with_sigchld_ignored(tmp_path, pidfd):
    lines = run(
        tmp_path,
        f"""
        import warnings
        if not {pidfd}:
            from shmring._os import processes
            processes._PIDFD_OPEN = -1
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        dataset = Noisy(24, At({{7}}, die, 1))
        before = descriptors()
        with warnings.catch_warnings(record=True) as caught:
            # With few in flight, the next epoch's sample 7 cannot be the one to die.
            options = dict(num_workers=2, prefetch=2, start_method="fork")
            with RingLoader(dataset, 4, **options) as loader:
                say(indices(loader) == list(range(24)), *(w.message for w in caught))
        say(descriptors() - before, multiprocessing.active_children())
        """,
    )
    assert lines[0].startswith("True") and "SIGCHLD) on sample 7" in lines[0]
    assert lines[1] == "0 []"


def test_workers_outlive_their_fork_server(tmp_path):
    assert run(
        tmp_path,
        """
        from multiprocessing import forkserver
        with RingLoader(Noisy(), 4, num_workers=2, start_method="forkserver") as loader:
            list(loader)
            pids = worker_pids(loader)
            os.kill(forkserver._forkserver._forkserver_pid, signal.SIGKILL)
            whole = [indices(loader) == list(range(24)) for _ in range(20)]
            say(all(whole), loader.stats().restarts)
        say(any(map(alive, pids)))
        """,
    ) == ["True 0", "False"]


class Fuse:
    """Kills one worker at the `step`th new line of the hand-over that the workers reach."""

    FILES = ("worker.py", "runner.py", "rows.py", "channel.py", "segment.py", "writer.py")

    def __init__(self, step):
        self.step, self.seen = step, set()
        self.blown = multiprocessing.RawValue("b", 0)

    def __call__(self, worker):
        if worker == 0 and not self.blown.value:
            frame = sys._getframe()
            while (frame := frame.f_back).f_code.co_name != "main":
                frame.f_trace = self.trace
            sys.settrace(self.trace)

    def trace(self, frame, event, _):
        path = frame.f_code.co_filename
        if "shmring" not in path or not path.endswith(self.FILES):
            return None
        if event == "line":
            self.seen.add((path, frame.f_lineno))
            if len(self.seen) == self.step:
                self.blown.value = 1
                die()
        return self.trace


@KINDS
def test_kill_at_each_step_of_the_hand_over_changes_nothing(kind):
    expected, step = undisturbed(kind(12)), 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Worker .* takes over")
        while True:
            fuse = Fuse(step := step + 1)
            with loader_of(kind(12), worker_init_fn=fuse, prefetch=2) as loader:
                assert digests(loader) == expected, step
            if not fuse.blown.value:
                break
    assert step > 80

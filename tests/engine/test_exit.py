import os
import signal
import threading

import pytest

from shmring import RingLoader
from shmring._os.processes import ChildProcess
from tests.engine.support import (
    START_METHODS,
    At,
    Consumer,
    Noisy,
    alive,
    descriptors,
    hang,
    run,
    shm_names,
)
from tests.support import wait_until, worker_pids

pytestmark = pytest.mark.survival

METHODS = pytest.mark.parametrize("method", START_METHODS)


@METHODS
def test_workers_end_with_a_killed_consumer_even_while_holding_the_gil(tmp_path, method):
    top = """
        def spin(index):
            if index == 9:
                say("stuck")
                sum(range(10**15))
    """
    main = f"""
        loader = RingLoader(Noisy(12, spin), 4, sampler=range(12), num_workers=2,
                            start_method="{method}")
        epoch = iter(loader)
        held = next(epoch), next(epoch)
        say(*worker_pids(loader))
        hang()
    """
    before = shm_names()
    with Consumer(tmp_path, main, top) as consumer:
        pids = min(consumer.line(), consumer.line()).split()
        os.kill(consumer.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, pids)), 2)
        assert consumer.finish(-signal.SIGKILL) == []
    wait_until(lambda: shm_names() <= before, 5)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize("moment", ["pickling", "started"])
def test_consumer_killed_during_a_start_leaves_no_name(tmp_path, method, moment):
    main = f"""
        class Fatal(Noisy):
            def __reduce__(self):
                die()
        dataset = Fatal() if "{moment}" == "pickling" else Noisy()
        with RingLoader(dataset, 4, num_workers=2, start_method="{method}"):
            die()
    """
    before = shm_names()
    with Consumer(tmp_path, main) as consumer:
        consumer.finish(-signal.SIGKILL)
    wait_until(lambda: shm_names() <= before, 5)


@METHODS
def test_exit_with_loaders_open_and_batches_alive_is_silent(tmp_path, method):
    main = f"""
        import atexit
        atexit.register(lambda: say(indices(held)))
        options = dict(num_workers=1, start_method="{method}")
        idle, stuck = RingLoader(Noisy(8), 4, **options), RingLoader(Noisy(8, sixth), 4, **options)
        held = [*idle, next(iter(stuck))]
        say(*worker_pids(idle), *worker_pids(stuck))
    """
    pids, held = run(tmp_path, main, top="def sixth(index): index == 6 and hang()")
    assert held == str([*range(8), *range(4)])
    assert not any(map(alive, pids.split()))


def test_exit_is_silent_with_a_ring_that_outlives_our_modules(tmp_path):
    # Python empties the modules that are still held, starting with the last to be imported.
    main = "np.kept, sys.kept = Ring(), list(sys.modules.values())"
    assert run(tmp_path, main) == []


def test_exit_is_silent_while_a_daemon_thread_waits_for_a_batch(tmp_path):
    main = """
        loader = RingLoader(Noisy(8, lambda index: hang()), 4, num_workers=1, start_method="fork")
        threading.Thread(target=list, args=(iter(loader),), daemon=True).start()
        while loader._engine._state != "waiting":
            time.sleep(0.001)
    """
    assert run(tmp_path, main) == []


def test_close_has_one_deadline_for_all_stuck_workers(monkeypatch):
    deadlines, end = [], ChildProcess.end
    monkeypatch.setattr(ChildProcess, "end", lambda self, at: (deadlines.append(at), end(self, at)))
    loader = RingLoader(Noisy(8, At(range(8), hang)), num_workers=4, start_method="fork")
    iter(loader)
    pids = worker_pids(loader)
    os.kill(pids[0], signal.SIGSTOP)
    loader.close()
    assert len(set(deadlines) - {0.0}) == 1
    assert len(pids) == 4 and not any(map(alive, pids))


@pytest.mark.parametrize("ending", ["sys.exit()", "loader.close(); sys.exit()", "os._exit(0)"])
def test_forked_child_never_cleans_up_its_parents_ring(tmp_path, ending):
    main = f"""
        with RingLoader(Noisy(), 4, num_workers=2) as loader:
            epoch = iter(loader)
            held = [next(epoch)]
            if not (child := os.fork()):
                try:
                    next(epoch)
                except ShmringError as error:
                    say("another process" in str(error), indices(held))
                {ending}
            say(os.waitpid(child, 0)[1])
            say(indices([*held, *epoch]) == indices(loader) == list(range(24)))
            say(loader.stats().restarts)
    """
    assert run(tmp_path, main) == ["True [0, 1, 2, 3]", "0", "True", "0"]


def test_forked_child_keeps_its_batch_but_not_the_workers(tmp_path):
    main = """
        loader = RingLoader(Noisy(), 4, num_workers=2)
        batch = next(iter(loader))
        if not os.fork():
            sys.stdin.read()
            say(indices([batch]))
            sys.exit()
        del batch
        for _ in range(3):
            indices(loader)
        say(*worker_pids(loader))
        die()
    """
    with Consumer(tmp_path, main) as consumer:
        pids = consumer.line().split()
        wait_until(lambda: not any(map(alive, pids)), 2)
        assert consumer.finish(-signal.SIGKILL) == ["[0, 1, 2, 3]"]


def test_workers_outlive_the_thread_that_started_them():
    with RingLoader(Noisy(), 4, num_workers=1) as loader:
        loader.restart()
        thread = threading.Thread(target=list, args=(loader,))
        thread.start()
        thread.join()
        assert len(list(loader)) == 6 and loader.stats().restarts == 0


def test_start_without_descriptors_is_an_error_that_leaks_none(tmp_path):
    main = """
        import gc, resource
        list(RingLoader(Noisy(8), 4, num_workers=1, start_method="fork"))
        before, failures = descriptors(), 0
        for room in range(60, 2, -1):
            resource.setrlimit(resource.RLIMIT_NOFILE, (before + room, before + room))
            try:
                with RingLoader(Noisy(8), 4, num_workers=1, start_method="fork") as loader:
                    failures = 0
            except (OSError, ShmringError):
                failures += 1
            gc.collect()
        say(failures > 0, descriptors() - before <= 4, multiprocessing.active_children())
    """
    with Consumer(tmp_path, main) as consumer:
        assert consumer.line() == "True True []"


def test_opening_and_closing_leaves_no_descriptor_or_thread():
    def cycle():
        with RingLoader(Noisy(8), 4, num_workers=2, start_method="fork") as loader:
            next(iter(loader))

    cycle()
    before = descriptors(), threading.active_count()
    for _ in range(10):
        cycle()
    assert descriptors() <= before[0] and threading.active_count() <= before[1]

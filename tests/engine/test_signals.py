import json
import multiprocessing
import os
import signal
import threading

import pytest

from shmring import RingLoader, ShmringError
from tests.engine.support import (
    START_METHODS,
    At,
    Consumer,
    Noisy,
    Stream,
    alive,
    descriptors,
    digest,
    digests,
    hang,
    indices,
    run,
)
from tests.support import wait_until, worker_pids
from tests.traps import Interrupt, Trap, interrupt

pytestmark = pytest.mark.survival

METHODS = pytest.mark.parametrize("method", START_METHODS)

STUCK_ONCE = """
def stuck_once(index):
    if index == 9 and not os.path.exists("stuck"):
        open("stuck", "w").close()
        say("stuck")
        hang()
"""

INTERRUPTED = """
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = RingLoader(Noisy(24, stuck_once), 4, num_workers={workers}, start_method="{method}")
try:
    list(loader)
except KeyboardInterrupt:
    say("interrupted")
open("stuck", "w").close()
say(indices(loader) == list(range(24)), loader.stats().restarts)
"""


@METHODS
def test_ctrl_c_is_one_silent_interrupt_and_the_loader_goes_on(tmp_path, method):
    with Consumer(tmp_path, INTERRUPTED.format(method=method, workers=2), STUCK_ONCE) as consumer:
        assert consumer.line() == "stuck"
        os.killpg(consumer.pid, signal.SIGINT)
        assert consumer.finish() == ["interrupted", "True 0"]


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_ctrl_c_is_silent_while_a_worker_imports_the_script(tmp_path, method):
    top = STUCK_ONCE + 'if __name__ != "__main__" and multiprocessing.current_process().name'
    top += '.startswith("shmring"):\n    stuck_once(9)\n'
    with Consumer(tmp_path, INTERRUPTED.format(method=method, workers=1), top) as consumer:
        assert consumer.line() == "stuck"
        os.killpg(consumer.pid, signal.SIGINT)
        assert consumer.finish() == ["interrupted", "True 0"]


def test_ctrl_c_at_the_moment_of_a_fork_is_neither_lost_nor_doubled(tmp_path):
    main = """
threading.Thread(target=hang, daemon=True).start()  # It takes the signal, whatever our mask.
def once(fired=[]):
    if not fired:
        fired.append(os.killpg(0, signal.SIGINT))
        time.sleep(0.05)
os.register_at_fork(after_in_parent=once)
"""
    main += INTERRUPTED.format(method="fork", workers=2)
    assert run(tmp_path, main, top="stuck_once = nothing") == ["interrupted", "True 0"]


@METHODS
def test_sigterm_handler_saves_and_exits_while_the_consumer_waits(tmp_path, method):
    main = f"""
        import json
        loader = RingLoader(Noisy(24, stuck_once), 4, num_workers=2, start_method="{method}")
        def save(*_):
            say(json.dumps(loader.state_dict()))
            sys.exit(7)
        signal.signal(signal.SIGTERM, save)
        for number, batch in enumerate(loader):
            if number == 1:
                say("waiting")
    """
    with Consumer(tmp_path, main, STUCK_ONCE) as consumer:
        assert {consumer.line(), consumer.line()} == {"stuck", "waiting"}
        os.killpg(consumer.pid, signal.SIGTERM)
        (saved,) = consumer.finish(7)
    with RingLoader(Noisy(), 4, num_workers=0) as loader:
        loader.load_state_dict(json.loads(saved))
        assert indices(loader) == list(range(8, 24))


def test_harmless_signals_are_invisible(tmp_path):
    main = """
        calls = []
        signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
        def pester(index):
            for number in (signal.SIGUSR1, signal.SIGWINCH, signal.SIGCHLD, signal.SIGCONT):
                os.killpg(0, number)
            time.sleep(0.001)
        with RingLoader(Noisy(100, pester), 4, num_workers=2, timeout=30) as loader:
            say(indices(loader) == list(range(100)), bool(calls), loader.stats().restarts)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    """
    assert run(tmp_path, main) == ["True True 0"]


# Python drops an exception that strikes while it finalises a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_anywhere_in_the_books_never_gives_a_wrong_batch(on_signal):
    on_signal(interrupt)
    trap, children = Trap(), multiprocessing.active_children()
    with RingLoader(Noisy(8), 4, seed=0, num_workers=1, start_method="fork") as loader:
        expected = digests(loader)
        while True:
            loader.set_epoch(0)
            held, epoch = [], None
            try:
                with trap:
                    for batch in (epoch := iter(loader)):
                        held.append(batch)
            except Interrupt:
                state = loader.state_dict()
                assert (state["epoch"], state["batches"]) in [(0, len(held)), (1, 0)], trap.sprung
                try:
                    for batch in epoch or ():
                        held.append(batch)
                except ShmringError:
                    pass
                else:
                    assert epoch is None or len(held) == 2, trap.sprung
            loader.set_epoch(0)
            assert digests(loader) == expected, trap.sprung
            assert [digest(batch) for batch in held] == expected[: len(held)], trap.sprung
            if not trap.sprung:
                break
    assert len(trap.tried) > 100
    assert multiprocessing.active_children() == children


def test_close_from_a_signal_handler_is_safe_anywhere(on_signal):
    trap, before = Trap(), descriptors()
    on_signal(lambda: loader.close())
    while True:
        loader, held = RingLoader(Noisy(8), 4, num_workers=1, start_method="fork"), []
        try:
            with trap:
                held.extend(loader)
        except ShmringError as error:
            assert "closed" in str(error), trap.sprung
        if not trap.sprung:
            break
        assert not worker_pids(loader), trap.sprung
        assert indices(held) == list(range(4 * len(held))), trap.sprung
    loader.close()
    held = loader = None
    assert len(trap.tried) > 100
    assert descriptors() <= before


def test_close_from_another_thread_ends_the_wait():
    mishap = At({0}, hang, 1)
    loader = RingLoader(Noisy(8, mishap), 4, num_workers=1, start_method="fork")
    epoch, pids = iter(loader), worker_pids(loader)
    wait_until(lambda: not mishap.left.value)
    closer = threading.Thread(
        target=lambda: (wait_until(lambda: loader._engine._state == "waiting"), loader.close())
    )
    closer.start()
    with pytest.raises(ShmringError, match="closed"):
        next(epoch)
    closer.join()
    assert not any(map(alive, pids))


def test_interrupted_generator_in_the_consumer_does_not_pass_for_a_short_epoch():
    with RingLoader(Stream(24, At({5}, interrupt, 1)), 4, num_workers=0) as loader:
        epoch = iter(loader)
        with pytest.raises(Interrupt):
            list(epoch)
        with pytest.raises(ShmringError, match="interrupted"):
            next(epoch)
        assert indices(loader) == list(range(24))


def test_handler_set_by_a_c_library_is_left_in_place(tmp_path):
    main = """
        import faulthandler
        signal.signal(signal.SIGUSR1, lambda *_: say("the overridden handler"))
        with open("dump", "w") as file:
            faulthandler.register(signal.SIGUSR1, file)
            with RingLoader(Noisy(8), 4, num_workers=1) as loader:
                list(loader)
            signal.raise_signal(signal.SIGUSR1)
        say(os.path.getsize("dump") > 0)
    """
    assert run(tmp_path, main) == ["True"]

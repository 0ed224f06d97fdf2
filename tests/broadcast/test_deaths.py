"""A writer and a reader are killed, stopped or interrupted at each line that they run."""

import contextlib
import itertools
import linecache
import os
import signal
import sys

import pytest

from shmring import Ring, RingError
from shmring._broadcast import protocol
from shmring._os.shared_semaphore import SharedSemaphore
from tests.broadcast.support import SPEC, exit_code, number_of, numbers, process, put, slots_made
from tests.traps import may_run_handler

pytestmark = pytest.mark.survival

TRACED = ("shmring/_broadcast/", "shmring/_os/locks", "shmring/_os/shared_sem", "shmring/_output/")


@pytest.fixture(autouse=True)
def short_sleeps(monkeypatch):
    monkeypatch.setattr(protocol, "CHECK_SECONDS", 0.002)


@contextlib.contextmanager
def at_line(count, action):
    """Call `action` before the ring's `count`-th line from now."""
    lines = itertools.count()

    def trace(frame, event, _):
        # A `with` line recurs just before `__exit__`, where CPython runs no signal handler.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip()
        is_with_line = action is interrupt and source.startswith("with ")
        if event == "line" and not is_with_line and next(lines) == count:
            action()
        return trace if any(part in frame.f_code.co_filename for part in TRACED) else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def all_there_is(reader):
    found = []
    with contextlib.suppress(TimeoutError):
        while True:
            found.append(number_of(reader.read(timeout=0)))
    return found


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_writer_killed_at_any_line_publishes_all_or_nothing(publish, overwrite):
    def publish_or_die(line):
        with at_line(line, die):
            publish(ring, line)

    outcomes = set()
    with Ring(slots=2, spec=SPEC, overwrite=overwrite) as ring, ring.reader() as reader:
        for line in itertools.count():
            with process(publish_or_die, line) as child:
                code = exit_code(child)
            publish(ring, -1, timeout=5)
            found = all_there_is(reader)
            assert found in ([-1], [line, -1]) and reader.dropped == 0
            outcomes.add((code, len(found)))
            if code == 0:
                break
        assert outcomes == {(-9, 1), (-9, 2), (0, 2)} and line > 80 and slots_made(ring) <= 5


@pytest.mark.parametrize("latest", [False, True])
def test_a_reader_killed_at_any_line_stalls_nobody_and_its_slots_come_back(latest):
    def read_or_die(line):
        with at_line(line, die), ring.reader(latest) as mine:
            held = [mine.read()]
            with contextlib.suppress(TimeoutError):
                held.append(mine.read(timeout=0))

    count = itertools.count()
    with Ring(slots=2) as ring, ring.reader() as reader:
        for line in itertools.count():
            for number in itertools.islice(count, 3):
                put(ring, number, timeout=5)
                assert number_of(reader.read(timeout=5)) == number
            with process(read_or_die, line) as child:
                if (code := exit_code(child)) == 0:
                    break
            assert code == -9
        assert line > 80 and slots_made(ring) == 3 and ring.readers == 1


def test_a_creator_killed_at_any_line_leaves_an_end_or_an_error(name):
    def create(line):
        with Ring(name) as ring:
            put(ring, 0)
            ring.reader(latest=True).read(), go.reader(latest=True).read()
            with at_line(line, die):
                ring.close()

    outcomes = set()
    for line in itertools.count():
        with Ring() as go, process(create, line) as child, Ring.attach(name, 30) as ring:
            reader = ring.reader()
            go.put(None)
            assert number_of(reader.read(30)) == 0
            with pytest.raises(RingError) as caught:
                reader.read(30)
            outcomes.add(str(caught.value)[:18])
            if exit_code(child) == 0:
                break
    assert outcomes == {"The ring is finish", "The ring's creator"}


def test_a_dead_reader_is_noticed_though_no_sleep_times_out(monkeypatch):
    def read_and_die():
        with ring.reader():
            die()

    with Ring(slots=1) as ring, ring.reader() as reader:
        with process(read_and_die) as child:
            assert exit_code(child) == -9
        ring.put(0), reader.read()
        monkeypatch.setattr(SharedSemaphore, "sleep", lambda *_: True)
        ring.put(1)
        assert reader.read() == 1


def test_healthy_writers_never_time_out_on_each_other():
    def put_many():
        for number in range(3000):
            ring.put(number, timeout=0)

    with Ring(overwrite=True) as ring, process(put_many) as child:
        put_many()
        assert exit_code(child) == 0


def test_a_writer_stopped_at_any_line_outlasts_nobodys_timeout(monkeypatch):
    monkeypatch.setattr(protocol, "_LEAST_PATIENCE", 0)

    def put_or_stop(line):
        with at_line(line, lambda: os.kill(os.getpid(), signal.SIGSTOP)):
            put(ring, line)

    timeouts = 0
    with Ring(slots=2) as ring, ring.reader() as reader:
        for line in itertools.count():
            with process(put_or_stop, line) as child:
                state = os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                if state.si_code == os.CLD_EXITED:
                    break
                wanted = [line]
                try:
                    put(ring, -1, timeout=0.01)
                    wanted.append(-1)
                except TimeoutError:
                    timeouts += 1
                found = all_there_is(reader)
                os.kill(child.pid, signal.SIGCONT)
                assert exit_code(child) == 0
            assert sorted(found + all_there_is(reader)) == sorted(wanted)
    assert 0 < timeouts < line / 3


def test_a_write_interrupted_at_any_line_publishes_all_or_nothing(publish):
    caught = []  # As in a notebook, each traceback keeps its frames.
    with Ring(slots=2, spec=SPEC) as ring, ring.reader() as reader:
        for line in itertools.count():
            try:
                with at_line(line, interrupt):
                    publish(ring, line)
                break
            except KeyboardInterrupt as error:
                caught.append(error)
            publish(ring, -1, timeout=5)
            assert all_there_is(reader) in ([-1], [line, -1])
        assert line > 60


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In a `__del__`.
def test_a_read_interrupted_at_any_call_loses_and_repeats_nothing():
    def read_until_call(count):
        calls = itertools.count()

        def profile(frame, event, function):
            if may_run_handler(event, function) and next(calls) == count:
                sys.setprofile(None)
                raise KeyboardInterrupt

        sys.setprofile(profile)
        found = reader.read()
        keep.append(found)

    with Ring(slots=2) as ring, ring.reader() as reader:
        for count in range(150):
            put(ring, 2 * count, timeout=0), put(ring, 2 * count + 1, timeout=0)
            keep = []
            with contextlib.suppress(KeyboardInterrupt):
                read_until_call(count)
                sys.setprofile(None)
            assert numbers(keep) + all_there_is(reader) == [2 * count, 2 * count + 1]
        assert keep and reader.dropped == 0 and slots_made(ring) <= 10


def test_a_handler_may_finish_or_put_at_any_line_without_a_hang():
    def handler():
        try:
            put(ring, 1)
            wanted.append(1)
        except RingError as error:
            assert "signal handler" in str(error)
        ring.finish()

    for line in itertools.count():
        with Ring() as ring, ring.reader() as reader:
            wanted = []
            with contextlib.suppress(EOFError), at_line(line, handler):
                put(ring, 0)
                wanted.append(0)
            if not ring._writer.protocol.has_ended_before(99):
                break
            assert sorted(numbers(reader)) == sorted(wanted)
    assert line > 60


@pytest.mark.parametrize("call", ["read", "put"])
def test_a_handlers_exception_ends_a_wait(call, monkeypatch):
    monkeypatch.setattr(protocol, "CHECK_SECONDS", 60)

    def wait():
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        with Ring(slots=1) as ring, ring.reader() as reader:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                reader.read() if call == "read" else ring.put(0)

    with process(wait) as child:
        assert exit_code(child) == 7

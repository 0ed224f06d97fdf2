import os
import signal
import sys
import threading
import warnings

import pytest

from shmring import BatchError, ShmringError, WorkerDiedError
from shmring._engine.engine import Engine
from shmring._os import signals
from tests.engine.support import alive
from tests.pipeline.stages import Watched, checked, double, doubled, fill, frame, make
from tests.support import wait_until, worker_pids

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:Worker .* takes over")]


def sharing_a_batch(pipe, item):
    """The outcome of `item`'s request. Those around it in the batch must succeed."""
    before, own, after = pipe.submit([1]), pipe.submit([2, item]), pipe.submit([3])
    assert (before.result(), after.result()) == ([2], [6])
    assert pipe.submit(range(8)).result() == doubled(range(8))
    return own


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_item_fails_its_own_request_and_is_named(workers, pad):
    with make(max_wait=60, num_workers=workers, pad=pad) as pipe:
        with pytest.raises(KeyError, match=r"item 1 of the request \('bad'\)") as raised:
            sharing_a_batch(pipe, "bad").result()
        assert "in fill" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("misdeed", "error", "words"),
    [
        (lambda out: None, BatchError, "was not written"),
        (lambda out: (fill(1, out), threading.Lock()), BatchError, "context"),
        (lambda out: sys.exit(3), ShmringError, "SystemExit"),
        (lambda out: next(iter(())), ShmringError, "StopIteration"),
    ],
)
def test_other_faults_of_preprocess_stay_with_their_item(misdeed, error, words):
    with make(lambda n, out: misdeed(out) if n == 99 else fill(n, out), max_wait=60) as pipe:
        with pytest.raises(error, match=words) as raised:
            sharing_a_batch(pipe, 99).result()
        assert "(99)" in raised.value.__notes__[0]


def test_an_item_that_cannot_be_pickled_fails_its_request_and_frees_its_frames():
    with make() as pipe:
        with pytest.raises(BatchError, match=r"item 1 of the request .*lock"):
            pipe.submit([frame(1), (frame(2), threading.Lock())]).result()
        pipe._service.requests.arena.allocate(1, blocks := [])
        assert blocks[0].start == 0


def test_a_failed_requests_other_items_are_dropped():
    model = Watched()
    with make(model=model) as pipe:
        assert isinstance(pipe.submit(["bad", *range(400)]).exception(), KeyError)
        assert pipe.submit([7]).result() == [14]
    assert model.batches == [[7]]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_item_that_always_kills_its_worker_fails_its_own_request_only(workers):
    with make(max_wait=60, num_workers=workers) as pipe:
        future = sharing_a_batch(pipe, "deadly")
        with pytest.raises(WorkerDiedError, match=r"SIGKILL on item 1 of the request \('deadly'\)"):
            future.result()


def test_items_that_each_kill_a_worker_once_all_succeed_with_their_frames(tmp_path):
    def preprocess(item, out):
        value = int(item.max())
        if not (tmp_path / str(value)).exists():
            (tmp_path / str(value)).touch()
            os._exit(1)
        return fill(value, out)

    with make(preprocess, num_workers=1) as pipe, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert pipe.submit(map(frame, range(4))).result() == doubled(range(4))
        assert pipe.stats().restarts == 4


def test_a_death_noticed_while_a_batch_is_handed_on_fails_no_request(monkeypatch):
    def get(engine):
        monkeypatch.undo()
        pid = worker_pids(pipe)[0]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        engine._next_check = 0
        return engine.get()

    with make() as pipe, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        monkeypatch.setattr(Engine, "get", get)
        assert pipe.submit(range(20)).result() == doubled(range(20))
    assert pipe.stats().restarts == 1


def test_no_replacement_is_forked_while_the_model_holds_a_lock():
    lock, gate = threading.Lock(), Watched(shut=True)

    def preprocess(item, out):
        assert not lock.locked()
        return fill(item, out)

    def model(batch):
        with lock:
            return gate(batch)

    with make(preprocess, model, num_workers=1, start_method="fork") as pipe:
        first = pipe.submit([1])
        assert gate.entered.wait(30)
        os.kill(*worker_pids(pipe), signal.SIGKILL)
        wait_until(lambda: pipe.stats().restarts)
        second = pipe.submit([2])
        wait_until(lambda: not pipe.stats().queued)
        gate.open.set()
        assert (first.result(), second.result()) == ([2], [4])


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(ValueError, ValueError), (SystemExit, ShmringError), (StopIteration, ShmringError)],
)
def test_a_models_exception_fails_the_requests_in_that_batch_only(raised, seen):
    def model(batch):
        if 5 in batch["x"]:
            raise raised("no fives")
        return double(batch)

    with make(model=model, max_wait=60) as pipe:
        futures = [pipe.submit([n, n + 1]) for n in range(0, 12, 2)]
        for future in futures[2:4]:
            with pytest.raises(seen, match="by the model, in a batch of 4"):
                future.result()
        assert [f.result() for f in futures[:2] + futures[4:]] == [
            [0, 2],
            [4, 6],
            [16, 18],
            [20, 22],
        ]


def test_an_exception_in_postprocess_fails_its_own_request():
    with make(postprocess=lambda row, n: checked(row, n) + 0 // (n - 99), max_wait=60) as pipe:
        future = sharing_a_batch(pipe, 99)
        with pytest.raises(ZeroDivisionError, match=r"postprocess on item 1 of the request \(99\)"):
            future.result()


def test_workers_that_cannot_start_leave_no_future_waiting(monkeypatch):
    monkeypatch.setattr(signals, "ignore", lambda handled: os._exit(3))
    pipe = make(start_method="fork")
    with pytest.raises(ShmringError, match="exited with code 3"):
        pipe.submit([1]).result()
    with pytest.raises(ShmringError, match="has stopped"):
        pipe.submit([1])
    pipe.close()

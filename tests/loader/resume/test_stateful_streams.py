"""Streams with state, in each form that torchdata takes, through resumes and kills."""

import os
import signal

import pytest

from shmring import RingLoader, WorkerDiedError, get_worker_info
from tests.engine.support import At, alive, die, nothing
from tests.support import wait_until, worker_pids

pytestmark = [
    pytest.mark.light,
    pytest.mark.filterwarnings("ignore:Worker .* takes over"),
]

LENGTH = 21


class Counts:
    def __init__(self, mishap=nothing):
        self.at, self.mishap = 0, mishap

    def __next__(self):
        worker = get_worker_info()
        item = self.at * worker.num_workers + worker.id if worker else self.at
        if item >= LENGTH:
            raise StopIteration
        self.at += 1
        self.mishap(item)
        return item

    def __iter__(self):
        return self

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class RewindsInIter(Counts):
    def __iter__(self):
        self.at = 0
        return self


class Generator(Counts):
    def __iter__(self):
        while (item := next(self, None)) is not None:
            yield item
        self.at = 0


class IteratorHasTheState:
    def __init__(self, mishap=nothing):
        self.mishap = mishap

    def __iter__(self):
        return Counts(self.mishap)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


FORMS = pytest.mark.parametrize("form", [RewindsInIter, Generator, IteratorHasTheState])


def make(dataset, workers=2):
    return RingLoader(dataset, 2, num_workers=workers, start_method="fork")


def lists(batches):
    return [batch.tolist() for batch in batches]


@FORMS
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_at_every_step(form, workers):
    with make(form(), workers) as loader:
        steps = [(batch.tolist(), loader.state_dict()) for batch in loader]
    whole = [batch for batch, _ in steps]
    for done, (_, state) in enumerate(steps, 1):
        with make(form(), workers) as loader:
            loader.load_state_dict(state)
            assert (lists(loader), lists(loader)) == (whole[done:], whole)


@FORMS
@pytest.mark.parametrize("item", [0, 3, 8, 19, 20])
def test_a_kill_at_any_item_loses_and_repeats_nothing(form, item):
    with make(form()) as loader:
        whole = lists(loader)
    with make(form(mishap := At({item}, die, 1))) as loader:
        assert lists(loader) == whole
        mishap.left.value = 1
        assert lists(loader) == whole and loader.stats().restarts == 2


@FORMS
def test_a_kill_while_the_worker_is_idle_loses_and_repeats_nothing(form):
    with make(form(), workers=1) as loader:
        whole, got = lists(loader), []
        for batch in loader:
            got.append(batch.tolist())
            for pid in worker_pids(loader):
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: not alive(pid))  # noqa: B023
        assert got == whole == lists(loader)


def test_an_item_that_always_kills_ends_the_epoch_with_an_error():
    with make(Generator(At({5}, die))) as loader:
        epoch = iter(loader)
        for _ in range(2):
            with pytest.raises(WorkerDiedError, match="SIGKILL on item 2"):
                list(epoch)
        assert loader.stats().restarts == 3


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ending", ["close", "restart", "__iter__"])
def test_a_generator_that_is_left_halfway_is_closed(tmp_path, workers, ending):
    class Cleans:
        def __iter__(self):
            try:
                yield from range(1000)
            finally:
                (tmp_path / "cleaned").touch()

    with make(Cleans(), workers) as loader:
        next(iter(loader))
        if epoch := getattr(loader, ending)():
            next(epoch)
        assert (tmp_path / "cleaned").exists()

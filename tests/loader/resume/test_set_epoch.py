"""A dataset that reshuffles itself in `set_epoch` is the same in every worker."""

import json
import random
import warnings

import pytest

from shmring import Field, RingLoader, get_worker_info
from tests.engine.support import At, die, nothing

pytestmark = [
    pytest.mark.light,
    pytest.mark.filterwarnings("ignore:Worker .* takes over"),
]


class Reshuffles:
    def __init__(self, length=24, mishap=nothing):
        self.items, self.epoch, self.mishap = list(range(length)), 0, mishap

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.shuffle(self.items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.mishap((self.epoch, index))
        return (self.items[index],)


class ReshufflesAndFills(Reshuffles):
    def spec(self, rng):
        return (Field((), "int64"),)

    def fill(self, index, out, rng):
        (out[0],) = self[index]


class ReshuffledStream:
    def __init__(self):
        self.samples = Reshuffles()
        self.set_epoch = self.samples.set_epoch

    def __iter__(self):
        worker = get_worker_info()
        return (self.samples[n] for n in range(worker.id, 24, worker.num_workers))


KINDS = pytest.mark.parametrize("kind", [Reshuffles, ReshufflesAndFills])


def make(dataset, workers=2):
    return RingLoader(dataset, 4, num_workers=workers, seed=1, start_method="fork")


def epochs(loader, count):
    return [[n for (batch,) in loader for n in batch.tolist()] for _ in range(count)]


def unbroken(dataset, count, workers=0):
    with make(dataset, workers) as loader:
        return epochs(loader, count)


@KINDS
def test_workers_that_sit_epochs_out_catch_up(kind):
    with make(kind(8), workers=5) as loader:
        assert epochs(loader, 8) == unbroken(kind(8), 8)


@KINDS
@pytest.mark.parametrize("index", [3, 23])
def test_a_replacement_catches_up(kind, index):
    with make(kind(24, At({(2, index)}, die, 1))) as loader:
        assert epochs(loader, 4) == unbroken(kind(), 4)
        assert loader.stats().restarts == 1


@pytest.mark.parametrize("kind", [Reshuffles, ReshufflesAndFills, ReshuffledStream])
@pytest.mark.parametrize("first", [0, 7])
def test_a_resumed_run_catches_up(kind, first):
    with make(kind()) as loader:
        loader.set_epoch(first)
        epochs(loader, 2)
        state = json.dumps(loader.state_dict())
        expected = epochs(loader, 2)
    with make(kind()) as loader:
        loader.load_state_dict(json.loads(state))
        assert epochs(loader, 2) == expected


def test_breaks_and_jumps_never_leave_workers_disagreeing():
    with make(Reshuffles(8), workers=3) as loader:
        for epoch in (0, 1, 1, 5, 2, 3, 10**9):
            loader.set_epoch(epoch)
            next(iter(loader))
            assert sorted(*epochs(loader, 1)) == list(range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_own_call_is_not_overridden_in_silence(workers):
    dataset = Reshuffles()
    dataset.set_epoch(10)
    with make(dataset, workers) as loader:
        for epoch in (10, 11):
            dataset.set_epoch(epoch)
            with pytest.warns(RuntimeWarning, match=rf"loader.set_epoch\({epoch}\)") as caught:
                list(loader)
            assert caught[0].filename == __file__
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            dataset.set_epoch(2)  # It agrees with the loader.
            epochs(loader, 3)


class Terse:
    def __init__(self):
        self.e = 0

    def set_epoch(self, epoch):
        self.e = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.e


def test_the_users_own_call_is_noticed_whatever_the_attribute_is_called():
    dataset = Terse()
    with RingLoader(dataset, 4, num_workers=1) as loader:
        dataset.set_epoch(7)
        with pytest.warns(RuntimeWarning, match=r"loader.set_epoch\(7\)"):
            list(loader)


@pytest.mark.timeout(20)
def test_a_released_state_with_a_huge_epoch_resumes_at_once():
    with RingLoader(Terse(), 4, num_workers=1) as loader:
        state = {**loader.state_dict(), "epoch": 10**12}
        del state["first_epoch"]
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == [[10**12] * 4]

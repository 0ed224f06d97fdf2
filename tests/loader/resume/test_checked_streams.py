"""A stream's own state is trusted only once it has reproduced a batch."""

import json
import os
import random

import pytest

from shmring import RingLoader, StateError, get_worker_info
from shmring._loader import digests
from tests.engine.support import At, die, nothing

pytestmark = [
    pytest.mark.light,
    pytest.mark.filterwarnings("ignore:Worker .* takes over"),
]


class Buffered:
    """It shuffles through a buffer, which its state leaves out."""

    def __init__(self, mishap=nothing, seed=0):
        self.read, self.mishap, self.seed = 0, mishap, seed

    def __iter__(self):
        rng, buffer, worker = random.Random(self.seed), [], get_worker_info()
        while self.read < 20 or buffer:
            while self.read < 20 and len(buffer) < 6:
                buffer.append(self.read + 100 * (worker.id if worker else 0))
                self.mishap(buffer[-1])
                self.read += 1
            yield buffer.pop(rng.randrange(len(buffer)))
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def make(dataset, workers=2):
    return RingLoader(dataset, 3, num_workers=workers, seed=0, start_method="fork")


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_state_that_leaves_out_a_buffer_still_resumes_exactly_again_and_again(workers):
    with make(Buffered(), workers) as loader:
        whole, state = lists(loader), None
    for batch in whole:
        with make(Buffered(), workers) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state))
            assert next(iter(loader)).tolist() == batch
            state = json.dumps(loader.state_dict())


@pytest.mark.parametrize("item", [2, 9, 119])
def test_kill_loses_nothing_of_the_buffer(item):
    with make(Buffered()) as loader:
        whole = lists(loader)
    with make(Buffered(At({item}, die, 1))) as loader:
        assert lists(loader) == whole and loader.stats().restarts == 1


def test_stream_that_can_be_neither_restored_nor_replayed_raises():
    with make(Buffered(seed=None), 1) as loader:
        batches = iter(loader)
        next(batches), next(batches), next(batches)
        state = loader.state_dict()
    with make(Buffered(seed=None), 1) as loader:
        loader.load_state_dict(state)
        with pytest.raises(StateError, match=r"does not repeat.*generators in its state_dict"):
            next(iter(loader))
    with make(Buffered(At({19}, die, 1), seed=None), 1) as loader, pytest.raises(StateError):
        list(loader)


class Unreadable(Buffered):
    def __iter__(self):
        return ((item, os.scandir("/")) for item in super().__iter__())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_state_that_cannot_be_checked_warns_on_recovering_and_on_resuming():
    with RingLoader(Unreadable(At({19}, die, 1)), 3, collate_fn=len, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        with pytest.warns(RuntimeWarning, match="items cannot be pickled"):
            list(batches)
        with pytest.warns(RuntimeWarning, match="own state, which cannot be checked"):
            loader.load_state_dict(state)


def test_shards_that_move_between_workers_are_not_taken_for_repeats(recwarn):
    class Moving:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([(get_worker_info().id + self.epoch) % 2] * 3)

    with make(Moving()) as loader:
        assert [lists(loader) for _ in range(2)] == [[[0] * 3, [1] * 3], [[1] * 3, [0] * 3]]
    assert not [warning for warning in recwarn if "identical" in str(warning.message)]


class ShowsTheLastPassUntilItIsRead:
    start = position = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position in range(start + 1, 40):
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def test_first_batch_after_a_break_resumes():
    with make(ShowsTheLastPassUntilItIsRead(), 0) as loader:
        next(iter(loader))
        next(batches := iter(loader))
        state, rest = loader.state_dict(), lists(batches)
    with make(ShowsTheLastPassUntilItIsRead(), 0) as loader:
        loader.load_state_dict(state)
        assert lists(loader) == rest


def test_state_that_loses_its_buffer_at_each_cut_is_named():
    with RingLoader(Buffered(), 2, num_workers=1, batches_per_epoch=3) as loader:
        list(loader)
        with pytest.warns(RuntimeWarning, match="did not reproduce a batch") as caught:
            list(loader)
    assert caught[0].filename == __file__


def test_long_lists_are_told_apart_by_a_few_entries():
    rows = [list(range(first, first + 2048)) for first in (0, 1)]
    assert len({digests.extend(0, row, thin_lists=True) for row in (*rows, rows[0][:-1])}) == 3

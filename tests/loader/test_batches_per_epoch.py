import itertools
import json
import os
import random
import signal

import pytest

from shmring import RingLoader, ShmringError, StateError, get_worker_info
from tests.support import worker_pids

pytestmark = pytest.mark.core


def own_items(length):
    worker = get_worker_info()
    return range(length)[worker.id :: worker.num_workers] if worker else range(length)


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return ((item, random.random()) for item in own_items(self.length))


class Stateful(Stream):
    place = 0

    def __iter__(self):
        for item in own_items(self.length)[self.place :]:
            self.place += 1
            yield item, random.random()
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def make(dataset, count, workers=2, **options):
    return RingLoader(dataset, 2, batches_per_epoch=count, num_workers=workers, seed=1, **options)


def plain(batches):
    return [[field.tolist() for field in batch] for batch in batches]


def items(batches):
    return [item for numbers, _ in plain(batches) for item in numbers]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("length", [1, 7, 12, 10**9])
def test_any_stream_gives_that_many_batches_and_repeats_only_when_used_up(length, workers):
    with make(Stream(length), 6, workers) as loader:
        for _ in range(2):
            batches = list(loader)
            assert len(batches) == len(loader) == 6
            first = items(batches)[:length]
            assert len(set(first)) == len(first)
            draws = [draw for _, batch in plain(batches) for draw in batch]
            assert len(set(draws)) == len(draws)


def test_a_stream_with_state_goes_on_in_the_next_epoch_and_loses_nothing():
    with make(Stateful(24), 4) as loader:
        assert sorted(items([*loader, *loader, *loader])) == list(range(24))


@pytest.mark.parametrize("kind", [Stream, Stateful])
@pytest.mark.parametrize("length", [5, 30])
def test_it_resumes_from_every_step(kind, length):
    whole, states = [], []
    with make(kind(length), 7) as loader:
        for batch in itertools.islice(loader.forever(), 16):
            whole += plain([batch])
            states.append(json.loads(json.dumps(loader.state_dict())))
    for done, state in enumerate(states[:9], 1):
        with make(kind(length), 7) as loader:
            loader.load_state_dict(state)
            assert plain(itertools.islice(loader.forever(), 16 - done)) == whole[done:], done
    with pytest.raises(StateError, match="7 batches an epoch"):
        make(kind(length), 8).load_state_dict(states[0])


@pytest.mark.filterwarnings("ignore:.*takes over")
@pytest.mark.parametrize("step", range(0, 12, 2))
def test_a_killed_worker_changes_nothing(step):
    with make(Stateful(7), 5) as loader:
        wanted = plain(itertools.islice(loader.forever(), 15))
    with make(Stateful(7), 5) as loader:
        batches = loader.forever()
        found = plain(itertools.islice(batches, step + 1))
        os.kill(worker_pids(loader)[step % 4 // 2], signal.SIGKILL)
        assert found + plain(itertools.islice(batches, 14 - step)) == wanted


def test_batches_that_are_skipped_whole_do_not_count():
    class HalfBad:
        def __iter__(self):
            return map(lambda n: 1 // (n // 2 % 2), range(8))  # noqa: C417  (it goes on)

    with make(HalfBad(), 5, 1, on_error="skip") as loader:
        assert len(list(loader)) == 5


def test_an_empty_stream_and_an_indexed_dataset_are_errors():
    with make(Stream(0), 3) as loader, pytest.raises(ShmringError, match="cannot be met"):
        list(loader)
    with pytest.raises(ValueError, match="for iterable datasets"):
        make(range(4), 3)

import itertools

import pytest
import torch

import shmring
from shmring import RingLoader, ShmringError

pytestmark = pytest.mark.core


class Shards:
    def __init__(self, *shards, ask=shmring.get_worker_info):
        self.shards, self.ask = shards, ask

    def __iter__(self):
        yield from self.shards[self.ask().id]


def lists(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("ask", [shmring.get_worker_info, torch.utils.data.get_worker_info])
def test_uneven_shards_take_turns_and_do_not_stall(ask):
    dataset = Shards(range(7), [], [10, 11, 12], ask=ask)
    with RingLoader(dataset, 2, num_workers=3) as loader:
        for _ in range(2):
            assert lists(loader) == [[0, 1], [10, 11], [2, 3], [12], [4, 5], [6]]
    with RingLoader(dataset, 2, num_workers=3, drop_last=True) as loader:
        assert lists(loader) == [[0, 1], [10, 11], [2, 3], [4, 5]]


def test_torch_iterable_dataset_gets_one_worker_by_default():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with RingLoader(Stream(), 5) as loader:
        assert (loader.num_workers, lists(loader)) == (1, [[0, 1, 2, 3, 4]])


def test_unsharded_dataset_is_warned_of():
    with (
        RingLoader(Shards(range(4), range(4)), 2, num_workers=2) as loader,
        pytest.warns(RuntimeWarning, match="identical batches"),
    ):
        assert len(lists(loader)) == 4


def test_endless_stream_starts_afresh_after_break():
    class Endless:
        def __iter__(self):
            return itertools.count()

    with RingLoader(Endless(), 2) as loader:
        for _ in range(3):
            assert lists(itertools.islice(loader, 2)) == [[0, 1], [2, 3]]


def test_items_can_be_batches_already():
    with RingLoader(Shards([{"a": [1]}, None, "x"]), None) as loader:
        assert list(loader) == [{"a": [1]}, None, "x"]


@pytest.mark.parametrize("once", [iter([1]), (i for i in [1]), map(int, [1])])
def test_one_shot_iterator_is_refused(once):
    with pytest.raises(TypeError, match="starts afresh"):
        RingLoader(once)


def test_iterator_that_rewinds_in_iter_is_accepted():
    class Rewinds:
        def __iter__(self):
            self.items = iter(range(3))
            return self

        def __next__(self):
            return next(self.items)

    with RingLoader(Rewinds(), 3) as loader:
        assert lists(loader) == lists(loader) == [[0, 1, 2]]


def test_there_is_no_worker_info_in_the_consumer():
    assert shmring.get_worker_info() is None


class OwnIterator:
    def __init__(self, rewinds):
        self.rewinds, self.items = rewinds, iter(range(6))

    def __iter__(self):
        if self.rewinds:
            self.items = iter(range(6))
        return self

    def __next__(self):
        return next(self.items)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_its_own_iterator_rewinds_or_its_empty_epoch_is_an_error(workers):
    with RingLoader(OwnIterator(rewinds=True), 2, num_workers=workers) as loader:
        assert [len(list(loader)) for _ in range(3)] == [3, 3, 3]
    with RingLoader(OwnIterator(rewinds=False), 2, num_workers=workers) as loader:
        assert len(list(loader)) == 3
        with pytest.raises(ShmringError, match="one-shot iterator"):
            list(loader)


def test_the_warning_of_repeated_samples_points_at_the_users_line():
    with RingLoader(OwnIterator(rewinds=True), 2, num_workers=2) as loader:
        with pytest.warns(RuntimeWarning, match="identical batches") as caught:
            list(loader)
        assert caught[0].filename == __file__

import itertools
import multiprocessing
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shmring import Field, RingLoader, ShmringError
from tests.support import Computed, Filled, Numbered, labels, wait_until

pytestmark = pytest.mark.core

both_kinds = pytest.mark.parametrize("kind", [Numbered, Filled])


def draw(index):
    return index, random.random(), np.random.rand(), torch.rand(()).item()


class Drawn:
    spec = (Field((), "int64"), Field((), "float64"))

    def __len__(self):
        return 22

    def fill(self, index, out, rng):
        out[0], out[1] = index, rng.random()


def two_epochs(dataset, **options):
    with RingLoader(dataset, 4, shuffle=True, **{"seed": 5, **options}) as loader:
        return [[np.concatenate(c).tolist() for c in zip(*loader, strict=True)] for _ in range(2)]


@pytest.mark.parametrize("dataset", [Computed(22, draw), Drawn()])
def test_order_and_draws_depend_on_seed_and_epoch_alone(dataset):
    first, second = expected = two_epochs(dataset, num_workers=0)
    assert sorted(first[0]) == sorted(second[0]) == list(range(22))
    assert first[0] != second[0]
    draws = [value for epoch in expected for column in epoch[1:] for value in column]
    assert len(set(draws)) == len(draws)
    for workers in (1, 3):
        assert two_epochs(dataset, num_workers=workers) == expected
    assert two_epochs(dataset, num_workers=1, seed=6)[0][1] != first[1]


def test_threads_do_not_change_what_fill_draws():
    threaded = two_epochs(Drawn(), num_workers=2, threads_per_worker=3)
    assert threaded == two_epochs(Drawn(), num_workers=1)


def test_default_seed_can_be_read_and_reused():
    with RingLoader(Numbered(), 4, shuffle=True, num_workers=1) as loader:
        again = RingLoader(Numbered(), 4, shuffle=True, num_workers=0, seed=loader.seed)
        assert labels(loader) == labels(again)
        assert RingLoader(Numbered()).seed != loader.seed


def test_loading_in_process_leaves_the_callers_generators_alone():
    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return draw(0)

    assert after(lambda: two_epochs(Computed(9, draw), num_workers=0)) == after(int)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 30), st.integers(1, 7), st.integers(1, 5), *[st.booleans()] * 3)
def test_shards_cover_the_data(length, size, world, shuffle, pad, drop_last):
    shards = []
    for rank in range(world):
        options = {"shuffle": shuffle, "pad_shards": pad, "drop_last": drop_last, "seed": 3}
        with RingLoader(
            range(length), size, rank=rank, world_size=world, num_workers=0, **options
        ) as loader:
            shards.append([batch.tolist() for batch in loader])
            assert len(shards[-1]) == len(loader)
    seen = [index for shard in shards for batch in shard for index in batch]
    if pad:
        assert len({len(shard) for shard in shards}) == 1
        assert len(seen) - len(set(seen)) < world
    else:
        assert len(seen) == len(set(seen))
    if drop_last:
        assert all(len(batch) == size for shard in shards for batch in shard)
    else:
        assert set(seen) == set(range(length))


@both_kinds
@pytest.mark.parametrize("stop", [0, 1, 9, 10])
def test_break_anywhere_starts_the_next_epoch(kind, stop):
    reference = RingLoader(kind(), 4, shuffle=True, seed=1, num_workers=0)
    epochs = [labels(reference) for _ in range(4)]
    with RingLoader(kind(), 4, shuffle=True, seed=1, num_workers=2) as loader:
        for epoch in epochs[:3]:
            assert labels(itertools.islice(loader, stop)) == epoch[: 4 * stop]
        assert labels(loader) == epochs[3]
        loader.set_epoch(1)
        assert (
            labels(itertools.islice(loader.forever(), 25)) == epochs[1] + epochs[2] + epochs[3][:20]
        )


def test_many_breaks_do_not_grow_the_ring():
    with RingLoader(Numbered(), 4, num_workers=2, prefetch=4) as loader:
        for _ in range(200):
            assert labels([next(iter(loader))]) == [0, 1, 2, 3]
        assert loader.stats().ring_slots <= 6


def test_superseded_iterator_says_so():
    with RingLoader(Numbered(), 4, num_workers=1) as loader:
        old, new = iter(loader), iter(loader)
        with pytest.raises(ShmringError, match="two loaders"):
            next(old)
        assert labels(new) == list(range(40))
        assert next(new, None) is None


def test_forever_refuses_an_empty_epoch():
    with (
        RingLoader([1], 2, drop_last=True) as loader,
        pytest.raises(ShmringError, match="no batch"),
    ):
        next(loader.forever())


class Epochal(Numbered):
    def __init__(self, folder):
        super().__init__(8)
        self.folder = folder

    def set_epoch(self, epoch):
        self.epoch = epoch
        (self.folder / f"reached {epoch}").touch()

    def __getitem__(self, index):
        return self.epoch


def test_next_epoch_is_prefetched_with_its_own_epoch_number(tmp_path):
    dataset = Epochal(tmp_path)
    with RingLoader(dataset, 2, num_workers=2) as loader:
        workers = multiprocessing.active_children()
        assert np.concatenate(list(loader)).tolist() == [0] * 8
        wait_until((tmp_path / "reached 1").exists)
        assert np.concatenate(list(loader)).tolist() == [1] * 8
        loader.set_epoch(7)
        assert np.concatenate(list(loader)).tolist() == [7] * 8
        assert all(worker.is_alive() for worker in workers)


def test_restart_shows_workers_the_changed_dataset():
    data = [1, 2]
    with RingLoader(data, 4, num_workers=2) as loader:
        assert [batch.tolist() for batch in loader] == [[1, 2]]
        data[:] = [7, 8, 9]
        loader.restart()
        assert [batch.tolist() for batch in loader] == [[7, 8, 9]]


@both_kinds
def test_samplers_choose_the_samples(kind):
    with RingLoader(kind(), 2, sampler=[5, 5, 3], num_workers=2) as loader:
        assert (len(loader), labels(loader), labels(loader)) == (2, [5, 5, 3], [5, 5, 3])
    with RingLoader(kind(), batch_sampler=[[1], [4, 2, 9]], num_workers=2) as loader:
        assert [batch[1].tolist() for batch in loader] == [[1], [4, 2, 9]]
    with RingLoader(kind(), 3, sampler=itertools.count(), num_workers=2) as loader:
        assert labels(itertools.islice(loader, 20)) == list(range(60))


def test_keys_may_be_anything_picklable():
    data = {"a": 1, ("b", 2): 2}
    with RingLoader(data, 2, sampler=[("b", 2), "a"], num_workers=1) as loader:
        assert next(iter(loader)).tolist() == [2, 1]
    with (
        RingLoader(data, sampler=[threading.Lock()], num_workers=1) as loader,
        pytest.raises(ShmringError, match="picklable keys"),
    ):
        list(loader)


def test_samplers_exception_comes_after_its_good_batches():
    class Sampler:
        def __iter__(self):
            yield from range(4)
            raise LookupError("no more")

    with RingLoader(Numbered(), 2, sampler=Sampler(), num_workers=2) as loader:
        epoch = iter(loader)
        assert labels([next(epoch), next(epoch)]) == [0, 1, 2, 3]
        with pytest.raises(LookupError, match="no more"):
            next(epoch)


def test_set_epoch_and_forever_reach_the_sampler():
    sampler = torch.utils.data.DistributedSampler(range(40), num_replicas=2, rank=0)
    with RingLoader(Numbered(), 20, sampler=sampler, num_workers=1) as loader:
        loader.set_epoch(3)
        stream = loader.forever()
        for epoch in (3, 4):
            assert labels([next(stream)]) == list(sampler) and sampler.epoch == epoch


def test_training_and_validation_loaders_run_side_by_side():
    with (
        RingLoader(Numbered(), 4, num_workers=2) as train,
        RingLoader(Filled(6), 4, num_workers=2) as validation,
    ):
        for number, batch in enumerate(train):
            assert labels(validation) == list(range(6))
            assert labels([batch])[0] == 4 * number


def test_other_workers_run_ahead_of_a_slow_sample():
    reached = multiprocessing.Event()

    def make(index):
        if index >= 20:  # Any one of them may be queued behind the slow sample.
            reached.set()
        return index != 3 or reached.wait(30)

    with RingLoader(Computed(30, make), 1, num_workers=2) as loader:
        assert all(batch.all() for batch in loader)


def test_tensor_key_travels_without_the_rest_of_its_tensor():
    sizes = Computed(1000, lambda key: key.untyped_storage().nbytes())
    with RingLoader(sizes, 2, sampler=torch.randperm(1000), num_workers=1) as loader:
        assert next(iter(loader)).tolist() == [8, 8]

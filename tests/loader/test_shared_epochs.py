"""A `set_epoch` that writes to shared memory never changes the epoch under another worker."""

import itertools
import multiprocessing
import random
import time
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch

from shmring import RingLoader, data, get_worker_info
from tests.engine.support import At, die, nothing
from tests.support import worker_pids

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:Worker .* takes over")]

LENGTH = 12


class Epoch:
    """Its samples say which epoch they saw. The last is slow, so that other workers get ahead."""

    def __init__(self, cell, mishap=nothing):
        self.parts, self.mishap = {"cell": cell}, mishap

    def set_epoch(self, epoch):
        self.parts["cell"][0] = epoch

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.mishap((int(self.parts["cell"][0]), index))
        time.sleep(0.02 if index == LENGTH - 2 else 0)
        return int(self.parts["cell"][0]), index


class EpochStream:
    def __init__(self, *arguments):
        self.samples, self.passes = Epoch(*arguments), 0

    def set_epoch(self, epoch):
        self.samples.set_epoch(epoch)

    def __iter__(self):
        worker, self.passes = get_worker_info(), self.passes + 1
        for index in range(worker.id, LENGTH, worker.num_workers):
            yield *self.samples[index], self.passes


@pytest.fixture(params=["Array", "tensor", "SharedMemory", "Manager"])
def cell(request):
    if request.param == "Array":
        yield multiprocessing.Array("q", 1)
    elif request.param == "tensor":
        yield torch.zeros(1, dtype=torch.int64).share_memory_()
    elif request.param == "SharedMemory":
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.unlink()
        yield np.ndarray(1, np.int64, memory.buf)
    else:
        with multiprocessing.Manager() as manager:
            yield manager.list([0])


def rows(batches):
    return sorted(row for batch in batches for row in zip(*map(list, batch), strict=True))


def whole(epoch):
    return [(epoch, index) for index in range(LENGTH)]


def test_every_sample_sees_its_own_epoch_through_breaks_jumps_and_kills(cell):
    with RingLoader(Epoch(cell, At({(2, 3)}, die, 1)), 2, num_workers=3) as loader:
        for epoch in (0, 1, 2, 7, 3):
            loader.set_epoch(epoch)
            assert rows(loader) == whole(epoch)
        next(iter(loader))
        assert rows(loader) == whole(5) and loader.stats().restarts == 1


class KeepsATensor(Epoch):
    def __init__(self):
        self.cell = torch.zeros(1, dtype=torch.int64)
        super().__init__(self.cell)

    def set_epoch(self, epoch):
        self.cell[0] = epoch


def test_tensor_that_spawn_would_move_to_shared_memory_stays_each_workers_own():
    dataset = KeepsATensor()
    with RingLoader(dataset, 2, num_workers=2, start_method="spawn") as loader:
        assert [rows(loader), rows(loader)] == [whole(0), whole(1)]
    assert dataset.cell[0] == 0


def test_users_own_call_of_the_same_epoch_does_not_hide_the_sharing():
    dataset = Epoch(multiprocessing.Array("q", 1))
    with RingLoader(dataset, 6, num_workers=5) as loader:
        for epoch in range(6):
            dataset.set_epoch(epoch)
            before = worker_pids(loader)
            assert rows(loader) == whole(epoch)
            assert (worker_pids(loader) == before) == (epoch == 0)


def test_stream_keeps_its_workers_and_what_they_carry_over():
    with RingLoader(EpochStream(multiprocessing.Array("q", 1)), 2, num_workers=3) as loader:
        for passes, epoch in enumerate((0, 1, 9, 2), 1):
            loader.set_epoch(epoch)
            assert rows(loader) == [(*row, passes) for row in whole(epoch)]


class SetsItIndirectly(Epoch):
    @torch.no_grad()
    def set_epoch(self, epoch):
        self.current = epoch

    current = property(None, lambda self, epoch: super().set_epoch(epoch))


def test_sharing_is_noticed_behind_decorators_properties_base_classes_and_wrappers():
    for wrap in (lambda dataset: dataset, lambda dataset: data.Mix([dataset], [1])):
        dataset = wrap(SetsItIndirectly(multiprocessing.Array("q", 1)))
        with RingLoader(dataset, 2, num_workers=3) as loader:
            assert [rows(loader) for _ in range(3)] == [whole(0), whole(1), whole(2)]


def test_users_own_calls_reach_a_dataset_within_a_wrapper_in_their_epoch():
    dataset = Epoch(multiprocessing.Array("q", 1))
    with RingLoader(torch.utils.data.Subset(dataset, range(LENGTH)), 2, num_workers=2) as loader:
        for epoch in range(3):
            dataset.set_epoch(epoch)
            assert rows(loader) == whole(epoch)


def test_loader_that_repeats_its_epoch_is_not_moved_by_another():
    dataset = Epoch(multiprocessing.Array("q", 1))
    with RingLoader(dataset, 2) as training, RingLoader(dataset, 2) as evaluation:
        for epoch in range(3):
            evaluation.set_epoch(0)
            assert (rows(training), rows(evaluation)) == (whole(epoch), whole(0))


def test_odd_objects_in_a_dataset_do_not_disturb_the_search():
    class Unhashable(type):
        __hash__ = None

    dataset = Epoch([0])
    dataset.parts["odd"] = [
        Unhashable("Odd", (), {})(),
        weakref.proxy(Epoch(None)),
        random.SystemRandom(),
        torch.nn.LazyLinear(3),
        torch.eye(2).to_sparse(),
        torch.zeros(0).share_memory_(),
    ]
    with RingLoader(dataset, 2, num_workers=2, start_method="fork") as loader:  # No pickle.
        assert [rows(loader), rows(loader)] == [whole(0), whole(1)]


class ShufflesSharedOrder:
    def __init__(self):
        self.order = torch.arange(200).share_memory_()

    def set_epoch(self, epoch):
        np.random.shuffle(self.order.numpy())

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return int(self.order[index])


def test_shared_order_is_shuffled_once_an_epoch_whatever_the_workers():
    def run(workers):
        with RingLoader(ShufflesSharedOrder(), 10, seed=0, num_workers=workers) as loader:
            return [np.concatenate(list(loader)).tolist() for _ in range(3)]

    assert run(3) == run(0)


def test_shared_memory_that_set_epoch_leaves_alone_keeps_the_workers():
    dataset = Epoch([0])
    dataset.parts["table"] = torch.arange(100).share_memory_()
    with RingLoader(dataset, 2, num_workers=2) as loader:
        before = worker_pids(loader)
        assert [rows(loader) for _ in range(3)] == [whole(0), whole(1), whole(2)]
        assert worker_pids(loader) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_two_loaders_over_one_mix_each_have_their_own_epoch(workers):
    def make(mix):
        return RingLoader(mix, 2, num_workers=workers)

    wanted = make(data.Mix([range(100)], [1], 10))
    wanted.set_epoch(3)
    training, other = make(mix := data.Mix([range(100)], [1], 10)), make(mix)
    training.set_epoch(3)
    batches = iter(training)
    found = list(itertools.islice(batches, 2))
    list(other)
    assert np.array_equal([*found, *batches], list(wanted))


class KeepsAGenerator:
    def __init__(self, draw, generator):
        self.draw, self.generator = draw, generator

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return float(self.draw(self.generator, index))


@pytest.mark.parametrize(
    ("draw", "generator"),
    [
        (lambda generator, _: generator.random(), random.Random()),
        (lambda generator, _: generator.random(), np.random.default_rng()),
        (lambda generator, _: generator.rand(), np.random.RandomState()),
        (lambda generator, _: torch.rand((), generator=generator), torch.Generator()),
    ],
)
def test_generator_that_gives_every_worker_the_same_draws_is_named(draw, generator):
    loader = RingLoader(KeepsAGenerator(draw, generator), 2, num_workers=2)
    with loader, pytest.warns(RuntimeWarning, match="the same draws") as caught:
        list(loader)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "draw", [lambda _, index: index, lambda generator, index: generator.seed(index) or 0]
)
def test_generator_that_is_unused_or_seeded_for_each_sample_is_not(draw):
    with RingLoader(KeepsAGenerator(draw, random.Random()), 2, num_workers=2) as loader:
        assert len(list(loader)) == 8

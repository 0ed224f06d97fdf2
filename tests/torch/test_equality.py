"""For the same seeds, our DataLoader yields what torch's does and draws what it draws."""

import collections
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data

from tests.torch.helpers import draws, frozen, outcomes, same_under_both

pytestmark = pytest.mark.rest

Pair = collections.namedtuple("Pair", "left right")

STRUCTURES = {
    "tensor": lambda key: torch.rand(3) + key,
    "array": lambda key: np.random.rand(2, 3).astype("float32") + key,
    "tuple": lambda key: (torch.rand(2), np.random.randint(9, size=4), random.random(), key),
    "large": lambda key: [np.random.randint(255, size=40_000, dtype="uint8"), np.int64(key)],
    "dict": lambda key: {"x": torch.randn(2, 2).half(), "name": f"s{key}", "odd": key % 2 == 1},
    "nested": lambda key: Pair({"a": [random.random(), key]}, torch.rand(2).bfloat16()),
    "worker": lambda key: (key, *worker(), torch.initial_seed() % 1000),
}


def worker():
    info = data.get_worker_info()
    return (-1, 0, 0) if info is None else (info.id, info.num_workers, info.seed % 1000)


class Indexed(data.Dataset):
    def __init__(self, length, structure, bad=None):
        self.length, self.structure, self.bad = length, structure, bad

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        key = int(key)
        if key == self.bad:
            raise KeyError(key)
        return STRUCTURES[self.structure](key)


class Batched(Indexed):
    def __getitems__(self, keys):
        random.random()
        return [self[key] for key in reversed(list(keys))]


class Stream(data.IterableDataset):
    """Worker `n` has `n` items more than worker 0, unless `even`."""

    def __init__(self, length, structure, bad=None, even=False):
        self.items, self.even = Indexed(length, structure, bad), even

    def __iter__(self):
        first = random.randrange(3)
        count = len(self.items) + (0 if self.even else 4 * max(worker()[0], 0))
        return map(self.items.__getitem__, range(first, first + count))


class Lazy:
    """Draws from the consumer's generators at each key, so the moment of each draw counts."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        random.random()
        return (random.randrange(50) + int(torch.randint(50, ())) for _ in range(self.length))


SAMPLERS = {
    "plain": lambda ds: {},
    "shuffle": lambda ds: {"shuffle": True},
    "weighted": lambda ds: {"sampler": data.WeightedRandomSampler([1.0] * len(ds), 7)},
    "lazy": lambda ds: {"sampler": Lazy(len(ds))},
    "tensor keys": lambda ds: {"sampler": data.SubsetRandomSampler(torch.arange(len(ds)))},
    "text keys": lambda ds: {"sampler": [str(key) for key in range(len(ds))]},
    "distributed": lambda ds: {"sampler": data.DistributedSampler(ds, 2, 1)},
    "ragged": lambda ds: {"batch_sampler": [[0], (3, 1, 2), np.array([4, 5]), {6}, range(2)]},
    "split": lambda ds: {"batch_sampler": torch.randperm(len(ds)).split(3)},
}


def noisy_collate(samples):
    return {"batch": data.default_collate(samples), "noise": draws()}


def reseed(worker_id):
    np.random.seed(np.random.randint(1000) + worker_id)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    kind=st.sampled_from([Indexed, Indexed, Batched, Stream]),
    length=st.sampled_from([13, 1, 6, 20]),
    structure=st.sampled_from(list(STRUCTURES)),
    bad=st.sampled_from([None, None, 4]),
    sampler=st.sampled_from(list(SAMPLERS)),
    batch_size=st.sampled_from([3, None, 1, 4]),
    workers=st.sampled_from([2, 0, 1, 3]),
    prefetch=st.sampled_from([None, 1, 3]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["drop", "persistent", "collate", "init", "generator"], st.booleans())
    ),
    stops=st.lists(st.sampled_from([99, 99, 0, 2]), min_size=2, max_size=3),
    seed=st.integers(0, 2**32 - 1),
)
def test_batches_and_generators_match_torch_bit_for_bit(
    kind, length, structure, bad, sampler, batch_size, workers, prefetch, flags, stops, seed
):
    def run(cls):
        dataset = kind(length, structure, bad)
        options = {} if kind is Stream else SAMPLERS[sampler](dataset)
        if "batch_sampler" not in options:
            options |= {"batch_size": batch_size, "drop_last": flags["drop"] and bool(batch_size)}
        if workers:
            options |= {"prefetch_factor": prefetch, "persistent_workers": flags["persistent"]}
        if flags["collate"] and options.get("batch_size", 1):
            options["collate_fn"] = noisy_collate
        if kind is Stream:
            # In torch, how far the others read ahead once one worker has ended is a race.
            dataset.even = flags["persistent"] and min(stops) < 99
        generator = torch.Generator().manual_seed(seed) if flags["generator"] else None
        init = reseed if flags["init"] else None
        loader = cls(
            dataset, num_workers=workers, generator=generator, worker_init_fn=init, **options
        )
        seen = [(outcome, draws()) for stop in stops for outcome in outcomes(iter(loader), stop)]
        return seen, generator and frozen(generator.get_state())

    same_under_both(run, seed)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_kind_of_sampler_matches_torch(sampler):
    def run(cls):
        dataset = Indexed(9, "tuple")
        loader = cls(dataset, num_workers=2, **SAMPLERS[sampler](dataset))
        return [(frozen(batch), draws()) for batch in loader]

    assert len(same_under_both(run)) >= 3


def test_persistent_workers_finish_what_an_abandoned_epoch_asked_for():
    def run(cls):
        loader = cls(
            Indexed(300, "tuple"), num_workers=2, persistent_workers=True, prefetch_factor=70
        )
        return [list(outcomes(iter(loader), stop)) for stop in (1, 0, 0, 4)]

    assert len(same_under_both(run)[-1]) == 4


def test_uneven_streams_interleave_as_in_torch():
    def run(cls):
        loader = cls(Stream(3, "worker"), 2, num_workers=3, persistent_workers=True)
        return [[frozen(batch) for batch in loader] for _ in range(2)]

    assert [len(epoch) for epoch in same_under_both(run)] == [12, 12]


def test_endless_sampler_is_read_no_further_than_torch_reads_it():
    def run(cls):
        keys = itertools.count()
        loader = cls(Indexed(1, "tensor"), 2, sampler=keys, num_workers=2)
        return list(outcomes(iter(loader), 5)), next(keys)

    assert same_under_both(run)[1] == 18


def test_two_iterators_can_be_alive_at_once():
    def run(cls):
        loader = cls(Indexed(8, "large"), 2, shuffle=True, num_workers=2)
        pairs = list(zip(loader, loader, strict=True))
        peeks = [(batch, next(iter(loader))) for batch in itertools.islice(loader, 2)]
        return frozen(pairs), frozen(peeks)

    same_under_both(run)


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_shuffled_and_sharded_as_in_torch(workers):
    def run(cls):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        loader = cls(pipe, 4, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    first, second = same_under_both(run)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))


@pytest.mark.usefixtures("picklable_locals")
def test_training_on_digits_reaches_the_same_weights(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # Threads that spin would starve the workers on a small machine.
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, digits.target

    class Noisy(data.Dataset):
        def __len__(self):
            return len(labels)

        def __getitem__(self, index):
            return images[index] + 0.05 * torch.randn(64), labels[index]

    def run(cls):
        nn = torch.nn
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
        loader = cls(Noisy(), 150, shuffle=True, num_workers=2)
        for _ in range(4):
            for batch, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch), targets).backward()
                optimizer.step()
        accuracy = (model.eval()(images).argmax(1).numpy() == labels).mean()
        return frozen(model.state_dict()), accuracy

    assert same_under_both(run)[1] > 0.85

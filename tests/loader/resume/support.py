"""One loader for each kind of order, and a training loop that can be stopped and resumed."""

import itertools
import json
import random
import zlib

import numpy as np

from shmring import Field, RingLoader, get_worker_info

EPOCHS = 3


class Augmented:
    def __init__(self, length=10):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, np.array([random.random(), np.random.rand()])


class MultiScale(Augmented):
    def spec(self, rng):
        return Field((), "int64"), Field(int(rng.integers(1, 9)), "float64")

    def fill(self, index, out, rng):
        self.loaded.append(index)
        out[0] = index
        rng.random(out=out[1])


def shuffled(length, *key):
    """The same order in every version of Python and numpy."""
    return sorted(range(length), key=lambda index: zlib.crc32(repr((index, key)).encode()))


class ByEpoch:
    """A sampler without state, like torch's DistributedSampler."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(shuffled(10, self.epoch))


class Rewinding:
    """Its state at the end of a pass is the start of the next. JSON cannot hold it as it is."""

    def __init__(self, length=10):
        self.length, self.passes, self.given = length, 0, 0

    def keys(self):
        return shuffled(self.length, self.passes)

    def __iter__(self):
        for key in self.keys()[self.given :]:
            self.given += 1
            yield key
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {0: (self.passes, np.array([self.given]))}

    def load_state_dict(self, state):
        assert type(state[0]) is tuple
        self.passes, self.given = state[0][0], state[0][1].item()


class Lingering(Rewinding):
    """Its state at the end of a pass says that all was given. Only a loaded state is resumed."""

    skip = 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        self.passes += not self.given
        for key in self.keys()[self.given :]:
            self.given += 1
            yield key

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.skip = self.given


class Resetting(Rewinding):
    """Only `set_epoch` rewinds it."""

    def set_epoch(self, epoch):
        self.passes, self.given = epoch, 0

    def __iter__(self):
        for key in self.keys()[self.given :]:
            self.given += 1
            yield key


class Batching(Rewinding):
    """By the time of its short last batch it has rewound."""

    def __iter__(self):
        keys = super().__iter__()
        while batch := list(itertools.islice(keys, 4)):
            yield batch


class Items:
    """An iterable dataset of uneven shards, whose keys come from a sampler."""

    def __init__(self, keys):
        self.keys, self.samples = keys, Augmented()

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return (self.samples[100 * worker + key] for key in self.keys if key >= 5 * worker)

    def set_epoch(self, epoch):
        getattr(self.keys, "set_epoch", int)(epoch)


class StatefulItems(Items):
    def state_dict(self):
        return self.keys.state_dict()

    def load_state_dict(self, state):
        self.keys.load_state_dict(state)


INDEXED = {
    "plain": lambda: (Augmented(), {}),
    "shuffled": lambda: (Augmented(), {"shuffle": True}),
    "drop_last": lambda: (Augmented(), {"shuffle": True, "drop_last": True}),
    "sharded": lambda: (Augmented(21), {"shuffle": True, "rank": 1, "world_size": 2}),
    "fill": lambda: (MultiScale(), {"shuffle": True}),
    "sampler": lambda: (Augmented(), {"sampler": ByEpoch()}),
    "batch_sampler": lambda: (MultiScale(), {"batch_sampler": [[3], [1, 4], [5, 9, 2]]}),
    "rewinding": lambda: (MultiScale(), {"sampler": Rewinding()}),
    "rewinding_even": lambda: (Augmented(), {"sampler": Rewinding(8)}),
    "rewinding_drop": lambda: (Augmented(), {"sampler": Rewinding(), "drop_last": True}),
    "lingering": lambda: (Augmented(), {"sampler": Lingering()}),
    "lingering_single": lambda: (Augmented(), {"sampler": Lingering(3)}),
    "resetting": lambda: (Augmented(), {"sampler": Resetting()}),
    "batching": lambda: (Augmented(), {"batch_sampler": Batching()}),
}
ITERABLE = {
    "items": lambda: (Items(ByEpoch()), {}),
    "items_rewinding": lambda: (StatefulItems(Rewinding()), {}),
    "items_even": lambda: (StatefulItems(Rewinding(8)), {}),
    "items_drop": lambda: (StatefulItems(Rewinding()), {"drop_last": True}),
    "items_lingering": lambda: (StatefulItems(Lingering()), {}),
    "items_resetting": lambda: (StatefulItems(Resetting()), {}),
}
CASES = INDEXED | ITERABLE


def build(case, workers, seed=7, **more):
    dataset, options = CASES[case]()
    size = 1 if "batch_sampler" in options else 4
    options = {"batch_size": size, "num_workers": workers, "seed": seed, **options, **more}
    return RingLoader(dataset, **options)


def plain(batch):
    return [field.tolist() for field in batch]


def train(loader, first=0):
    """Every batch from epoch `first` on, and each moment's state with the batches before it."""
    batches, states = [], []

    def save():
        states.append((len(batches), json.dumps(loader.state_dict(), allow_nan=False)))

    with loader:
        for epoch in range(first, EPOCHS):
            save()
            loader.set_epoch(epoch)
            save()
            iterator = iter(loader)
            save()
            for batch in iterator:
                batches.append([epoch, *plain(batch)])
                save()
    return batches, states


def resume(case, workers, text):
    loader, state = build(case, workers, seed=99), json.loads(text)
    loader.load_state_dict(state)
    return train(loader, state["epoch"])

"""Datasets and helpers that several test folders use."""

import time

import numpy as np

from shmring import Field, RingLoader

SIDE = 128  # One float32 row of SIDE x SIDE is too big to be copied out.


class Numbered:
    """Sample `i` is an image full of `i`, and `i`."""

    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full((SIDE, SIDE), index, np.float32), index


class Filled:
    """`Numbered`, written in place."""

    spec = (Field((SIDE, SIDE), "float32"), Field((), "int64"))

    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def fill(self, index, out, rng):
        out[0][:] = index
        out[1] = index


class Computed:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def labels(batches):
    """The labels of numbered batches, each checked against its image."""
    found = []
    for images, numbers in batches:
        assert (np.asarray(images) == np.asarray(numbers)[:, None, None]).all()
        found += numbers.tolist()
    return found


def one_batch(samples, **options):
    """`samples` as one batch, made in a worker."""
    with RingLoader(samples, len(samples), num_workers=1, **options) as loader:
        (batch,) = loader
    return batch


def carried(batch, **options):
    """`batch` after its way through the ring."""
    with RingLoader([batch], None, num_workers=1, **options) as loader:
        (result,) = loader
    return result


def engine_of(owner):
    """A RingLoader's or a Pipeline's."""
    return getattr(owner, "_service", owner)._engine


def ring_of(owner):
    return engine_of(owner)._ring


def worker_pids(owner):
    """It waits for workers that their template has not forked yet."""
    engine = engine_of(owner)

    def list_pids():
        return [worker.process.pid for worker in engine._pool.workers if worker and worker.process]

    def have_all_started():
        if not hasattr(owner, "_service") and not all(list_pids()):  # A Pipeline polls by itself.
            engine.run(engine._pool.dead_workers)
        return all(list_pids())

    wait_until(have_all_started)
    return list_pids()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)

"""Counts the Python calls that the consumer makes for one batch, when the batch is ready.

The targets are 30 for an indexed dataset, and 60 for a `fill` dataset that 8 workers split.
"""

import sys
import time
from collections import Counter

import numpy as np

from shmring import Field, RingLoader

ROWS, BATCHES, WIDTH = 8, 700, 2048


class Indexed:
    def __len__(self):
        return 2 * ROWS * BATCHES

    def __getitem__(self, index):
        return np.full(WIDTH, index), index


class Filled(Indexed):
    spec = (Field(WIDTH, "int64"), Field((), "int64"))

    def fill(self, index, out, rng):
        out[0], out[1] = self[index]


def calls_per_batch(dataset, workers, step_seconds, batches=BATCHES):
    """By function. The consumer sleeps for `step_seconds` between batches."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call":
            calls[frame.f_code.co_name] += 1 / batches

    with RingLoader(dataset, ROWS, num_workers=workers) as loader:
        epoch = iter(loader)
        for _ in range(batches):
            next(epoch)
        sys.setprofile(count)
        for _ in range(batches - 1):
            next(epoch)
            time.sleep(step_seconds)
        next(epoch)
        sys.setprofile(None)
    return calls


if __name__ == "__main__":
    for name, dataset, workers in (("indexed", Indexed(), 2), ("fill", Filled(), 8)):
        ready, waiting = (calls_per_batch(dataset, workers, step).total() for step in (0.002, 0))
        print(f"{name}, {workers} workers: {ready:.1f} calls; {waiting:.1f} when it has to wait")

"""Stages whose every result can be checked: item i becomes a row of i's, and the result 2 * i."""

import os
import signal
import threading

import numpy as np

from shmring import Field, Pipeline

WIDTH = 10_000  # Even one row is a view of the slot, not a copy.
SPEC = {"x": Field((WIDTH,), "int32")}


def fill(item, out):
    if item == "bad":
        raise KeyError("no such thing")
    if item == "deadly":
        os.kill(os.getpid(), signal.SIGKILL)
    if item == "stuck":
        threading.Event().wait()
    out["x"][...] = item
    return item


def double(batch):
    return batch["x"] * 2


def checked(row, context):
    assert (row == 2 * context).all()
    return int(row[0])


def make(preprocess=fill, model=double, postprocess=checked, **options):
    options = {"spec": SPEC, "batch_size": 4, "num_workers": 2, **options}
    return Pipeline(preprocess, model, postprocess, **options)


def doubled(items):
    return [2 * item for item in items]


def frame(value, side=120):
    return np.full((side, side, 3), value, np.uint8)


class Watched:
    """A model that notes each batch's items, and waits while it is shut."""

    def __init__(self, shut=False):
        self.batches = []
        self.entered, self.open = threading.Event(), threading.Event()
        if not shut:
            self.open.set()

    def __call__(self, batch):
        self.batches.append(batch["x"][:, 0].tolist())
        self.entered.set()
        assert self.open.wait(60)
        return double(batch)


def fill_queue(pipe, model, max_queue):
    """Behind a shut model: three batches with its stage, three with the workers, and the queue."""
    futures = [pipe.submit([1] * 4) for _ in range(6 + max_queue // 4)]
    assert model.entered.wait(30)
    return futures

"""Datasets and loops that check every byte. They run over the stand-in and on a real GPU."""

import collections
import dataclasses
import time

import numpy as np
import torch

from shmring import RingLoader
from shmring._batch.header import ArraySpec
from shmring._output.choice import choose_output
from shmring._output.copier import HostCopy
from shmring._output.cupy_backend import CupyBackend
from shmring._output.torch_backend import TorchBackend
from tests.output.simulator import to_host

WIDTH = 5000  # Two rows are more than the staging thread leaves to the consumer.


class Rows:
    """Sample i is a row of i's, and i."""

    def __init__(self, length=24, width=WIDTH):
        self.length, self.width = length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.width, index, np.int32), index


class Box:
    """Hides its content from anything that walks containers."""

    def __init__(self, content):
        self.content = content


class Growing(Rows):
    """Later batches need larger slots."""

    def __getitem__(self, index):
        return np.full(WIDTH * 3 ** (index // 6), index, np.int32), index


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    values: object
    name: str


def medley():
    """A batch with every kind of leaf."""
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    return {
        "plain": grid,
        "permuted": grid.transpose(2, 0, 1),
        "strided": grid[:, ::2],
        "swapped": np.arange(5, dtype=">i4"),
        "scalar": np.array(7.5),
        "empty": np.empty((0, 4), np.int64),
        "flags": np.array([True, False]),
        "complex": np.array([1 + 2j], np.complex64),
        "tensor": torch.arange(6).reshape(2, 3).T,
        "nested": [Pair(np.uint8([1, 2]), None), Record(np.float16([3]), "three")],
        "words": np.array(["a", "bc"]),
        "box": Box((np.arange(WIDTH * 2), torch.ones(3))),
    }


def assert_medley(batch, backend):
    wanted = medley()
    for name in list(wanted)[:9]:
        found, due = to_host(batch[name]), np.asarray(wanted[name])
        assert not isinstance(batch[name], np.ndarray), name
        assert getattr(batch[name], "is_cuda", True), name
        assert (found.shape, found.dtype.name) == (due.shape, due.dtype.name), name
        assert (found == due).all(), name
    pair, record = batch["nested"]
    assert (to_host(pair.left).tolist(), pair.right) == ([1, 2], None)
    assert (to_host(record.values).tolist(), record.name) == ([3], "three")
    assert batch["words"].tolist() == ["a", "bc"]
    array, tensor = batch["box"].content
    assert type(array) is np.ndarray and array.flags.owndata
    assert (array == np.arange(WIDTH * 2)).all()
    assert tensor.is_cuda == (backend == "torch") and tensor.tolist() == [1, 1, 1]


def slow_staging(patch, seconds):
    """Make each copy of the staging thread start late. Returns the copies that are unfinished."""
    unfinished, create, run = [], HostCopy.__init__, HostCopy.run

    def noted(copy, pairs):
        create(copy, pairs)
        unfinished.append(copy)

    def late(copy):
        time.sleep(seconds)
        unfinished.remove(copy)
        run(copy)

    patch.setattr(HostCopy, "__init__", noted)
    patch.setattr(HostCopy, "run", late)
    return unfinished


def without_timing(patch):
    """A missing wait must show in the data, and not in a call that times an unfinished event."""
    for kind in (TorchBackend, CupyBackend):
        patch.setattr(kind, "seconds", lambda *_: 0.0)


def taken_slots(loader):
    ring = loader._engine._ring
    assert len(set(ring._free)) == len(ring._free), "A slot was released twice."
    return len(ring.slots) - len(ring._free)


def gpu_loader(output, dataset=None, pin_memory=False, **options):
    """A RingLoader, which can also have the outputs that only the torch drop-in asks for."""
    options = {"batch_size": 2, "num_workers": 1, "device": "cuda", **options}
    dataset = Rows() if dataset is None else dataset
    if output != "keep" and not pin_memory:
        return RingLoader(dataset, output=output, **options)
    device = options.pop("device")
    loader = RingLoader(dataset, **options)
    device, transform = None if pin_memory else device, options.get("device_transform")
    engine = loader._engine
    engine._output = choose_output(output, device, transform, "auto", pin_memory)
    engine._output.attach(engine._ring, engine._meter)
    return loader


def await_workers(loader):
    """Return once every batch under way is ready, so that the loader can look ahead."""
    engine = loader._engine

    def serve():
        while any(batch.outcome is None for batch in engine._queue):
            engine._sleep(0.005)
            engine._dispatcher.poll()

    engine.run(serve)
    for transfer in getattr(engine._output, "_transfers", ()):
        while transfer.host_copy and not transfer.host_copy.done:
            time.sleep(0.001)


def train(loader, step=lambda batch: batch[0] + 0):
    """Queue a kernel on each batch and drop it, never waiting for the device."""
    results, epoch = [], iter(loader)
    await_workers(loader)
    for batch in epoch:
        results.append(step(batch))
        del batch
        await_workers(loader)
    return results


def assert_rows(results, count=12, rows=2, plus=0):
    assert len(results) == count
    for number, result in enumerate(results):
        wanted = np.arange(number * rows, (number + 1) * rows)[:, None] + plus
        assert (to_host(result) == wanted).all(), f"Batch {number} is wrong."


def round_trip(backend):
    """Copy in, compute and copy out, each on its own stream."""
    wanted = np.arange(12, dtype=np.float32).reshape(3, 4)
    spec = ArraySpec(0, wanted.nbytes, wanted.dtype.str, wanted.shape)
    inward, compute, outward = (backend.stream() for _ in range(3))
    sent, back = backend.pinned(wanted.nbytes), backend.pinned(256 + wanted.nbytes)
    spec.stored(sent)[...] = wanted
    with backend.on(inward):
        array = backend.empty(spec)
        backend.copy_in(array, spec.stored(sent))
    started = backend.record(inward)
    backend.wait(compute, started)
    with backend.on(compute):
        result = backend.transpose(backend.clone(array * 2), (1, 0))
    backend.wait(outward, backend.record(compute))
    spec = backend.describe(result, 256)
    with backend.on(outward):
        backend.copy_out(spec.stored(back), result)
    ended = backend.record(outward)
    backend.synchronize(ended)
    assert backend.done(ended) and backend.seconds(started, ended) >= 0
    assert backend.is_array(result) and not backend.is_array(wanted)
    assert np.array_equal(spec.stored(back), wanted.T * 2)

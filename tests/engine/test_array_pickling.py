"""A memmap, a view or a tensor reaches the workers with its values, and is not copied for each."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from shmring import RingLoader
from shmring._engine.pickling import PickledProducer
from shmring._engine.producer import Producer
from shmring.torch import DataLoader
from tests.support import Computed

pytestmark = pytest.mark.core

VALUES = np.arange(240_000, dtype=np.float32).reshape(600, 20, 20)
VIEWS = {
    "whole": lambda array: array,
    "rows": lambda array: array[7:300],
    "reversed": lambda array: array[::-3, 1:, ::2],
    "transposed": lambda array: array.transpose(1, 0, 2),
    "plain array": np.asarray,
    "through a memoryview": lambda array: np.frombuffer(memoryview(array), np.int16, offset=6),
    "windows": lambda array: sliding_window_view(array.ravel(), 50)[::10],
    "broadcast": lambda array: np.broadcast_to(array[3], (900, 20, 20)),
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


def measure_pickle_bytes(value):
    producer = Producer()
    producer.value = value
    file = PickledProducer(producer, imports_script=False).get_file().file
    return os.fstat(file.fd).st_size


def load_in_worker(function):
    with RingLoader(Computed(1, lambda index: function()), None, num_workers=1) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_views_of_a_memmap_are_sent_as_its_file(path, mode):
    mapped = np.load(path, mode)
    views = {name: create_view(mapped) for name, create_view in VIEWS.items()}
    assert measure_pickle_bytes(views) < 5000
    actual = load_in_worker(lambda: {name: np.array(view) for name, view in views.items()})
    np.testing.assert_equal(actual, views)


def test_memmap_at_a_large_offset_keeps_its_attributes(path):
    mapped = np.memmap(path, np.uint8, "r", offset=70_001, shape=99)
    actual = load_in_worker(lambda: (mapped.tolist(), mapped.offset, mapped.filename, mapped.mode))
    assert actual == (mapped.tolist(), 70_001, mapped.filename, "r")


def test_memmap_keeps_its_content_when_its_file_is_replaced(path):
    mapped = np.load(path, "r")
    path.unlink()
    np.save(path, -VALUES)
    assert measure_pickle_bytes(mapped) < 5000
    assert np.array_equal(load_in_worker(lambda: np.array(mapped)), VALUES)


def test_private_change_to_a_memmap_reaches_the_worker(path):
    mapped = np.load(path, "c")
    mapped[500] = -1
    assert np.array_equal(load_in_worker(lambda: np.array(mapped)), mapped)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_drop_ins_sample_may_change_its_memmap_as_under_torch(path, mode):
    def load_negated(index):
        row = mapped[index]
        row *= -1
        return np.asarray(row)

    mapped = np.load(path, mode)
    loader = DataLoader(Computed(4, load_negated), 4, num_workers=1)
    for _ in range(2):
        assert np.array_equal(next(iter(loader)), -VALUES[:4])
    assert np.array_equal(np.load(path), VALUES)


@pytest.mark.parametrize("name", ["windows", "broadcast"])
def test_overlapping_view_is_not_expanded(name):
    view = VIEWS[name](VALUES)
    assert measure_pickle_bytes(view) < VALUES.nbytes + 5000 < view.nbytes
    assert np.array_equal(load_in_worker(lambda: np.array(view)), view)


def test_large_array_costs_a_worker_no_anonymous_memory():
    def measure_anonymous_mib(array):
        array.sum()
        summary = Path("/proc/self/smaps_rollup").read_text()
        return int(re.search(r"Anonymous: +(\d+)", summary)[1]) / 1024

    small, large = np.ones(1), np.ones(100 << 17)
    baseline = load_in_worker(lambda: measure_anonymous_mib(small))
    assert load_in_worker(lambda: measure_anonymous_mib(large)) < baseline + 25


def test_many_tensors_need_no_shared_memory_and_views_share_their_storage():
    table = torch.arange(400_000.0).reshape(1000, 400)
    tensors = [*table, *(torch.full((400,), float(index)) for index in range(1000))]
    assert measure_pickle_bytes(list(table)) < 2 * table.nbytes
    with RingLoader(tensors, 2000, num_workers=1) as loader:
        assert torch.equal(next(iter(loader)), torch.stack(tensors))
    assert not any(tensor.is_shared() for tensor in tensors)

import multiprocessing
import os
import subprocess
import sys
import traceback

import pytest

import shmring
from shmring import RingLoader, ShmringError
from tests.support import Computed, Filled, labels

pytestmark = pytest.mark.core

methods = pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])

NOTEBOOK = """
import collections, multiprocessing, sys
import numpy as np
from shmring import RingLoader

Pair = collections.namedtuple("Pair", "x note")
Key = collections.namedtuple("Key", "index")
class Note: pass
class Oops(Exception): pass

class Data:
    calls = None
    def __getitem__(self, key):
        assert type(key) is Key
        self.calls.value += 1
        if key.index == 2:
            raise Oops("two")
        return Pair(np.full(3, self.scale(key.index)), Note())

data = Data()
data.scale, data.calls = lambda i: 10 * i, multiprocessing.get_context(sys.argv[1]).Value("i")
keys = list(map(Key, range(3)))
with RingLoader(data, 2, sampler=keys, num_workers=1, start_method=sys.argv[1]) as loader:
    epoch = iter(loader)
    batch = next(epoch)
    assert type(batch) is Pair and type(batch.note[0]) is Note
    try:
        next(epoch)
    except Oops:
        print(batch.x[:, 0], data.calls.value)
"""

POOLS = """
import cv2, numpy as np, threadpoolctl, torch
from shmring import RingLoader

def work():
    cv2.GaussianBlur(np.ones((1000, 1000), "f4"), (9, 9), 2)
    np.ones((300, 300)) @ np.ones((300, 300))
    (torch.ones(300, 300) @ torch.ones(300, 300)).repeat(3, 3).exp()
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return max(cv2.getNumThreads(), torch.get_num_threads(), *pools)

class Data(list):
    def __getitem__(self, index):
        return work()

cv2.setNumThreads(4), torch.set_num_threads(4), threadpoolctl.threadpool_limits(4)
before = work()
for method in ("fork", "spawn"):
    with RingLoader(Data([0, 0]), 2, num_workers=1, start_method=method, timeout=60) as loader:
        print(next(iter(loader)))
assert work() == before == 4
"""


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-", *arguments], input=script, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@methods
def test_lambdas_and_notebook_classes_keep_their_identity(method):
    assert run(NOTEBOOK, method) == "[ 0 10] 3\n"


@methods
def test_fill_works_under_each_start_method(method):
    with RingLoader(Filled(), 8, num_workers=2, start_method=method) as loader:
        assert labels(loader) == list(range(40))


def test_thread_pools_are_capped_even_after_the_parent_used_them():
    assert run(POOLS) == "[1 1]\n[1 1]\n"


def test_unpicklable_dataset_is_an_error_under_spawn():
    with open(os.devnull, "w") as file, pytest.raises(TypeError, match="cannot be sent"):
        list(RingLoader([file], start_method="spawn", num_workers=1))
    assert not [p for p in multiprocessing.active_children() if p.name.startswith("shmring")]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"threads_per_worker": 3}])
def test_exception_arrives_at_its_batch_and_the_epoch_goes_on(options):
    def make(index):
        if index in (5, 7):
            raise FileNotFoundError(2, "gone", f"{index}.jpg")
        return index

    with RingLoader(Computed(12, make), 4, **options) as loader:
        epoch = iter(loader)
        assert next(epoch).tolist() == [0, 1, 2, 3]
        with pytest.raises(FileNotFoundError) as caught:
            next(epoch)
        assert next(epoch).tolist() == [8, 9, 10, 11]
    text = "".join(traceback.format_exception(caught.value))
    assert caught.value.filename == "5.jpg" and "sample 5" in text and "in make" in text


def test_stop_iteration_from_a_sample_does_not_end_the_epoch():
    with (
        RingLoader(Computed(4, lambda _: next(iter(()))), 2) as loader,
        pytest.raises(ShmringError, match="StopIteration"),
    ):
        list(loader)


def test_worker_init_fn_runs_first_and_its_exception_arrives():
    def start(worker):
        shmring.get_worker_info().dataset[:] = [worker + 10] * 2

    with RingLoader([0, 0], num_workers=2, worker_init_fn=start) as loader:
        assert sorted(batch.item() for batch in loader) == [10, 11]
    with (
        RingLoader([0], worker_init_fn=lambda _: 1 / 0) as loader,
        pytest.raises(ZeroDivisionError),
    ):
        list(loader)


class Bulk(list):
    def __getitems__(self, keys):
        return [100 // self[key] + len(keys) for key in keys]


def test_getitems_is_honoured_and_its_bad_sample_is_named():
    with RingLoader(Bulk([1, 2, 4, 0]), 2, num_workers=1) as loader:
        epoch = iter(loader)
        assert next(epoch).tolist() == [102, 52]
        with pytest.raises(ZeroDivisionError) as caught:
            next(epoch)
    assert "sample 3" in str(caught.value.__cause__)

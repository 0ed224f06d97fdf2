"""Row threads work across batches, and threads of the user's may share an iterator."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import StackDataset, Subset

import shmring.torch
from shmring import Field, RingLoader, WorkerTimeoutError
from tests.engine.support import At, Noisy, hang, run
from tests.support import Computed, Numbered, labels, wait_until

pytestmark = pytest.mark.core

ROWS = 4


class WaitsForALaterBatch:
    """Sample 0 ends only once a sample of the second batch has begun in the same worker."""

    def __init__(self):
        self.later = threading.Event()

    def __len__(self):
        return 6 * ROWS

    def __getitem__(self, index):
        if index == ROWS:
            self.later.set()
        assert index or self.later.wait(30), "the threads met at the end of the batch"
        return index


class FillWaitsForALaterBatch(WaitsForALaterBatch):
    spec = (Field((), "int64"),)

    def fill(self, index, out, rng):
        out[0] = self[index]


@pytest.mark.parametrize(
    "make",
    [
        WaitsForALaterBatch,
        FillWaitsForALaterBatch,
        lambda: Subset(Subset(WaitsForALaterBatch(), range(24)), range(24)),
        lambda: StackDataset(WaitsForALaterBatch()),
    ],
    ids=["indexed", "fill", "Subset", "StackDataset"],
)
def test_threads_go_on_to_the_next_batch_and_the_order_stays(make):
    options = {"num_workers": 1, "threads_per_worker": ROWS, "start_method": "fork"}
    with RingLoader(make(), ROWS, **options) as loader:
        assert np.concatenate([np.ravel(batch) for batch in loader]).tolist() == list(range(24))


class Bulk:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        raise AssertionError("a dataset that batches was asked for one sample")

    def __getitems__(self, keys):
        return [(key, len(keys), threading.current_thread().name) for key in keys]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda d: Subset(d, range(24))])
def test_getitems_that_really_batches_gets_whole_batches_on_one_thread(wrap):
    with RingLoader(wrap(Bulk()), 6, num_workers=1, threads_per_worker=4) as loader:
        keys, counts, threads = map(np.concatenate, zip(*loader, strict=True))
    assert keys.tolist() == list(range(24)) and set(counts) == {6} and len(set(threads)) == 1


def test_collate_fn_runs_on_the_thread_that_ran_worker_init_fn():
    local = threading.local()
    options = {"worker_init_fn": lambda _: vars(local).update(offset=100), "start_method": "fork"}
    options |= {"collate_fn": lambda samples: samples[0] + local.offset, "threads_per_worker": 4}
    with RingLoader(range(12), 4, num_workers=1, **options) as loader:
        assert list(loader) == [100, 104, 108]


def test_threads_work_in_a_loader_that_starts_after_the_main_thread_has_ended(tmp_path):
    main = """
        import concurrent.futures.thread
        def train():
            threading.main_thread().join()
            say(len(list(RingLoader(range(12), 4, num_workers=1, threads_per_worker=2))))
        threading.Thread(target=train).start()
    """
    assert run(tmp_path, main) == ["3"]


def test_a_timeout_shows_the_stuck_thread_and_not_the_idle_ones():
    options = {"threads_per_worker": 20, "timeout": 1, "start_method": "fork"}
    with RingLoader(Noisy(40, At({1}, hang)), 2, num_workers=1, **options) as loader:
        with pytest.raises(WorkerTimeoutError, match="in hang") as raised:
            list(loader)
        assert str(raised.value).count("most recent call first") <= 2


class Draws:
    spec = (Field((), "float64"), Field((), "int64"))

    def __len__(self):
        return 50

    def set_epoch(self, epoch):
        self.epoch = epoch

    def fill(self, index, out, rng):
        before = self.epoch
        threading.Event().wait(rng.random() / 2000)
        out[0], out[1] = rng.random(), 100 * before + self.epoch


def test_threads_change_neither_the_draws_nor_the_epoch_that_a_sample_sees():
    def epochs(**options):
        with RingLoader(Draws(), 8, shuffle=True, seed=3, **options) as loader:
            return [[[field.tolist() for field in batch] for batch in loader] for _ in range(3)]

    assert epochs(num_workers=2, threads_per_worker=5) == epochs(num_workers=0)


def test_a_stalled_sample_of_a_fill_dataset_does_not_leave_the_other_workers_idle():
    furthest = multiprocessing.RawValue("q")

    class Stalls:
        spec = (Field((), "int64"),)

        def __len__(self):
            return 200

        def fill(self, index, out, rng):
            furthest.value = max(furthest.value, index)
            if index == 10:  # The usual window ends at sample 18.
                wait_until(lambda: furthest.value > 60)
            out[0] = index

    with RingLoader(Stalls(), 2, num_workers=2, start_method="fork") as loader:
        assert np.concatenate([batch[0] for batch in loader]).tolist() == list(range(200))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [RingLoader, shmring.torch.DataLoader])
def test_threads_that_share_an_iterator_get_each_sample_once(kind, workers):
    loader = kind(Numbered(), 4, shuffle=True, num_workers=workers)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(15):
            shares = pool.map(labels, [iter(loader)] * 3)
            assert sorted(label for share in shares for label in share) == list(range(40))
    loader.close()


def test_threads_may_share_forever():
    with RingLoader(Computed(10, int), 1, num_workers=2) as loader, ThreadPoolExecutor(4) as pool:
        stream = loader.forever()
        drawn = list(pool.map(lambda _: next(stream).item(), range(200)))
    assert sorted(drawn) == sorted(list(range(10)) * 20)

import gc
import itertools
import multiprocessing
import os

import numpy as np
import pytest
import torch

from shmring import RingLoader
from tests.support import Filled, Numbered, labels

pytestmark = pytest.mark.core


@pytest.fixture(params=[Numbered, Filled])
def dataset(request):
    return request.param(120)


@pytest.fixture(autouse=True)
def no_cycle_collection():
    gc.disable()
    yield
    gc.enable()


def in_ring(array):
    address = array.ctypes.data
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "shmring" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def test_plain_loop_gets_writable_views_and_copies_nothing(dataset):
    with RingLoader(dataset, 4, num_workers=2, prefetch=4) as loader:
        for _ in range(3):
            for images, numbers in loader:
                assert in_ring(images) and images.flags.writeable
                assert not in_ring(numbers)
        assert loader.stats().copied_out == 0
        assert loader.stats().ring_slots <= 6


def test_whole_epoch_can_be_held_past_close(dataset):
    with RingLoader(dataset, 4, num_workers=2, prefetch=4) as loader:
        held = list(loader)
        assert labels(loader) == list(range(120))
        assert loader.stats().copied_out >= 26
        assert loader.stats().ring_slots <= 12
    assert labels(held) == list(range(120))


def test_cycle_repeats_the_same_batches(dataset):
    with RingLoader(dataset, 4, num_workers=2) as loader:
        assert labels(itertools.islice(itertools.cycle(loader), 90)) == list(range(120)) * 3


def test_collected_labels_hold_no_slot(dataset):
    with RingLoader(dataset, 4, num_workers=2) as loader:
        kept = [numbers for _, numbers in loader]
        assert loader.stats().copied_out == 0
    assert np.concatenate(kept).tolist() == list(range(120))


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t[1:2, ::2],
        lambda t: t.detach()[1],
        lambda t: t.numpy()[1],
        lambda t: np.asarray(memoryview(t.numpy()[1])),
        lambda t: np.from_dlpack(t[1]),
        lambda t: torch.from_dlpack(t.numpy())[1],
        lambda t: torch.empty(0).set_(t.untyped_storage()).view(t.shape)[1],
    ],
)
def test_kept_view_survives_later_epochs(dataset, keep):
    with RingLoader(dataset, 4, num_workers=2, output="torch") as loader:
        kept = keep(next(iter(loader))[0])
        for _ in range(2):
            assert len(labels(loader)) == 120
    assert (kept == 1).all()


def test_batch_saved_for_backward_is_unchanged(dataset):
    weight = torch.ones((), requires_grad=True)
    with RingLoader(dataset, 4, num_workers=2, output="torch") as loader:
        loss = sum((images * weight).mean() for images, _ in loader)
    loss.backward()
    assert weight.grad == sum(range(120)) / 4


def test_writing_into_a_batch_harms_no_other(dataset):
    with RingLoader(dataset, 4, num_workers=2) as loader:
        for number, batch in enumerate(loader):
            assert labels([batch]) == list(range(4 * number, 4 * number + 4))
            batch[0][:] = -1


def test_holding_a_window_of_batches_soon_stops_copying(dataset):
    with RingLoader(dataset, 4, num_workers=2) as loader:

        def accumulate():
            epoch = iter(loader)
            while window := list(itertools.islice(epoch, 10)):
                assert len(labels(window)) == 40
                del window

        accumulate()
        before = loader.stats().copied_out
        accumulate()
        assert loader.stats().copied_out == before > 0


def test_batch_inherited_by_a_fork_outlives_the_parents_reference(dataset):
    go = multiprocessing.get_context("fork").Semaphore(0)
    with RingLoader(dataset, 4, num_workers=2) as loader:
        batch = next(iter(loader))
        if (pid := os.fork()) == 0:
            go.acquire(timeout=60)
            os._exit(0 if (batch[0][3] == 3).all() else 1)
        del batch
        assert len(labels(loader)) == 120
        go.release()
        assert os.waitpid(pid, 0)[1] == 0

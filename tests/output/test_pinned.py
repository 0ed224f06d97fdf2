"""pin_memory=True without a device."""

import threading

import numpy as np
import pytest
import torch

from shmring._output.copier import HostCopy
from tests.output.scenarios import (
    Box,
    Pair,
    Rows,
    assert_rows,
    gpu_loader,
    medley,
    slow_staging,
    taken_slots,
    train,
)
from tests.output.simulator import SCHEDULES

pytestmark = pytest.mark.rest


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_users_own_asynchronous_copy_may_outlive_the_batch(cuda, schedule):
    def step(batch):
        assert all(field.is_pinned() and not field.is_cuda for field in batch)
        return batch[0].to("cuda", non_blocking=True)

    cuda.schedule = schedule
    with gpu_loader("torch", pin_memory=True) as loader:
        assert_rows(train(loader, step))
        assert loader.stats().pinning == "pin_memory"
        loader.restart()
        assert taken_slots(loader) == 0
    assert cuda.registrations == cuda.pageable_copies == 0


def test_batch_is_whole_at_hand_over(cuda, monkeypatch):
    slow_staging(monkeypatch, 0.03)
    with gpu_loader("torch", Rows(12), pin_memory=True) as loader:
        assert_rows([rows.clone() for rows, _ in loader], 6)


def test_bytes_are_copied_off_the_consumers_thread(cuda, monkeypatch):
    threads, run = set(), HostCopy.run
    monkeypatch.setattr(
        HostCopy, "run", lambda copy: (threads.add(threading.get_ident()), run(copy))
    )
    with gpu_loader("torch", pin_memory=True) as loader:
        assert_rows([rows for rows, _ in loader])
    assert len(threads) == 1 and threading.get_ident() not in threads
    assert cuda.threads <= {"MainThread"}


def test_only_tensors_are_pinned(cuda):
    item = {**medley(), "brain": torch.tensor([1.5, -2], dtype=torch.bfloat16)}
    with gpu_loader("keep", [item], batch_size=None, pin_memory=True) as loader:
        (batch,) = loader
    for name, wanted in item.items():
        if isinstance(wanted, np.ndarray):
            assert type(batch[name]) is np.ndarray and batch[name].dtype == wanted.dtype
            assert np.array_equal(batch[name], wanted)
        elif isinstance(wanted, torch.Tensor):
            assert batch[name].is_pinned() and batch[name].stride() == wanted.stride()
            assert batch[name].dtype == wanted.dtype and torch.equal(batch[name], wanted)
    assert batch["box"].content[1].is_pinned()


class Pinnable(Box):
    def pin_memory(self):
        return ("pinned", self.content.pin_memory())


def test_objects_own_pin_memory_is_called(cuda):
    item = {"deep": [Pair(Pinnable(torch.arange(3)), "text")]}
    with gpu_loader("keep", [item], batch_size=None, pin_memory=True) as loader:
        (batch,) = loader
    (pair,) = batch["deep"]
    assert (type(pair), pair.left[0], pair.right) == (Pair, "pinned", "text")
    assert pair.left[1].is_pinned() and pair.left[1].tolist() == [0, 1, 2]


def test_fault_in_pin_memory_comes_at_its_batch(cuda):
    items = [Pinnable(torch.ones(1)), Pinnable(None), Pinnable(torch.zeros(1))]
    with gpu_loader("keep", items, batch_size=None, pin_memory=True) as loader:
        epoch = iter(loader)
        assert next(epoch)[1].item() == 1
        with pytest.raises(AttributeError, match="pin_memory"):
            next(epoch)
        assert next(epoch)[1].item() == 0

"""No legal order of the queued work gives a wrong batch. test_mutants.py reuses these tests."""

import gc
import mmap
import threading
import time

import numpy as np
import pytest
import torch

from shmring._batch.spec import Field, layout_of
from shmring._engine.records import PendingBatch
from shmring._output.choice import choose_backend
from shmring._output.transfer import Transfer
from shmring._output.upload import Uploader
from shmring._slots.slots import SlotTable
from tests.output.scenarios import (
    WIDTH,
    Box,
    Growing,
    Rows,
    assert_rows,
    await_workers,
    gpu_loader,
    slow_staging,
    taken_slots,
    train,
)
from tests.output.simulator import BACKENDS, SCHEDULES, to_host

pytestmark = pytest.mark.rest

both_backends = pytest.mark.parametrize("backend", BACKENDS)
both_modes = pytest.mark.parametrize("pinning", ["register", "stage"])


@both_backends
@both_modes
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_byte_arrives(cuda, backend, pinning, schedule):
    cuda.schedule = schedule
    with gpu_loader(backend, pinning=pinning) as loader:
        assert_rows(train(loader))
        assert_rows(train(loader))
        assert loader.stats().pinning == pinning
    assert cuda.pageable_copies == 0
    assert bool(cuda.registrations) == (pinning == "register")


@both_backends
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_opaque_result_of_a_transform_is_not_overwritten(cuda, backend, schedule):
    cuda.schedule = schedule
    with gpu_loader(backend, device_transform=lambda batch: Box(batch[0] + 1)) as loader:
        assert_rows(train(loader, lambda box: box.content + 0), plus=1)


@both_backends
def test_transform_sees_what_the_consumer_queued_before(cuda, backend):
    cuda.schedule = "copies early"
    with gpu_loader(backend) as other:
        constant = next(iter(other))[1][1] * 100
    with gpu_loader(backend, device_transform=lambda batch: (batch[0] + constant,)) as loader:
        assert_rows(train(loader), plus=100)


class Doubled:
    """Computes on the device as it is unpickled, as a sparse tensor may."""

    def __init__(self, samples):
        self.half = torch.from_numpy(np.stack([row for row, _ in samples]))

    def __setstate__(self, state):
        self.content = state["half"] + 0


def test_array_made_while_rebuilding_an_object_is_not_overwritten(cuda):
    cuda.schedule = "copies early"
    with gpu_loader("torch", collate_fn=Doubled) as loader:
        assert_rows(train(loader, lambda batch: batch.content + 0))


@both_backends
@pytest.mark.parametrize("schedule", ["copies early", "copies late"])
def test_consumer_may_change_streams_between_batches(cuda, backend, schedule):
    cuda.schedule = schedule
    library, results = choose_backend(backend, "cuda"), []
    streams = [library.stream() for _ in range(3)]
    for stream in streams:
        cuda.stream_of(stream).consumer = True
    with gpu_loader(backend) as loader:
        epoch = iter(loader)
        for number in range(12):
            await_workers(loader)
            with library.on(streams[number % 3]):
                results.append(next(epoch)[0] + 0)
                assert library.current_stream() == streams[number % 3]
        cuda.synchronize()
        assert_rows(results)


@both_backends
@both_modes
def test_kept_batches_survive_the_next_epoch_and_close(cuda, backend, pinning):
    with gpu_loader(backend, pinning=pinning, shuffle=False) as loader:
        kept = train(loader, lambda batch: batch[0][:, :9])
        train(loader)
    assert_rows(kept)


@both_backends
@both_modes
@pytest.mark.parametrize("transform", [None, lambda batch: (batch[0] + 0,)])
def test_next_copy_is_queued_and_independent_of_this_step(cuda, backend, pinning, transform):
    steps = []
    with gpu_loader(
        backend, pinning=pinning, prefetch=4, device_transform=transform, dataset=Rows(40)
    ) as loader:
        epoch = iter(loader)
        for number in range(10):
            await_workers(loader)
            next(epoch)
            cuda.launch(lambda: steps.append(None))
            if number:
                assert cuda.copies == 2 * (number + 2)
            assert len(cuda.pending_copies) <= 2 * 2
            loader._engine._output._stream.synchronize()
            assert len(steps) <= number


@both_backends
@both_modes
def test_two_batches_at_most_are_in_flight(cuda, backend, pinning):
    with gpu_loader(backend, pinning=pinning, prefetch=6) as loader:
        assert max(train(loader, lambda _: len(cuda.pending_copies))) == 2 * 2


def test_device_memory_is_bounded_behind_a_slow_step(cuda):
    cuda.schedule = "copies early"
    with gpu_loader("torch", Rows(80)) as loader:
        addresses = train(loader, lambda batch: cuda.busy(0) or batch[0].data_ptr())
    assert len(set(addresses)) <= 8


@both_backends
@both_modes
@pytest.mark.parametrize("schedule", ["late", "copies early"])
def test_slots_may_grow(cuda, backend, pinning, schedule):
    cuda.schedule = schedule
    with gpu_loader(backend, Growing(), pinning=pinning) as loader:
        assert_rows(train(loader))
        assert len(cuda.registered) <= loader.stats().ring_slots
    assert cuda.pageable_copies == 0


@both_backends
@pytest.mark.parametrize("pinning", ["auto", "register"])
def test_slots_may_get_new_memory(cuda, backend, pinning):
    def step(batch):
        for pending in loader._engine._queue:
            if pending.slot is not None:
                pending.slot.shared = True
        return batch[0] + 0

    with gpu_loader(backend, pinning=pinning) as loader:
        assert_rows(train(loader, step))
        assert any(slot.serial for slot in loader._engine._ring.slots)
        assert (cuda.registrations > 6) == (pinning == "register")


@both_backends
def test_batch_taken_just_before_a_break_stays_right(cuda, backend):
    def first_batches(output, **options):
        kept = []
        with gpu_loader(output, Rows(200), shuffle=True, seed=1, **options) as loader:
            for _ in range(4):
                epoch = iter(loader)
                await_workers(loader)
                kept.append(next(epoch)[0])
        return kept

    wanted = first_batches("numpy", device=None)
    assert np.array_equal([to_host(rows) for rows in first_batches(backend)], wanted)


def test_staged_batch_is_whole_before_it_is_sent(cuda, monkeypatch):
    cuda.schedule = "early"
    slow_staging(monkeypatch, 0.03)
    with gpu_loader("torch", Rows(12), pinning="stage") as loader:
        assert_rows([rows for rows, _ in loader], 6)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_slots_are_not_released_under_the_staging_thread(cuda, monkeypatch, pin_memory):
    unfinished = slow_staging(monkeypatch, 0.15)
    with gpu_loader("torch", pinning="stage", pin_memory=pin_memory) as loader:
        epoch = iter(loader)
        await_workers(loader)
        next(epoch)
        loader._engine._output.reset()
        assert not unfinished


def test_closed_uploader_leaves_no_copy_running(cuda, monkeypatch):
    unfinished = slow_staging(monkeypatch, 0.2)
    ring, batch = SlotTable(), PendingBatch()
    batch.slot, batch.header = ring.acquire(), layout_of((Field((WIDTH,), "int32"),), 4).header
    batch.slot.segment.reserve(batch.header.nbytes)
    uploader = Uploader(choose_backend("torch", "cuda"), "stage")
    uploader.prepare(Transfer(batch))
    uploader.close()
    ring.close()
    assert not unfinished


def test_interrupted_close_does_not_unmap_registered_memory(cuda):
    def interrupt():
        cuda.on_call = None
        raise KeyboardInterrupt

    loader = gpu_loader("torch")
    next(iter(loader))
    cuda.on_call = interrupt
    with pytest.raises(KeyboardInterrupt):
        loader.close()
    cuda.synchronize()
    assert cuda.registered and not cuda.violations
    del loader  # That finishes the close.
    gc.collect()
    cuda.synchronize()
    assert not cuda.registered and not cuda.violations


def test_registration_reports_its_own_outcome(cuda):
    cuda.refusals = lambda _: time.sleep(0.2) is None
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    with pytest.raises(RuntimeError, match="CUDA error 1"):
        choose_backend("torch", "cuda").register(memory)


def test_interrupted_registration_is_undone(cuda, monkeypatch):
    def interrupt(thread, timeout=None):
        monkeypatch.undo()
        helpers.append(thread)
        raise KeyboardInterrupt

    cuda.refusals, helpers = lambda _: time.sleep(0.2), []
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    backend = choose_backend("torch", "cuda")
    monkeypatch.setattr(threading.Thread, "join", interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.register(memory)
    backend.unregister(memory)
    helpers[0].join()
    assert cuda.registrations == 1 and not cuda.registered


@both_modes
@pytest.mark.parametrize(("backend", "first"), [("torch", 1), ("cupy", 3)])
def test_interrupt_at_a_cuda_call_leaves_no_slot_taken(cuda, backend, pinning, first):
    def interrupt():
        if cuda.calls >= due and threading.current_thread() is threading.main_thread():
            cuda.on_call = None
            raise KeyboardInterrupt

    with gpu_loader(backend, pinning=pinning, start_method="fork") as loader:
        for calls in range(first, 70, 5):
            epoch = iter(loader)
            await_workers(loader)
            due, cuda.on_call = cuda.calls + calls, interrupt
            with pytest.raises(KeyboardInterrupt):
                list(epoch)
            loader.restart()
            assert not cuda.pending_copies and taken_slots(loader) == 0
        assert_rows(train(loader))

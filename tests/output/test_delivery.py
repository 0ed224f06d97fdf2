"""What arrives on the device, and what happens when something goes wrong on the way."""

import contextlib
import gc
import os
import signal
import subprocess
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from shmring import BatchError, DeviceError, Field, RingLoader, WorkerDiedError
from shmring._engine.polled import PolledEngine
from shmring._os import forks
from shmring._output.choice import choose_backend
from shmring.vision import Normalize
from tests import stand_in
from tests.output.scenarios import (
    WIDTH,
    Rows,
    assert_medley,
    assert_rows,
    await_workers,
    gpu_loader,
    medley,
    taken_slots,
    train,
)
from tests.output.simulator import BACKENDS, to_host
from tests.support import worker_pids

pytestmark = pytest.mark.rest

both_backends = pytest.mark.parametrize("backend", BACKENDS)
both_modes = pytest.mark.parametrize("pinning", ["register", "stage"])


@both_backends
@both_modes
def test_any_batch_arrives(cuda, backend, pinning):
    items = [medley(), None, {"text": "no arrays"}, medley()]
    with gpu_loader(backend, items, batch_size=None, pinning=pinning) as loader:
        first, nothing, text, last = loader
    assert (nothing, text) == (None, {"text": "no arrays"})
    assert_medley(first, backend)
    assert_medley(last, backend)


def test_bfloat16_and_memory_order_are_kept(cuda):
    images = torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    with gpu_loader("auto", [images], batch_size=None) as loader:
        (batch,) = loader
    assert batch.is_cuda and (batch.dtype, batch.stride()) == (torch.bfloat16, images.stride())
    assert torch.equal(batch.cpu(), images)


def test_cupy_refuses_bfloat16_at_its_batch(cuda):
    items = [torch.ones(2).bfloat16(), torch.ones(2)]
    with gpu_loader("cupy", items, batch_size=None) as loader:
        epoch = iter(loader)
        with pytest.raises(BatchError, match="bfloat16 tensor, and CuPy has no such dtype"):
            next(epoch)
        assert to_host(next(epoch)).tolist() == [1, 1]


def test_keep_moves_only_tensors(cuda):
    with gpu_loader("keep", [medley()], batch_size=None) as loader:
        (batch,) = loader
    assert batch["tensor"].is_cuda and batch["box"].content[1].is_cuda
    assert to_host(batch["tensor"]).tolist() == medley()["tensor"].tolist()
    for name in ("plain", "permuted", "swapped"):
        assert type(batch[name]) is np.ndarray and np.array_equal(batch[name], medley()[name])


def test_packed_sequence_keeps_its_sizes_on_the_host(cuda):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    with gpu_loader("torch", [packed], batch_size=None) as loader:
        (batch,) = loader
    assert batch.data.is_cuda and not batch.batch_sizes.is_cuda
    assert batch.batch_sizes.tolist() == [2, 2, 1]


def test_batch_made_ahead_in_inference_mode_can_be_trained_on(cuda):
    with gpu_loader("torch") as loader:
        epoch = iter(loader)
        await_workers(loader)
        with torch.inference_mode():
            next(epoch)
        assert not next(epoch)[0].is_inference()


class Filled:
    spec = (Field((WIDTH,), "int32"),)

    def __len__(self):
        return 24

    def fill(self, index, out, rng):
        out[0][:] = index


class Stream:
    def __iter__(self):
        return iter(Rows()[index] for index in range(24))


@both_modes
@pytest.mark.parametrize(("dataset", "workers"), [(Filled(), 2), (Stream(), 1), (Rows(), 0)])
def test_every_kind_of_dataset_arrives(cuda, dataset, workers, pinning):
    with gpu_loader("torch", dataset, num_workers=workers, pinning=pinning) as loader:
        assert_rows(train(loader))
        assert_rows(train(loader))


@both_backends
def test_batches_go_to_the_device_named(cuda, backend):
    with gpu_loader(backend, device="cuda:1") as loader:
        rows, _ = next(iter(loader))
        assert cuda.device() == 0
        assert getattr(rows.device, "id", None) == 1 or rows.device.index == 1
        with cuda.on_device(1):
            assert_rows([rows], 1)


@both_backends
def test_plain_cuda_is_the_device_current_at_the_first_batch(cuda, backend):
    with gpu_loader(backend) as loader:
        assert cuda.calls == 0
        epoch = iter(loader)
        with cuda.on_device(1):
            next(epoch)
        device = next(epoch)[0].device
        assert getattr(device, "id", None) == 1 or device.index == 1


def test_normalize_on_the_device_equals_normalize_on_the_host(cuda):
    images = list(np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), np.uint8))
    results = []
    for device in ("cuda", "cpu"):
        with gpu_loader("auto", images, device=device, device_transform=Normalize()) as loader:
            results.append(np.stack([to_host(batch) for batch in loader]))
    assert results[0].shape == (4, 2, 3, 6, 5) and np.allclose(*results, atol=1e-5)


def test_transform_changed_between_epochs_applies_from_the_first_batch(cuda):
    plus = 0
    with gpu_loader("torch", device_transform=lambda batch: (batch[0] + plus,)) as loader:
        assert_rows(train(loader))
        plus = 5
        assert_rows(train(loader), plus=5)


def test_saved_state_leaves_out_what_was_copied_ahead(cuda):
    with gpu_loader("torch", seed=0) as loader:
        epoch = iter(loader)
        await_workers(loader)
        next(epoch)
        loader.load_state_dict(loader.state_dict())
        assert [to_host(indices)[0] for _, indices in loader] == list(range(2, 24, 2))


@both_backends
@pytest.mark.parametrize("refused", [1, 3])
def test_auto_falls_back_to_staging_and_kernels_still_run(cuda, backend, refused):
    cuda.refusals = lambda number: number >= refused
    with gpu_loader(backend) as loader:
        assert loader.stats().pinning is None
        assert_rows(train(loader))
        assert loader.stats().pinning == "stage"
    assert (cuda.registrations, cuda.pageable_copies) == (refused, 0)


@both_backends
def test_refused_registration_is_an_error_when_it_was_demanded(cuda, backend):
    cuda.refusals = lambda _: True
    with gpu_loader(backend, pinning="register") as loader:
        with pytest.raises(DeviceError, match=r'page-lock a slot of [\d,]+ bytes.*"stage"'):
            next(iter(loader))
        loader.restart()
        assert taken_slots(loader) == 0


class Faulty(Rows):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def __getitem__(self, index):
        if index == 4:
            self.act()
        return super().__getitem__(index)


def outcomes(loader):
    """Each batch's first index, or the type of the exception in its place."""
    found, epoch = [], iter(loader)
    while True:
        await_workers(loader)
        try:
            found.append(int(to_host(next(epoch)[0])[0, 0]))
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


@both_modes
def test_datasets_exception_keeps_its_place(cuda, pinning):
    with gpu_loader("torch", Faulty(lambda: 1 / 0), pinning=pinning, prefetch=4) as loader:
        assert outcomes(loader) == [0, 2, ZeroDivisionError, *range(6, 24, 2)]


@both_backends
def test_transforms_exception_keeps_its_place(cuda, backend):
    def transform(batch):
        calls.append(None)
        return batch if len(calls) != 3 else {}["missing"]

    calls = []
    with gpu_loader(backend, device_transform=transform) as loader:
        assert outcomes(loader) == [0, 2, KeyError, *range(6, 24, 2)]
        assert cuda.stream_of(choose_backend(backend, "cuda").current_stream()) is cuda.defaults[0]
        loader.restart()
        assert taken_slots(loader) == 0


@both_modes
@pytest.mark.parametrize("seen", [True, False])
def test_death_met_while_looking_ahead_loses_no_batch(cuda, pinning, seen):
    with gpu_loader("torch", pinning=pinning, max_restarts=0) as loader:
        epoch, engine = iter(loader), loader._engine
        await_workers(loader)

        def take_then_lose_the_worker(block):
            batch = type(engine)._take(engine, block)
            if not vars(engine).pop("_take", None):
                return batch
            os.kill(*worker_pids(loader), signal.SIGKILL)
            with contextlib.suppress(WorkerDiedError):  # Every later wait raises it again.
                while True:
                    PolledEngine.poll(engine, 0.05)
            return batch

        engine._take = take_then_lose_the_worker
        assert_rows([next(epoch)[0]], 1)
        if seen:
            with pytest.raises(WorkerDiedError):  # After the batches that were already whole.
                list(epoch)
        assert_rows(train(loader))


@both_modes
def test_batch_does_not_wait_for_the_one_after(cuda, tmp_path, pinning):
    def hold():
        while not (tmp_path / "go").exists():
            time.sleep(0.005)

    with gpu_loader("torch", Faulty(hold), pinning=pinning, timeout=20) as loader:
        epoch = iter(loader)
        results = [next(epoch)[0], next(epoch)[0]]
        assert_rows(results, 2)
        (tmp_path / "go").touch()
        assert_rows(results + [rows for rows, _ in epoch])


@both_backends
@both_modes
def test_cuda_is_called_on_the_consumers_thread(cuda, backend, pinning):
    with gpu_loader(backend, pinning=pinning) as loader:
        train(loader)
        names = {thread.name for thread in threading.enumerate()}
    assert ("shmring-copier" in names) == (pinning == "stage")
    assert cuda.threads <= {"MainThread", "shmring-register"}
    assert not any(thread.name.startswith("shmring-") for thread in threading.enumerate())


@pytest.mark.parametrize(("output", "pin"), [("torch", False), ("keep", False), ("keep", True)])
def test_loader_holds_no_batch_that_it_handed_over(cuda, output, pin):
    gc.disable()
    try:
        with gpu_loader(
            output, collate_fn=torch.utils.data.default_collate, pin_memory=pin
        ) as loader:
            epoch = iter(loader)
            rows = weakref.ref(next(epoch)[0])
            assert rows() is None
    finally:
        gc.enable()


@both_backends
def test_dropped_loader_unregisters(cuda, backend):
    rows, _ = next(iter(gpu_loader(backend)))
    assert cuda.registrations and not cuda.registered
    assert_rows([rows], 1)


@both_backends
@both_modes
def test_worker_forked_with_copies_in_flight_never_calls_cuda(cuda, backend, pinning):
    with gpu_loader(backend, pinning=pinning) as loader:
        epoch = iter(loader)
        await_workers(loader)
        results = [next(epoch)[0]]
        options = {"start_method": "fork", "worker_init_fn": lambda _: gc.collect()}
        with gpu_loader(backend, pinning=pinning, **options) as second:
            assert_rows(train(second))
        assert_rows(results + [rows for rows, _ in epoch])


class CollectingInForks(forks.Owner):
    def after_fork(self):
        gc.set_threshold(1, 1, 1)


@pytest.mark.filterwarnings("error:.*A new worker takes over")
def test_starting_worker_never_frees_a_batch_that_was_the_consumers_garbage(cuda):
    """torch would call CUDA for its `record_stream`, and abort."""
    thresholds, collecting = gc.get_threshold(), CollectingInForks()
    gc.set_threshold(10**9)
    try:
        with gpu_loader("torch") as loader:
            garbage = [next(iter(loader))]
        garbage.append(garbage)
        del garbage
        with gpu_loader("torch", start_method="fork") as loader:
            assert_rows(train(loader))
        assert gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
        del collecting


EXIT_WITH_LOADERS_OPEN = """
import multiprocessing.util, os, sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)
# With this priority it runs after the loaders have closed, and only in the parent.
multiprocessing.util.Finalize(None, lambda: (cuda.check(), print("clean")), exitpriority=-100)
import pytest
from tests.output import fake_cupy, scenarios
from tests.stand_in.bridge import StandIn
cuda = StandIn.current
cuda.schedule = "late"
fake_cupy.install(cuda, pytest.MonkeyPatch())
epochs = [iter(scenarios.gpu_loader(backend, pinning=pinning))
          for backend in ("torch", "cupy") for pinning in ("register", "stage")]
for epoch in epochs:
    next(epoch)
child = not os.fork()
if child:
    del epochs, epoch
    sys.exit()
os.wait()
"""


def test_exit_with_loaders_open_is_silent_in_parent_and_child(cuda):
    done = subprocess.run(
        [*stand_in.python(), "-c", EXIT_WITH_LOADERS_OPEN],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "clean\n", "")


def test_close_after_a_fatal_cuda_error_still_ends_the_workers(cuda):
    def broken():
        raise RuntimeError("CUDA error: device-side assert triggered")

    with gpu_loader("torch", pinning="stage") as loader:
        next(iter(loader))
        cuda.synchronize()
        cuda.on_call = broken
    assert not worker_pids(loader)
    assert not any(thread.name.startswith("shmring-") for thread in threading.enumerate())


def test_cupy_needs_no_device_argument(cuda):
    with RingLoader(Rows(), 2, output="cupy", num_workers=0) as loader:
        assert_rows([rows for rows, _ in loader])

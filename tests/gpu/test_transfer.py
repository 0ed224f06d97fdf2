"""The way to a real GPU: what the stand-in can only assume."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from shmring import DeviceError
from shmring._batch.header import ArraySpec
from shmring._output.choice import choose_backend
from shmring._slots.slots import SlotTable
from tests import stand_in
from tests.output.scenarios import (
    Box,
    Growing,
    Rows,
    assert_medley,
    assert_rows,
    await_workers,
    gpu_loader,
    medley,
    round_trip,
    train,
)
from tests.output.simulator import to_host

pytestmark = pytest.mark.rest

SIMULATE_CUPY = """
import pytest
from tests.output import fake_cupy
from tests.stand_in.bridge import StandIn
fake_cupy.install(StandIn.current, pytest.MonkeyPatch())
"""
both_modes = pytest.mark.parametrize("pinning", ["register", "stage"])


@pytest.fixture
def mapping(real):
    ring, size = SlotTable(), (256 if real else 1) << 20
    slot = ring.acquire()
    slot.segment.reserve(size)
    memory = slot.memory(size)
    memory.view(np.int32)[:] = np.arange(size // 4, dtype=np.int32)
    yield memory
    ring.close()


def run(script):
    return subprocess.run(
        [*stand_in.python(), "-c", script],
        env=os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=100,
    )


def test_slot_registers_and_is_read_when_the_copy_runs(backend, mapping, delay, report):
    cuda = choose_backend(backend, "cuda")
    stream, spec = cuda.stream(), ArraySpec(0, mapping.nbytes, "<i4", (mapping.nbytes // 4,))
    started = time.perf_counter()
    cuda.register(mapping)
    seconds = time.perf_counter() - started
    try:
        with cuda.on(stream):
            array = cuda.empty(spec)
            delay(backend, 0.5)
            cuda.copy_in(array, spec.stored(mapping))
        # A copy from pageable memory would have read this by now.
        mapping[0] = 77
    finally:
        cuda.synchronize(cuda.record(stream))
        cuda.unregister(mapping)
    assert np.array_equal(to_host(array), spec.stored(mapping))
    report(f"registering through {backend}", f"{seconds / mapping.nbytes * 1e9:.3f} s per GB")


def test_kernels_run_after_a_failed_registration(backend, mapping, real, monkeypatch):
    cuda = choose_backend(backend, "cuda")
    register = type(cuda).register
    cuda.register(mapping)
    try:
        with pytest.raises(DeviceError):
            cuda.register(mapping)
        assert to_host(torch.ones(4).to("cuda") + 1).sum() == 8
        monkeypatch.setattr(type(cuda), "register", lambda self, _: register(self, mapping))
        with gpu_loader(backend) as loader:
            assert_rows(train(loader))
            assert loader.stats().pinning == "stage"
    finally:
        cuda.unregister(mapping)
    if not real:  # The stand-in has noted the fault that this test makes on purpose.
        stand_in.bridge.StandIn.current.violations.clear()


TRANSFORMS = {
    "none": (None, lambda batch: batch[0]),
    "plain": (lambda batch: batch[0] + 0, lambda batch: batch),
    "opaque": (lambda batch: Box(batch[0] + 0), lambda batch: batch.content),
}


@both_modes
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("late", ["copy", "consumer"])
def test_every_byte_arrives_with_a_stream_delayed(
    backend, pinning, transform, late, width, delay, monkeypatch
):
    def step(batch):
        if late == "consumer":
            delay(backend, 0.02)
        return rows_of(batch) + 0

    def late_copy(*args):
        delay(backend, 0.01)
        copy_in(*args)

    kind = type(choose_backend(backend, "cuda"))
    copy_in, (function, rows_of) = kind.copy_in, TRANSFORMS[transform]
    if late == "copy":
        monkeypatch.setattr(kind, "copy_in", late_copy)
    options = {"pinning": pinning, "device_transform": function, "num_workers": 2}
    with gpu_loader(backend, Rows(48, width), **options) as loader:
        assert_rows(train(loader, step), 24)
        assert loader.stats().pinning == pinning and loader.stats().copy_seconds > 0


@both_modes
def test_consumer_may_use_a_stream_of_its_own(backend, pinning, width, delay):
    cuda = choose_backend(backend, "cuda")
    stream = cuda.stream()
    with gpu_loader(backend, Rows(width=width), pinning=pinning) as loader, cuda.on(stream):
        assert_rows(train(loader, lambda batch: delay(backend, 0.02) or batch[0] + 0))
        assert cuda.current_stream() == stream


@both_modes
def test_kept_batches_survive_growth_the_next_epoch_and_close(backend, pinning):
    with gpu_loader(backend, Growing(36), pinning=pinning) as loader:
        kept = train(loader, lambda batch: batch[0])
        epoch = iter(loader)
        await_workers(loader)
        first, _ = next(epoch)
    assert_rows(kept, 18)
    assert_rows([first], 1)


@both_modes
def test_any_batch_arrives(backend, pinning):
    with gpu_loader(backend, [medley(), None], batch_size=None, pinning=pinning) as loader:
        batch, nothing = loader
    assert nothing is None
    assert_medley(batch, backend)


class Tagged(torch.Tensor):
    pass


def test_tensors_keep_their_kind():
    item = {
        "bfloat16": torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last),
        "gradient": torch.rand(3, requires_grad=True),
        "subclass": torch.rand(3).as_subclass(Tagged),
        "sparse": torch.eye(3).to_sparse(),
    }
    with gpu_loader("keep", [item], batch_size=None) as loader:
        (batch,) = loader
    for name, wanted in item.items():
        found = batch[name]
        assert found.is_cuda and isinstance(found, type(wanted)), name
        assert (found.dtype, found.requires_grad) == (wanted.dtype, wanted.requires_grad), name
        assert torch.equal(found.cpu().to_dense(), wanted.to_dense()), name
    assert batch["bfloat16"].stride() == item["bfloat16"].stride()


def test_array_goes_to_the_device_and_back_on_three_streams(backend):
    round_trip(choose_backend(backend, "cuda"))


def test_time_between_events_is_signed(backend, delay):
    cuda = choose_backend(backend, "cuda")
    one, other = cuda.stream(), cuda.stream()
    first = cuda.record(one)
    cuda.wait(other, first)
    with cuda.on(other):
        delay(backend, 0.01)
    second = cuda.record(other)
    cuda.synchronize(second)
    assert cuda.seconds(second, first) < 0 < cuda.seconds(first, second)


def test_pinned_batch_may_be_dropped_under_the_users_own_copy(width, delay):
    def step(batch):
        assert batch[0].is_pinned() and not batch[0].is_cuda
        delay("torch", 0.02)
        return batch[0].to("cuda", non_blocking=True)

    with gpu_loader("torch", Rows(48, width), pin_memory=True) as loader:
        assert_rows(train(loader, step), 24)


def test_hundred_loaders_leave_nothing_behind(backend, real):
    def held():
        if backend == "torch":
            device = torch.cuda.memory_allocated()
        else:
            device = sys.modules["cupy"].get_default_memory_pool().used_bytes()
        mappings = Path("/proc/self/maps").read_text().count("memfd:shmring")
        return len(os.listdir("/proc/self/fd")), threading.active_count(), mappings, device

    def use(pinning):
        with gpu_loader(backend, pinning=pinning) as loader:
            epoch = iter(loader)
            assert_rows([next(epoch)[0] for _ in range(3)], 3)

    use("register")
    use("stage")
    before = held()
    for number in range(100 if real else 2):
        use(("register", "stage")[number % 2])
    assert all(now <= then for now, then in zip(held(), before, strict=True)), (held(), before)


def test_exit_with_loaders_open_is_silent(backend, width, real):
    done = run(
        f"""{SIMULATE_CUPY if backend == "cupy" and not real else ""}
from shmring import RingLoader
from tests.output.simulator import to_host
import numpy as np
rows = np.ones((64, {width}), np.uint8)
epochs = [
    iter(RingLoader(rows, 2, num_workers=2, output="{backend}", device="cuda", pinning=pinning))
    for pinning in ("register", "stage")
]
batches = [next(epoch) for epoch in epochs for _ in range(3)]
print(sum(int(to_host(batch).sum()) for batch in batches))
"""
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{12 * width}\n", "")


def test_cuda_is_not_initialised_before_the_first_batch():
    done = run(
        """
import shmring, torch
with shmring.RingLoader([1, 2], device="cuda", num_workers=1) as loader:
    epoch = iter(loader)
    print(torch.cuda.is_initialized(), next(epoch).is_cuda)
"""
    )
    assert done.stdout == "False True\n", done.stderr

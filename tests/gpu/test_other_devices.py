"""A model or a `device_transform` may use other devices and streams than those it was given."""

import sys

import numpy as np
import pytest
import torch

from shmring._output.choice import choose_backend
from tests.output import scenarios as loading
from tests.output.simulator import to_host
from tests.pipeline.scenarios import assert_rows, on_device, serve

pytestmark = [pytest.mark.rest, pytest.mark.timeout(60)]
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def make_current(backend, *, device=None, stream=None):
    """For good, as code does that sets a device or a stream and never sets it back."""
    if device is not None and backend == "torch":
        torch.cuda.set_device(device)
    elif device is not None:
        sys.modules["cupy"].cuda.Device(device).use()
    elif backend == "torch":
        torch.cuda.set_stream(stream)
    else:
        stream.use()


def late_on_second_device(backend, delay, rows):
    """`rows + 1`, which cuda:1 computes after a delay."""
    second = choose_backend(backend, "cuda:1")
    with second.on(second.current_stream()):
        moved = rows.to("cuda:1") if backend == "torch" else rows.copy()
        delay(backend, 0.01)
        return moved + 1


def late_on_another_stream(backend, delay, rows, stream):
    """`rows + 1`, which `stream` computes after a delay. That stream stays current."""
    cuda = choose_backend(backend, "cuda")
    cuda.wait(stream, cuda.record(cuda.current_stream()))
    make_current(backend, stream=stream)
    delay(backend, 0.01)
    return rows + 1


@two_devices
def test_model_may_end_on_another_device(backend, delay):
    results, _ = serve(backend, lambda batch: late_on_second_device(backend, delay, batch["x"]))
    assert_rows(results, lambda item: item + 1)


@two_devices
def test_one_output_may_have_arrays_on_each_device_and_the_host(backend, delay):
    def model(batch):
        there = late_on_second_device(backend, delay, batch["x"])
        delay(backend, 0.01)
        return batch["x"] + 0, there, np.full(len(there), 7)

    here, there, on_host = zip(*serve(backend, model)[0], strict=True)
    assert_rows(here, lambda item: item)
    assert_rows(there, lambda item: item + 1)
    assert_rows(on_host, lambda item: 7)


@two_devices
def test_items_own_object_may_hold_a_tensor_of_either_device(delay):
    def model(batch):
        there = late_on_second_device("torch", delay, batch["x"])
        delay("torch", 0.01)
        return [loading.Box(pair) for pair in zip(batch["x"] + 0, there, strict=True)]

    results, _ = serve("torch", model, outputs="items")
    assert_rows([sum(map(to_host, box.content)) for box in results], lambda item: 2 * item + 1)


@two_devices
def test_model_may_leave_another_device_current(backend, delay):
    def model(batch):
        delay(backend, 0.01)
        result = batch["x"] + 1
        make_current(backend, device=1)
        return result

    assert_rows(serve(backend, model)[0], lambda item: item + 1)


@two_devices
def test_pipelines_device_need_not_be_the_current_one(backend, delay):
    def model(batch):
        delay(backend, 0.01)
        return batch["x"] + 1

    assert_rows(serve(backend, model, device="cuda:1")[0], lambda item: item + 1)
    assert torch.cuda.current_device() == 0


@two_devices
def test_model_may_take_host_arrays_to_any_device_itself(backend, delay):
    def model(batch):
        return late_on_second_device(backend, delay, on_device(backend, batch["x"]))

    results, _ = serve("numpy", model, device=None)
    assert_rows(results, lambda item: item + 1)


def test_model_may_leave_another_stream_current(backend, delay):
    stream = choose_backend(backend, "cuda").stream()
    results, _ = serve(
        backend, lambda batch: late_on_another_stream(backend, delay, batch["x"], stream)
    )
    assert_rows(results, lambda item: item + 1)


def test_model_may_return_a_host_tensor_that_is_still_being_copied(delay):
    def model(batch):
        delay("torch", 0.01)
        return (batch["x"] + 1).to("cpu", non_blocking=True)

    assert_rows(serve("torch", model)[0], lambda item: item + 1)


def test_transform_may_leave_another_stream_current(backend, delay):
    def transform(batch):
        return late_on_another_stream(backend, delay, batch[0], stream)

    cuda = choose_backend(backend, "cuda")
    stream, before = cuda.stream(), cuda.current_stream()
    with loading.gpu_loader(backend, device_transform=transform) as loader:
        loading.assert_rows(loading.train(loader, lambda rows: rows + 0), plus=1)
    assert cuda.current_stream() == before


@two_devices
def test_transform_may_end_on_another_device(delay):
    def transform(batch):
        return late_on_second_device("torch", delay, batch[0])

    with loading.gpu_loader("torch", device_transform=transform) as loader:
        loading.assert_rows(loading.train(loader, lambda rows: rows + 0), plus=1)


@two_devices
@pytest.mark.parametrize("pinning", ["register", "stage"])
def test_loaders_device_need_not_be_the_current_one(pinning, width, delay):
    def step(batch):
        assert torch.cuda.current_device() == 0 and batch[0].device.index == 1
        with torch.cuda.device(1):
            delay("torch", 0.01)
        return batch[0] + 0

    rows = loading.Rows(24, width)
    with loading.gpu_loader("torch", rows, device="cuda:1", pinning=pinning) as loader:
        loading.assert_rows(loading.train(loader, step))

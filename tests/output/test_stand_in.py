"""The stand-in can fail: under real torch, each usual mistake gives wrong data or an error."""

import mmap
import os

import numpy as np
import pytest
import torch

from tests.output.simulator import to_host

pytestmark = pytest.mark.rest


@pytest.fixture
def gpu_like(cuda):
    """All work runs at once, unless it is behind a `_sleep`."""
    cuda.schedule = "early"


def test_it_does_not_call_itself_a_gpu(cuda):
    assert torch.cuda.get_device_name() == "stand-in runtime (no GPU)"


@pytest.mark.parametrize(("waits", "seen"), [(True, 1), (False, 0)])
def test_a_missing_wait_gives_wrong_data(gpu_like, waits, seen):
    tensor, other = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(other):
        torch.cuda._sleep(1000)
        tensor += 1
    if waits:
        torch.cuda.current_stream().wait_stream(other)
    assert tensor.tolist() == [seen] * 4


@pytest.mark.parametrize(("recorded", "seen"), [(True, 1), (False, 2)])
def test_a_missing_record_stream_gives_wrong_data(gpu_like, recorded, seen):
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        tensor = torch.ones(4, device="cuda")
    torch.cuda._sleep(1000)
    result = tensor + 0
    if recorded:
        tensor.record_stream(torch.cuda.current_stream())
    del tensor
    with torch.cuda.stream(other):
        torch.full((4,), 2.0, device="cuda")
    assert result.tolist() == [seen] * 4


@pytest.mark.parametrize(("pinned", "seen"), [(False, 1), (True, 2)])
def test_a_copy_reads_pinned_memory_when_it_runs(gpu_like, pinned, seen):
    host = torch.ones(4, pin_memory=pinned)
    torch.cuda._sleep(1000)
    device = host.to("cuda", non_blocking=True)
    host.fill_(2)
    assert to_host(device).tolist() == [seen] * 4


@pytest.mark.parametrize("timed", [False, True])
def test_the_host_sees_a_copy_only_after_its_event(gpu_like, timed):
    host, event = torch.zeros(4, pin_memory=True), torch.cuda.Event(timed, blocking=timed)
    torch.cuda._sleep(1000)
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    event.record()
    assert not event.query() and host.tolist() == [0] * 4
    event.synchronize()
    assert event.query() and host.tolist() == [1] * 4


def test_a_kernel_cannot_mix_devices(cuda):
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_a_refused_registration_makes_that_threads_next_kernel_raise(cuda):
    cuda.refusals, tensor = lambda _: True, torch.ones(1, device="cuda")
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    assert torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 1)
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor + 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_event_that_a_forked_child_frees_is_noticed(cuda):
    event = torch.cuda.current_stream().record_event()
    if not (child := os.fork()):
        del event
        os._exit(0)
    os.waitpid(child, 0)
    with pytest.raises(AssertionError, match="forked child called CUDA"):
        cuda.check()

"""What every test marked `gpu` needs. A file in another folder imports them."""

import functools
import sys

import pytest
import torch

from tests import stand_in
from tests.output.simulator import simulated

_CYCLES_PER_SECOND = 1.5e9  # Roughly. No test depends on how long a delay really is.


@pytest.fixture(autouse=True)
def real(request):
    """Whether this run is on a real GPU."""
    if stand_in.library:
        with simulated() as runtime:
            # A test with delays chooses which stream is late. In the others, all are.
            runtime.schedule = "early" if "delay" in request.fixturenames else "late"
            yield False
    elif torch.cuda.device_count():
        yield True
    else:
        pytest.skip("needs a CUDA device, or `python -m tests.stand_in`")


@pytest.fixture(params=["torch", "cupy"])
def backend(request, real):
    pytest.importorskip(request.param)
    return request.param


@functools.cache
def _spin():
    import cupy

    source = """
    extern "C" __global__ void spin(long long cycles) {
        long long start = clock64();
        while (clock64() - start < cycles) {}
    }"""
    return cupy.RawKernel(source, "spin")


@pytest.fixture
def delay(real):
    """Keeps the current stream of a backend busy, while the host goes on."""

    def queue(backend, seconds):
        # The stand-in holds the stream until the host waits for it, so a short time is enough.
        cycles = int(seconds * _CYCLES_PER_SECOND * (1 if real else 0.1))
        if backend == "torch":
            torch.cuda._sleep(cycles)
        elif real:
            _spin()((1,), (1,), (cycles,))
        else:
            sys.modules["cupy"].cuda.get_current_stream().delay(cycles / _CYCLES_PER_SECOND)

    return queue

"""The `cuda` fixture: real torch and a simulated CuPy on a fresh model of the runtime. No GPU.

A test that uses it runs under `python -m tests.stand_in`, and is skipped elsewhere. Import it into
a test file to use it in another folder. Set `cuda.schedule` to one of SCHEDULES before queueing
work; it starts as "late". Close every loader before the test ends.
"""

import contextlib
import gc

import pytest
import torch

from tests import stand_in
from tests.output import fake_cupy
from tests.output.runtime import SCHEDULES

__all__ = ["BACKENDS", "SCHEDULES", "cuda", "simulated", "to_host"]

BACKENDS = ("torch", "cupy")


@contextlib.contextmanager
def simulated():
    from tests.stand_in.bridge import StandIn

    # A worker of torch's own loader would abort on collecting an earlier test's CUDA tensors.
    gc.collect()
    gc.freeze()  # So that the next collection is quick.
    # What earlier tests left in torch's caches would decide which memory is reused.
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    StandIn.current.synchronize()
    runtime = StandIn("late")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StandIn, "current", runtime)
        fake_cupy.install(runtime, patch)
        yield runtime
        runtime.check()


@pytest.fixture
def cuda():
    if not stand_in.library:
        pytest.skip("runs under `python -m tests.stand_in`")
    with simulated() as runtime:
        yield runtime


def to_host(array):
    """A torch or CuPy array as numpy. It waits for the current stream only."""
    return array.get() if hasattr(array, "get") else array.cpu().numpy()

"""The backends apart from any loader, and the simulated CuPy beside the real one."""

import functools
import inspect
import sys

import pytest
import torch

from shmring._batch import tree
from shmring._output.backend import Backend
from shmring._output.choice import choose_backend
from shmring._output.cupy_backend import CupyBackend
from shmring._output.torch_backend import TorchBackend
from tests.output import fake_cupy
from tests.output.runtime import Runtime
from tests.output.scenarios import Record, round_trip
from tests.output.simulator import BACKENDS, SCHEDULES

pytestmark = pytest.mark.rest


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_array_goes_to_the_device_and_back_on_three_streams(cuda, backend, schedule):
    cuda.schedule = schedule
    round_trip(choose_backend(backend, "cuda"))
    assert (cuda.copies, cuda.pageable_copies) == (2, 0)


@pytest.mark.parametrize("kind", [TorchBackend, CupyBackend])
def test_backend_has_the_protocols_signatures(kind):
    for name, method in vars(Backend).items():
        if not name.startswith("_"):
            found = inspect.signature(getattr(kind, name))
            assert list(found.parameters) == list(inspect.signature(method).parameters)


def test_device_arrays_are_found_in_plain_containers(cuda):
    array = torch.ones(2).to("cuda")
    value = [{"a": (Record(array, "name"), torch.ones(2))}, "text"]
    value.append(value)
    (found,) = filter(choose_backend("torch", "cuda").is_array, tree.reachable(value))
    assert found is array


def test_simulated_cupy_has_only_names_that_cupy_has(monkeypatch):
    real = pytest.importorskip("cupy")
    fake_cupy.install(Runtime(), monkeypatch)
    fake = sys.modules["cupy"]
    for path in ((), ("cuda",), ("cuda", "runtime")):
        ours, theirs = (functools.reduce(getattr, path, module) for module in (fake, real))
        assert {name for name in vars(ours) if name[0] != "_"} <= set(dir(theirs))
    for name in ("memcpyHostToDevice", "memcpyDeviceToHost"):
        assert getattr(fake.cuda.runtime, name) == getattr(real.cuda.runtime, name)
    assert {"use", "wait_event", "__enter__"} <= set(dir(real.cuda.Stream))
    assert {"record", "done", "synchronize"} <= set(dir(real.cuda.Event))
    assert issubclass(real.cuda.runtime.CUDARuntimeError, RuntimeError)

"""Wrong arguments and missing devices are refused at construction."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from shmring import DeviceError, RingLoader
from tests.output import fake_cupy
from tests.output.scenarios import Rows
from tests.output.simulator import BACKENDS

pytestmark = pytest.mark.rest


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"pinning": "always"}, ValueError, "pinning must be one of 'auto', 'register', 'stage'"),
        ({"device_transform": 3}, TypeError, "device_transform must be callable"),
        ({"device": "gpu"}, ValueError, "device cannot be 'gpu'"),
        ({"device": "cuda:x"}, ValueError, "cuda:N"),
        ({"device": -1}, ValueError, "device cannot be -1"),
        ({"device": True}, TypeError, "device cannot be True"),
        ({"device": "mps"}, DeviceError, "not to device='mps'"),
        ({"device": "cuda", "output": "numpy"}, ValueError, "numpy arrays cannot be on"),
        ({"device": "cpu", "output": "cupy"}, ValueError, "CuPy arrays cannot be on"),
        ({"device": "cuda:2"}, DeviceError, "no cuda:2: torch sees 2"),
        ({"device": 2, "output": "cupy"}, DeviceError, "no cuda:2: CuPy sees 2"),
    ],
)
def test_wrong_argument_is_refused(cuda, options, error, words):
    with pytest.raises(error, match=words):
        RingLoader(Rows(), **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_missing_library_is_named(monkeypatch, backend):
    monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(DeviceError, match=f"(?i)needs {backend}, which does not import"):
        RingLoader(Rows(), device="cuda", output=backend)


def test_missing_cuda_is_an_error_with_the_real_libraries():
    script = """
import shmring
for output in ("torch", "cupy"):
    try:
        shmring.RingLoader([1], device="cuda", output=output)
    except shmring.DeviceError as error:
        print(str(error).splitlines()[0])
"""
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=hidden, capture_output=True, text=True
    )
    with_torch, with_cupy = done.stdout.splitlines()
    assert with_torch.startswith("CUDA was asked for, but torch") and "CuPy" in with_cupy


def test_device_may_be_named_in_any_usual_way(cuda):
    for device in ("cuda:1", 1, torch.device("cuda", 1), fake_cupy.Device(1)):
        with RingLoader(Rows(), device=device, num_workers=0) as loader:
            assert next(iter(loader))[0].device == torch.device("cuda", 1)


@pytest.mark.parametrize(
    ("device", "kind"),
    [(None, np.ndarray), ("cpu", torch.Tensor), (torch.device("cpu"), torch.Tensor)],
)
def test_same_arguments_serve_on_the_host(device, kind):
    options = {"device_transform": lambda batch: batch[1] + 1, "pinning": "register"}
    with RingLoader(Rows(), 2, device=device, num_workers=0, **options) as loader:
        batch = next(iter(loader))
    assert type(batch) is kind and batch.tolist() == [1, 2]

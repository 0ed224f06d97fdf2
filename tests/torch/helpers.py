"""Comparing batches exactly, and running the same code under both loaders."""

import dataclasses
import os
import random
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

import shmring.torch

ROOT = Path(__file__).parents[2]
LOADERS = (torch.utils.data.DataLoader, shmring.torch.DataLoader)
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def frozen(value):
    """A record of a batch that is equal only for the same types, layouts and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().as_subclass(torch.Tensor)
        long_strides = [s for s, n in zip(dense.stride(), dense.shape, strict=True) if n > 1]
        bits = dense.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        form = value.dtype, value.shape, value.layout, value.requires_grad
        return kind, form, dense.numel() and long_strides, bits.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return kind, [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, (tuple, list)):
        return kind, [frozen(item) for item in value]
    if dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        return kind, frozen(vars(value))
    return kind, value


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def outcomes(iterator, limit=10**6):
    """Each batch, or the type of what was raised in its place."""
    for _ in range(limit):
        try:
            yield frozen(next(iterator))
        except StopIteration:
            return
        except Exception as error:
            yield type(error)


torch_iterators = []


def shut_down_torch():
    """Left to the collector, torch's queues close descriptors twice, which may by then be ours."""
    while torch_iterators:
        torch_iterators.pop()._shutdown_workers()
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(1)


def same_under_both(run, seed=0):
    """Call `run` with each loader class, assert that the two agree, and return our result."""
    results = []
    for cls in LOADERS:
        seed_all(seed)
        results.append((run(cls), draws()))
        shut_down_torch()
    theirs, ours = (result for result, _ in results)
    if isinstance(ours, list):
        assert [
            (n, a, b) for n, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b
        ] == []
    assert results[1] == results[0]
    return ours


def in_ring(tensor):
    address = tensor.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:shmring" in line
    return False


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def python(*arguments, cwd=ROOT, timeout=280):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **ENVIRONMENT},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(script, *arguments, cwd=ROOT):
    """Two ranks, which meet on the loopback interface."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    return python(*launch, script, *arguments, cwd=cwd)

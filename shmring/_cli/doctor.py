"""`shmring doctor`: what this machine offers a loader, proved by sending checksummed batches.

A machine without a GPU is healthy. One whose batches arrive wrong, or not at all, is not.
"""

import argparse
import importlib
import os
import shutil
import zlib
from typing import Any

import numpy as np

from shmring._batch.spec import Field
from shmring._cli.common import Outcome
from shmring._cli.text import number, size
from shmring._loader.loader import RingLoader
from shmring._os.cpus import usable_cpus
from shmring._os.limits import memory_limit
from shmring._os.memory import backing
from shmring._os.system import IS_LINUX, NAME
from shmring.errors import DeviceError

SUMMARY = "check CPUs, memory, shared memory and the GPU"
DESCRIPTION = """Report the CPUs and memory that this process may really use, and send checksummed
batches through the ring. With a CUDA device, send them through it and back as
well, for each installed backend and each way of page-locking, and time the copies."""
EXAMPLES = """  shmring doctor
  shmring doctor --require-cuda --json"""

Record = dict[str, Any]

_SHM = "/dev/shm"
_BACKINGS = {
    "memfd": f"in memfds, which the size of {_SHM} does not bound",
    _SHM: f"in {_SHM}, which must hold them all, since this system refuses memfd_create",
    "temporary files": "in temporary files, which the system removes",
}
_BATCHES, _BATCH_SIZE = 16, 8
# Copies run ahead of the consumer and the first are slow, so only a middle stretch is timed.
_TIMED_FROM, _TIMED_TO = 5, 12
_HOST_ROW_BYTES, _DEVICE_ROW_BYTES = 1 << 16, 4 << 20
_TIMEOUT = 60


class Checksummed:
    """Rows that all differ, each with its index."""

    def __init__(self, row_bytes: int) -> None:
        self.spec = (Field((row_bytes,), "uint8"), Field((), "int64"))
        self._noise = np.random.default_rng(0).integers(0, 256, row_bytes + len(self), np.uint8)

    def __len__(self) -> int:
        return _BATCHES * _BATCH_SIZE

    def row(self, index: int) -> Any:
        return self._noise[index : index - len(self)]

    def fill(self, index: int, out: Any, rng: Any) -> None:
        out[0] = self.row(index)
        out[1] = index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-cuda", action="store_true", help="fail if there is no GPU")


def run(args: argparse.Namespace) -> Outcome:
    limit, free = memory_limit()
    record: Record = {
        "system": NAME,
        "cpus": {"usable": usable_cpus(), "machine": os.cpu_count()},
        "memory": {"limit_bytes": limit, "free_bytes": free},
        "dev_shm": _dev_shm(),
        "backing": backing(),
        "jpeg_decoder": _jpeg_decoder(),
        "ring": _round_trip(_HOST_ROW_BYTES, output="numpy"),
        "cuda": {backend: _cuda(backend) for backend in ("torch", "cupy")},
    }
    devices = [entry for entry in record["cuda"].values() if entry["device"]]
    record["ok"] = (
        record["ring"]["status"] == "ok"
        and all(
            d["stage"]["status"] == "ok" and d["register"]["status"] != "failed" for d in devices
        )
        and bool(devices or not args.require_cuda)
    )
    return Outcome(record, _describe(record), record["ok"])


def _dev_shm() -> Record:
    try:
        total, _, free = shutil.disk_usage(_SHM)
    except OSError:
        total = free = 0
    return {"size_bytes": total, "free_bytes": free, "writable": os.access(_SHM, os.W_OK)}


def _jpeg_decoder() -> Record:
    try:
        extension = importlib.import_module("shmring.vision._decode.extension")
    except ImportError as error:
        return {"native": False, "description": f"none: {error}"}
    return {"native": extension.in_use, "description": extension.describe()}


def _cuda(backend: str) -> Record:
    try:
        module = importlib.import_module(backend)
        if backend == "cupy":
            name = module.cuda.runtime.getDeviceProperties(module.cuda.runtime.getDevice())["name"]
        elif module.cuda.is_available():
            name = module.cuda.get_device_name()
        else:
            return {"device": None, "reason": f"torch {module.__version__} sees no CUDA device"}
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == backend
        return {"device": None, "reason": "not installed" if absent else _first_line(error)}
    trips = {
        pinning: _round_trip(_DEVICE_ROW_BYTES, output=backend, device="cuda", pinning=pinning)
        for pinning in ("register", "stage")
    }
    return {"device": name.decode() if isinstance(name, bytes) else name, **trips}


def _round_trip(row_bytes: int, **options: Any) -> Record:
    dataset = Checksummed(row_bytes)
    right = 0
    copying = []
    try:
        with RingLoader(dataset, _BATCH_SIZE, num_workers=1, timeout=_TIMEOUT, **options) as loader:
            for batch in loader:
                for row, index in zip(*map(_on_host, batch), strict=True):
                    if index != right or zlib.crc32(row) != zlib.crc32(dataset.row(right)):
                        return {"status": "failed", "reason": f"sample {right} came back changed"}
                    right += 1
                copying.append(loader.stats().copy_seconds)
    except Exception as error:
        # Where slots cannot be page-locked, pinning="auto" stages them, so that is no fault.
        refused = isinstance(error, DeviceError) and options.get("pinning") == "register"
        return {"status": "refused" if refused else "failed", "reason": _first_line(error)}
    if right != len(dataset):
        return {"status": "failed", "reason": f"{right} of {len(dataset)} samples came back"}
    record: Record = {"status": "ok", "bytes": right * row_bytes}
    if seconds := copying[_TIMED_TO] - copying[_TIMED_FROM]:
        timed_bytes = (_TIMED_TO - _TIMED_FROM) * _BATCH_SIZE * row_bytes
        record["copy_bytes_per_second"] = timed_bytes / seconds
    return record


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get()


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def _describe(record: Record) -> str:
    cpus, memory = record["cpus"], record["memory"]
    lines = [
        ("CPUs", f"{cpus['usable']} usable, of {cpus['machine']} in the machine"),
        ("memory", f"{size(memory['free_bytes'])} free, of {size(memory['limit_bytes'])} allowed"),
        _describe_workers_needs(record["dev_shm"]),
        ("slots", _BACKINGS[record["backing"]]),
        ("JPEG decoder", record["jpeg_decoder"]["description"]),
        ("ring", _describe_trip(record["ring"])),
    ]
    for backend, entry in record["cuda"].items():
        lines.append((f"CUDA, {backend}", entry["device"] or f"none: {entry['reason']}"))
        if entry["device"]:
            lines.append(("  page-locked slots", _describe_trip(entry["register"])))
            lines.append(("  staged copies", _describe_trip(entry["stage"])))
    if not any(entry["device"] for entry in record["cuda"].values()):
        lines.append(("page-locking", "not tested without a CUDA device, nor is the copy rate"))
    lines.append(("result", "ok" if record["ok"] else "FAILED"))
    width = max(len(name) for name, _ in lines)
    return "\n".join(f"{name:{width}}  {text}" for name, text in lines)


def _describe_workers_needs(shm: Record) -> tuple[str, str]:
    if not IS_LINUX:
        return "workers", f"none on {NAME}: samples load in the process that iterates"
    if not shm["writable"]:
        return _SHM, "missing or read-only; the ring's semaphores need a few pages of it"
    return _SHM, f"{size(shm['free_bytes'])} free, of {size(shm['size_bytes'])}"


def _describe_trip(trip: Record) -> str:
    if trip["status"] == "refused":
        return f'refused, so pinning="auto" will stage: {trip["reason"]}'
    if trip["status"] == "failed":
        return f"FAILED: {trip['reason']}"
    rate = trip.get("copy_bytes_per_second")
    copied = f", copied at {number(rate / 1e9)} GB/s" if rate else ""
    return f"ok, {size(trip['bytes'])} came back with the right checksums{copied}"

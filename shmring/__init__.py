"""A shared-memory ring data loader that keeps GPUs fed."""

from shmring import _moved
from shmring._batch.spec import Field
from shmring._engine.info import get_worker_info
from shmring._loader.loader import RingLoader
from shmring.errors import (
    BatchError,
    DeviceError,
    RingError,
    RingMemoryError,
    ShmringError,
    StateError,
    WorkerDiedError,
    WorkerTimeoutError,
)
lazy from shmring._broadcast.ring import Ring
lazy from shmring._cli.tuning.tune import tune
lazy from shmring._pipeline.pipeline import Pipeline

__all__ = [
    "BatchError",
    "DeviceError",
    "Field",
    "Pipeline",
    "Ring",
    "RingError",
    "RingLoader",
    "RingMemoryError",
    "ShmringError",
    "StateError",
    "WorkerDiedError",
    "WorkerTimeoutError",
    "get_worker_info",
    "tune",
]

_moved.install()

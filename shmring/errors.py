"""The errors shmring raises itself. A dataset's own exception keeps its own type."""

__all__ = [
    "BatchError",
    "DeviceError",
    "RingError",
    "RingMemoryError",
    "ShmringError",
    "StateError",
    "WorkerDiedError",
    "WorkerTimeoutError",
]


class ShmringError(RuntimeError):
    """The base of every error below."""


class BatchError(ShmringError, ValueError):
    """Samples cannot become a batch without loss, or cannot leave their worker."""


class DeviceError(ShmringError):
    """The device that was asked for is missing or cannot be used."""


class RingError(ShmringError):
    """A `Ring` cannot be made, joined, written or read any further."""


class RingMemoryError(ShmringError, MemoryError):
    """The ring needs more memory than the machine or the cgroup has left."""


class StateError(ShmringError, ValueError):
    """A saved state does not fit this loader."""


class WorkerDiedError(ShmringError):
    """A worker died, and its work could not be redone."""


class WorkerTimeoutError(ShmringError, TimeoutError):
    """A batch did not arrive within `timeout`."""

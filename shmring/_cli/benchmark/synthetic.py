"""An in-memory dataset whose batches can be checked, and the workload made from it."""

import math
from typing import Any

import numpy as np

from shmring._cli.benchmark.contenders import BUILT_IN
from shmring._cli.benchmark.model import Job, Workload, WrongData

# Several times a last-level cache, so that samples come from memory as a real dataset's do.
SOURCE_BYTES = 128 << 20
_MAX_ROWS = 1 << 20
# A prime above any row count: stepping by it visits every row, in an order like a shuffle's.
_SCATTER = 15_485_863


class InMemory:
    """Sample `index` is `(a row of the source, index)`. Reading one copies nothing."""

    def __init__(
        self, shape: tuple[int, ...], dtype: str, length: int, source_bytes: int = SOURCE_BYTES
    ) -> None:
        self.shape, self.dtype, self.length, self.source_bytes = shape, dtype, length, source_bytes
        self._generate()

    def _generate(self) -> None:
        size = math.prod(self.shape)
        rows = self.source_bytes // (size * np.dtype(self.dtype).itemsize)
        self.rows = min(max(2, rows), _MAX_ROWS)
        # Overlapping windows of one random sequence differ throughout, and are quick to make.
        noise = np.random.default_rng(0).integers(0, 128, size + self.rows, np.uint8)
        windows = np.lib.stride_tricks.sliding_window_view(noise.astype(self.dtype), size)
        self.source = windows[: self.rows].copy().reshape(self.rows, *self.shape)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.source[index * _SCATTER % self.rows], index

    def expected(self, index: int) -> Any:
        """The sample's array, without whatever delay a subclass adds to `__getitem__`."""
        return self.source[index * _SCATTER % self.rows]

    # A peer that spawns its workers would otherwise spend its start-up on pickling the source.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "source"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._generate()


def check(job: Job, batch: Any, number: int) -> None:
    """Compare every element of an `(arrays, indices)` batch with `dataset.expected`."""
    arrays = _arrays(job, batch, number)
    for array, index in zip(arrays, job.indices(number), strict=True):
        expected = job.dataset.expected(index)
        if array.dtype != expected.dtype or not np.array_equal(array, expected):
            raise WrongData(f"Batch {number} has the wrong content for sample {index}.")


def glance(job: Job, batch: Any, number: int) -> None:
    """Compare the indices, and the element that a worker writes last."""
    index = job.indices(number)[-1]
    if _arrays(job, batch, number).flat[-1] != job.dataset.expected(index).flat[-1]:
        raise WrongData(f"Batch {number} has the wrong content for sample {index}.")


def _arrays(job: Job, batch: Any, number: int) -> Any:
    arrays, indices = map(np.asarray, batch)
    found, due = indices.ravel().tolist(), list(job.indices(number))
    if found != due or len(arrays) != len(due):
        raise WrongData(
            f"Batch {number} should hold samples {due[0]} to {due[-1]}, "
            f"but has {len(arrays)} rows, starting with samples {found[:4]}."
        )
    return arrays


def in_memory(
    name: str, shape: tuple[int, ...], dtype: str, *, epoch_batches: int = 8192, **options: Any
) -> Workload:
    """The workload of batches of `shape`. Any field of `Workload` may be given in `options`."""
    batch_size, sample = shape[0], shape[1:]
    defaults = {
        "title": f"In memory, {'x'.join(map(str, shape))} {dtype}",
        "dataset": lambda: InMemory(sample, dtype, batch_size * epoch_batches),
        "contenders": BUILT_IN,
        "check": check,
        "glance": glance,
    }
    return Workload(name, batch_size=batch_size, **{**defaults, **options})

"""Lets a dataset learn which worker it is in."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shmring._batch import stacking
from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id`, `num_workers`, `seed` and copy of the `dataset`; otherwise None."""
    return _info


def announce(info: WorkerInfo) -> None:
    """Make `get_worker_info()`, ours and torch's, give `info` in this process."""
    global _info
    _info = info
    tell_torch()


@contextlib.contextmanager
def only_in_this_block() -> Iterator[None]:
    """What is announced in the block is undone at its end."""
    global _info
    before, torchs = _info, torch_compat.worker_info()
    try:
        yield
    finally:
        _info = before
        torch_compat.restore_worker_info(torchs)


def tell_torch() -> None:
    """Set torch up for a worker. `seeding` calls this again if torch is imported later."""
    if _info is None or not sys.modules.get("torch"):
        return
    if not torch_compat.set_worker_info(**vars(_info)) and _info.num_workers > 1:
        warnings.warn(
            "With this release of torch, torch.utils.data.get_worker_info() is None in workers, so "
            "a stream that shards by it repeats its samples. Use shmring.get_worker_info().",
            RuntimeWarning,
            stacklevel=1,
        )
    if torch_gate.COLLATION.is_trusted(warn=False):
        stacking.install()

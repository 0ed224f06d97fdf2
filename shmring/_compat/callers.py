"""Which library is calling, going by the call stack. Nothing is searched unless it is imported.

Lightning and accelerate have no hook that tells a loader why it is being iterated, or that a
checkpoint is being saved, so the stack is the only place to read that.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
ACCELERATE = ("accelerate.data_loader",)
# torchdata's loader, and ours, which treats a dataset in the same way.
STATEFUL_LOADERS = ("torchdata.stateful_dataloader", "shmring.torch._stateful")


def frames(packages: tuple[str, ...], module: str = "") -> Iterator[FrameType]:
    """The running functions of that module of those packages, innermost first."""
    names = tuple(package + module for package in packages if sys.modules.get(package))
    frame = sys._getframe() if names else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(names):
            yield frame
        frame = frame.f_back


def is_calling(packages: tuple[str, ...]) -> bool:
    return next(frames(packages), None) is not None


def is_running(function: str, packages: tuple[str, ...], module: str = "") -> bool:
    return any(frame.f_code.co_name == function for frame in frames(packages, module))


def yields_batches_of(outer: Any, loader: object) -> bool:
    """Whether `outer` is `loader`, its RingIterableDataset, or a DataLoader that passes it on."""
    if getattr(outer, "batch_size", 0) is None and hasattr(outer, "collate_fn"):
        outer = outer.dataset
    return outer is loader or getattr(outer, "_loader", None) is loader

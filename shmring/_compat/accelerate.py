"""Reads and sets the counts of a loader that accelerate has prepared."""

import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

from shmring._compat.callers import ACCELERATE, frames, is_calling, is_running, yields_batches_of
from shmring._compat.releases import Library


def _probe() -> None:
    """Making a loader would set up accelerate's global state, so the code is read instead."""
    module = sys.modules["accelerate.data_loader"]
    for method, names in {
        module.DataLoaderAdapter.__init__: {"base_dataloader"},
        module.DataLoaderStateMixin.reset: {"end_of_dataloader"},
        module.DataLoaderShard.__init__: {"iteration", "skip_batches"},
        module.DataLoaderDispatcher.__init__: {"iteration", "skip_batches", "split_batches"},
    }.items():
        if missing := names - set(method.__code__.co_names):
            raise AttributeError(f"{method.__qualname__} sets no {min(missing)}")


LIBRARY = Library(
    "accelerate",
    private_names=["accelerate.data_loader:DataLoaderAdapter._update_state_dict"],
    otherwise="A saved state counts the batch that accelerate fetched ahead, which a resume skips.",
    probe=_probe,
)


def is_loading() -> bool:
    return is_running("load_state", ("accelerate.accelerator",))


def is_rebuilding() -> bool:
    """Whether accelerate is building torch's own loader from another loader's attributes."""
    return any(
        is_running(name, ACCELERATE) for name in ("prepare_data_loader", "skip_first_batches")
    )


def is_iterating() -> bool:
    return is_running("__iter__", ACCELERATE)


class AcceleratePass:
    """One pass over what `Accelerator.prepare` or `skip_first_batches` returned.

    accelerate fetches one step ahead. Before each pass it calls `set_epoch` with its own count of
    passes, which its checkpoints do not save.
    """

    def __init__(self, prepared: Any) -> None:
        self._prepared: Callable[[], Any] = weakref.ref(prepared)  # It holds the loader.
        own = vars(prepared)  # `getattr` would also find the attributes of the loader inside it.
        # None for the wrapper that only skips batches, which does not fetch ahead.
        self.epoch: int | None = own.get("iteration")
        self.dispatches = "split_batches" in own  # The kind that fetches for all processes.
        fetches_for_each = self.dispatches and not (own["split_batches"] or own.get("submesh_tp"))
        self._batches_per_step: int = prepared.state.num_processes if fetches_for_each else 1
        self.most_unconsumed = self._batches_per_step
        self.skipped_batches: int = prepared.skip_batches * self._batches_per_step

    @classmethod
    def find(cls, loader: object) -> AcceleratePass | None:
        """The pass now iterating `loader`, if any. An unknown release warns, and has none."""
        if not is_calling(ACCELERATE) or not LIBRARY.is_trusted():
            return None
        for frame in frames(ACCELERATE):
            prepared = frame.f_locals.get("self") if frame.f_code.co_name == "__iter__" else None
            if yields_batches_of(getattr(prepared, "base_dataloader", None), loader):
                return cls(prepared)
        return None

    def set_epoch(self, epoch: int) -> None:
        """Have accelerate count on from `epoch`."""
        if self.epoch is not None:
            self.epoch = self._prepared().iteration = epoch

    def has_same_loader(self, other: AcceleratePass) -> bool:
        return self._prepared() is other._prepared()

    def skip_nothing(self) -> None:
        self._prepared().skip_batches = 0

    def note_fetch(self) -> None:
        """Unlike Lightning's, accelerate's counts need no correction at a fetch."""

    def consumed(self, fetched: int, ended: bool) -> int | None:
        """How many of this iterator's batches a saved state counts, or None if all of them."""
        if self.epoch is None or (ended and getattr(self._prepared(), "end_of_dataloader", True)):
            return None
        size = self._batches_per_step
        if is_running("_update_state_dict", ACCELERATE):  # For the step it is about to yield.
            return fetched // size * size
        return max(math.ceil(fetched / size) - 1, 0) * size

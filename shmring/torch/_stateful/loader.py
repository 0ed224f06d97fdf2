"""torchdata's StatefulDataLoader with the ring in place of its queues."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.utils.data

from shmring._arguments import integer
from shmring._compat import callers, torch_gate
from shmring._compat import torch as torch_compat
from shmring._loader import mixes
from shmring._output.transform import TransformArgument
from shmring._warnings import warn_caller
from shmring.errors import ShmringError, StateError
from shmring.torch._engines import Engines
from shmring.torch._iterator import LoaderIterator
from shmring.torch._loader import DataLoader, Pinning
from shmring.torch._stateful.passes import StatefulLocalPass, StatefulPasses, StatefulWorkerPasses
from shmring.torch._stateful.samplers import BatchSampler, RandomSampler, State


class StatefulIterator(LoaderIterator):
    _passes: StatefulPasses

    def __init__(self, loader: Any, engines: Engines, saved: State | None) -> None:
        self._saved, self._in_order = saved, loader.in_order or not loader.num_workers
        self._mixes = mixes.mixes_in(loader.dataset)
        super().__init__(loader, engines)

    def __next__(self) -> Any:
        passes = self._passes
        try:
            value = super().__next__()
        except StopIteration:
            passes.finished = True
            raise
        finally:
            del self  # Or a traceback that a notebook keeps would keep the workers.
        passes.count_as_consumed()
        return value

    def state_dict(self) -> State:
        """Where this iterator stands. Give it to the loader's `load_state_dict`."""
        passes, doubt = self._passes, None
        if not self._in_order:
            doubt = (
                "with in_order=False, a stream or a dataset with state may repeat or lose batches"
            )
        elif isinstance(passes, StatefulLocalPass) and (
            passes.lost_a_batch or self._lock.held_here()
        ):
            doubt = "a batch was being loaded, and may be lost. Save between batches"
        if doubt:
            warn_caller(f"This state is not exact: {doubt}.", RuntimeWarning)
        state = passes.state_dict()
        if self._mixes:
            epochs = [mix._epoch() for mix in self._mixes]
            state["shmring_mixes"] = {"shares": mixes.shares_of(self._mixes), "epochs": epochs}
        return state

    @property
    def _finished(self) -> bool:
        return self._passes.finished

    def _new_passes(self, loader: Any) -> StatefulPasses:
        saved, self._saved = self._saved, None
        kind = StatefulWorkerPasses if loader.num_workers else StatefulLocalPass
        return kind(loader, self._engines, saved)


class StatefulDataLoader[T](DataLoader[T]):
    """A `DataLoader` with the `state_dict` and `load_state_dict` of torchdata's class of this name.

    docs/torch.md lists the differences.
    """

    # Lightning rebuilds a loader from this signature and the attributes of the same names.
    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        device: Any = None,
        device_transform: TransformArgument = None,
        pinning: Pinning = "auto",
    ) -> None:
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
            device=device,
            device_transform=device_transform,
            pinning=pinning,
        )
        if snapshot_every_n_steps is not None:
            snapshot_every_n_steps = integer("snapshot_every_n_steps", snapshot_every_n_steps, 0)
        self.snapshot_every_n_steps = snapshot_every_n_steps
        # torch refuses to set these two once it has made its own, which have no state.
        if sampler is None and isinstance(self.sampler, torch.utils.data.RandomSampler):
            vars(self)["sampler"] = RandomSampler(self.sampler.data_source, generator)
        if batch_sampler is None and batch_size is not None:
            vars(self)["batch_sampler"] = BatchSampler(self.sampler, batch_size, drop_last)
        self._loaded: State | None = None
        self._is_begun_early = False  # By `state_dict`, for the next `iter()`.

    def __iter__(self) -> Any:
        if self._is_begun_early and self._current() is not None:
            self._is_begun_early = False
        else:
            self._begin_epoch()
        if self._current()._finished:  # The loaded state is from an epoch's end.
            self._begin_epoch()
        return self._current()

    def __getstate__(self) -> dict[str, Any]:
        return torch_compat.attributes(self)

    def state_dict(self) -> State:
        """The position of the latest iterator. If there is none, the next one is begun now."""
        if self._current() is None:
            self._begin_epoch()
            self._is_begun_early = True
        state: State = self._current().state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on where `state_dict` was saved."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"A state is a dict, not a {type(state_dict).__name__}.")
        if state_dict:
            self._check(state_dict)
            if "shmring_mixes" in state_dict:
                self._restore_mixes(**state_dict["shmring_mixes"])
            self._loaded = dict(state_dict)
            if callers.is_calling(callers.LIGHTNING):
                self._allow_for_lightning(self._loaded)
        torch_compat.keep_iterator(self, None)

    def close(self) -> None:
        """End the workers and free the ring now. `state_dict` still gives the position."""
        self._ring_engines.close()

    def _begin(self) -> StatefulIterator:
        # torch has no loader with a state to hand over to, so any release with the names must do.
        if missing := torch_gate.HOOKS.incompatibility:
            raise ShmringError(
                f"StatefulDataLoader cannot run on torch {torch.__version__}, since {missing}. "
                "Use torchdata's, or shmring.RingLoader."
            )
        self.check_worker_number_rationality()
        iterator = StatefulIterator(self, self._ring_engines, self._loaded)
        self._loaded = None
        return iterator

    def _begin_epoch(self) -> None:
        self._is_begun_early = False
        if self.persistent_workers and self._current() is not None:
            self._current()._rewind(self)
        else:
            torch_compat.keep_iterator(self, None)  # First, so that its ring is free.
            torch_compat.keep_iterator(self, self._begin())

    def _current(self) -> Any:
        return torch_compat.kept_iterator(self)

    def _restore_mixes(self, shares: list[list[str]], epochs: list[int]) -> None:
        found = mixes.mixes_in(self.dataset)
        if (now := mixes.shares_of(found)) != shares:
            raise StateError(
                f"The state was saved with a Mix that took {shares} samples, but this one takes "
                f"{now}. Build the Mix as it was, or go on without the state."
            )
        for mix, epoch in zip(found, epochs, strict=True):
            if not mix._has_been_told:  # The user's own call counts for more.
                mix.set_epoch(epoch)

    def _allow_for_lightning(self, state: State) -> None:
        """It stops at `len` without reading the end, and reads one batch ahead if there is none."""
        consumed = state.get("_num_yielded")
        if consumed is None:
            consumed = state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
        try:
            state["_iterator_finished"] |= consumed >= len(self)  # Or the next epoch is empty.
        except TypeError:
            if consumed and not state["_iterator_finished"]:
                warn_caller(
                    "Lightning had fetched one batch ahead when this state was saved, since the "
                    "loader has no len(). That batch is lost. Give the dataset a __len__.",
                    RuntimeWarning,
                )

    def _check(self, state: Mapping[str, Any]) -> None:
        if "_iterator_finished" not in state:
            raise StateError(
                f"This is not a StatefulDataLoader's state: it has the keys {list(state)!s:.200}."
            )
        saved = state["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in state else 0
        if saved != self.num_workers:
            raise StateError(
                f"The state was saved with num_workers={saved}, and this loader has "
                f"{self.num_workers}. Resume with as many."
            )

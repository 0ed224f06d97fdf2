"""Reads, and where they are wrong corrects, the private counts of Lightning's fit loop."""

import functools
import math
import operator
import pkgutil
import weakref
from typing import Any, NamedTuple

from shmring._compat.callers import LIGHTNING, frames, is_calling, is_running, yields_batches_of
from shmring._compat.releases import Library

_PRIVATE_NAMES = (
    "loops.fetchers:_PrefetchDataFetcher.__next__",
    "loops.fit_loop:_FitLoop.setup_data",
    "loops.fit_loop:_FitLoop.is_resuming",
    "loops.fit_loop:_FitLoop.restarted_mid_epoch",
    "loops.fit_loop:_FitLoop.restarting",
    "loops.fit_loop:_check_dataloader_iterable",
    "loops.progress:_BatchProgress.is_last_batch",
    "loops.progress:_BatchProgress.reset_on_run",
    "loops.progress:_ProcessedTracker.completed",
    "loops.progress:_ProcessedTracker.processed",
    "loops.progress:_ProcessedTracker.ready",
    "loops.progress:_ProcessedTracker.started",
    "loops.progress:_Progress.increment_ready",
    "loops.progress:_Progress.increment_started",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint",
    "utilities.combined_loader:CombinedLoader.flattened",
    "utilities.combined_loader:CombinedLoader.limits",
)
_LOOP_ATTRIBUTES = (
    *("_combined_loader", "_combined_loader_states_to_load", "_data_fetcher", "_restarting"),
    *("epoch_loop.batch_progress", "epoch_progress"),
)


@functools.cache
def library(package: str) -> Library:
    """Lightning comes under two names: `package` is one of `LIGHTNING`."""

    def probe() -> None:
        loop = pkgutil.resolve_name(f"{package}.loops.fit_loop:_FitLoop")(None)
        operator.attrgetter(*_LOOP_ATTRIBUTES)(loop)
        fetcher = pkgutil.resolve_name(f"{package}.loops.fetchers:_PrefetchDataFetcher")()
        operator.attrgetter("length", "prefetch_batches")(fetcher)

    return Library(
        package.partition(".")[0],
        tested=("2.5", "2.6"),
        private_names=[f"{package}.{name}" for name in _PRIVATE_NAMES],
        otherwise="Every epoch is reshuffled, but a resumed run may repeat or skip batches.",
        probe=probe,
    )


def unknown_release_is_calling() -> bool:
    """If so, this warns once, and the rest of this module must not be used."""
    calling = (package for package in LIGHTNING if is_calling((package,)))
    return not all(library(package).is_trusted() for package in calling)


def is_probing() -> bool:
    """Lightning calls `iter()` once only to see that its training loader is iterable."""
    if not is_running("_check_dataloader_iterable", LIGHTNING):
        return False
    loop = next(frames(LIGHTNING, ".loops"), None)
    return loop is not None and loop.f_globals["__name__"].endswith("fit_loop")


class Restart(NamedTuple):
    """Where Lightning goes on after loading a checkpoint: `batches` of `epoch` are done."""

    epoch: int
    batches: int
    starts_epoch: bool = False
    # The epoch has had all its steps, but Lightning enters it once more to run its closing hooks.
    only_closes_epoch: bool = False


class LightningFit:
    """One call of `iter()` by the loop of `Trainer.fit`.

    Lightning makes its first call before it has put a checkpoint's counts in order, stops at
    `len()` without asking for the epoch's end, and fetches one batch ahead if there is no `len()`.
    """

    most_unconsumed = 2  # The batch of the step under way, and a prefetched one.

    def __init__(self, loop: Any, fetching: bool, loader: object) -> None:
        self._loop = weakref.ref(loop)  # It holds the loader.
        self._steps = loop.epoch_loop.batch_progress
        fetcher, loaders = loop._data_fetcher, loop._combined_loader.flattened
        self.epoch: int = loop.trainer.current_epoch
        self.rank: int = loop.trainer.global_rank
        self.is_resuming: bool = loop.is_resuming
        self.is_setting_up = is_running("setup_data", LIGHTNING, ".loops.fit_loop")
        self.is_within_epoch = fetching  # The shorter of two combined loaders is started again.
        self._outer_index = next(
            (index for index, outer in enumerate(loaders) if yields_batches_of(outer, loader)),
            None,
        )
        self.knows_length = math.inf not in loop._combined_loader.limits
        # False if the user's `training_step` takes the iterator, and fetches as much as it likes.
        self._fetches_for_steps = hasattr(fetcher, "prefetch_batches")
        # Within an epoch, a prefetched batch is still to be counted.
        waiting = fetching and self._fetches_for_steps and fetcher.length is None
        self._steps_before = self._steps.total.ready + waiting

    @classmethod
    def find(cls, loader: object) -> LightningFit | None:
        """The training loop's call that is under way. None in validation or in a user's hook."""
        fetch = next(frames(LIGHTNING, ".loops.fetchers"), None)
        fit = next(frames(LIGHTNING, ".loops.fit_loop"), None)
        if fetch is None or fit is None:
            return None
        loop = fit.f_locals.get("self")
        if getattr(loop, "_data_fetcher", None) is not fetch.f_locals.get("self", fetch):
            return None
        return cls(loop, fetch.f_code.co_name == "__next__", loader)

    @property
    def has_step_per_batch(self) -> bool:
        """False if the user's own iterable lies between, which may drop or join batches."""
        return self._outer_index is not None

    def repeats(self, earlier: object) -> bool:
        """Whether Lightning is throwing away the iterator that it made while setting up."""
        return (
            isinstance(earlier, LightningFit)
            and earlier._loop() is self._loop()
            and earlier.is_setting_up
            and earlier.epoch == self.epoch
            and not (self.is_setting_up or self.is_within_epoch)
        )

    def unloaded_state(self) -> Any:
        """The loader's state in a checkpoint from between epochs, which Lightning passes over."""
        loop: Any = self._loop()
        states, loaders = loop._combined_loader_states_to_load, loop._combined_loader.flattened
        stateful = [index for index, outer in enumerate(loaders) if hasattr(outer, "state_dict")]
        if loop.trainer.reload_dataloaders_every_n_epochs or loop.trainer.world_size > 1:
            return None  # It may be another loader's, or another rank's.
        if len(states) != len(stateful) or self._outer_index not in stateful:
            return None
        state = states[stateful.index(self._outer_index)]
        return state.get("dataset_state", state)  # Where torchdata's loader keeps it.

    def restart(self) -> Restart:
        """Where the run goes on. Call it while Lightning is setting up to resume."""
        loop: Any = self._loop()
        epochs, steps = loop.epoch_progress.current, self._steps.current
        limit = max(loop._combined_loader.limits)
        is_last_step = self._steps.is_last_batch or steps.completed >= limit
        if loop.restarting and epochs.ready > epochs.started:
            # Saved as an epoch began, with the step count of the one before.
            self._steps.reset_on_run()
            return Restart(epochs.started, 0, starts_epoch=True)
        between_steps = steps.ready == steps.completed
        if is_last_step and between_steps and epochs.processed >= epochs.started:
            # With max_steps, Lightning would take the ended epoch's steps for the next one's, and
            # cut that short. Have it resume as it does without max_steps.
            loop._restarting = loop.epoch_loop.restarting = False
        if not loop.restarting:
            return Restart(epochs.processed, 0, starts_epoch=True)
        if is_last_step and steps.processed > steps.completed:  # Saved in on_train_batch_end.
            return Restart(epochs.started, 0, starts_epoch=True)
        if is_last_step and between_steps:  # Saved during or after validation.
            return Restart(epochs.started, 0, only_closes_epoch=True)
        return Restart(epochs.started - 1, steps.processed)

    def has_loaded_state(self) -> bool:
        """Whether Lightning itself gave the loader a state. It saves only that of rank 0."""
        loop: Any = self._loop()
        outer = loop._combined_loader.flattened[self._outer_index]
        return hasattr(outer, "load_state_dict") and not loop._combined_loader_states_to_load

    def note_fetch(self) -> None:
        """Resumed from an epoch's last step, Lightning does not count the next epoch as started.

        It would take that run's checkpoints for ones from between epochs, and repeat their steps.
        """
        loop: Any = self._loop()
        if loop.restarted_mid_epoch:
            epochs = loop.epoch_progress
            if epochs.current.started == epochs.current.processed:
                epochs.increment_ready()
                epochs.increment_started()

    def consumed(self, fetched: int, ended: bool) -> int | None:
        """How many of this iterator's batches a saved state counts, or None if all of them."""
        saving = is_running("dump_checkpoint", LIGHTNING)
        if not self._fetches_for_steps or (ended and not saving):
            return None
        steps: int = self._steps.total.ready - self._steps_before
        if saving:  # Lightning runs a step again if the checkpoint is from within it.
            steps -= self._steps.current.ready - self._steps.current.processed
        return max(min(steps, fetched), 0)

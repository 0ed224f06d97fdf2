"""Settles the epoch and the skipped batches between a loader and accelerate, as a pass begins."""

from shmring._compat.accelerate import AcceleratePass
from shmring._loader.epochs import Epochs
from shmring._loader.frameworks.history import History, warn
from shmring._loader.orders import Order
from shmring._loader.state import Position
from shmring.errors import StateError


class AccelerateFollower:
    def __init__(self, epochs: Epochs, order: Order, history: History) -> None:
        self._epochs, self._order, self._history = epochs, order, history

    def follow(self, accelerate: AcceleratePass) -> None:
        """Choose the epoch. The user's `load_state_dict` or `set_epoch` overrides accelerate's."""
        last = self._history.last_pass
        if accelerate.epoch is not None and not self._history.user_chose_start:
            epoch = accelerate.epoch
            if last is not None and last.is_uncounted_by(accelerate):
                # As accelerate would count: a pass that was left early is run again.
                epoch = last.start.epoch + (last.end is not None)
            self._epochs.set_epoch(epoch)
        elif accelerate.epoch is not None:  # The sampler is told each epoch, a loaded one too.
            self._epochs.set_epoch(self._epochs.upcoming().epoch)
        start = self._epochs.upcoming()
        if accelerate.skipped_batches:
            self._check_skipping(accelerate, start)
        elif self._history.loaded is not None:
            self._check_loaded_epoch(self._history.loaded, start)
        elif self._history.accelerate_has_loaded and not (
            self._history.user_chose_start or self._history.has_begun
        ):
            self._warn_if_left_out_of_checkpoint(start)
        if accelerate.dispatches and start.batches and self._epochs.is_epochs_end(start):
            raise StateError(
                f"The state is from the last batch of epoch {start.epoch}, and accelerate cannot "
                f"run an epoch with no batches. Go on with set_epoch({start.epoch + 1})."
            )
        if accelerate.dispatches and self._order.options.world_size > 1:
            warn(
                "accelerate reads only the first process's dataset and shares its batches out, so "
                "the samples of the other ranks are never used. Pass rank=0 and world_size=1, or "
                "iterate over the dataset without accelerator.prepare."
            )
        accelerate.set_epoch(start.epoch)

    def _warn_if_left_out_of_checkpoint(self, start: Position) -> None:
        options = self._order.options
        if options.shuffle or not options.owns_order:  # Otherwise it is likely for validation.
            warn(
                "accelerator.load_state had no state for this dataset, which starts again at "
                f"epoch {start.epoch}. Pass it to accelerator.register_for_checkpointing before "
                "saving and loading, or call set_epoch and skip_first_batches."
            )

    def _check_loaded_epoch(self, loaded: Position, start: Position) -> None:
        if not loaded.batches and self._history.named_epoch == loaded.epoch - 1:
            warn(
                f"set_epoch({loaded.epoch - 1}) names an epoch that had ended when the loaded "
                f"state was saved, so epoch {start.epoch} will be run twice. Under accelerate an "
                f"epoch ends with its last step. Go on with set_epoch({loaded.epoch})."
            )

    def _check_skipping(self, accelerate: AcceleratePass, start: Position) -> None:
        skipped = accelerate.skipped_batches
        if start.batches == skipped:
            accelerate.skip_nothing()  # The loaded state has done it.
        elif start.batches:
            raise StateError(
                f"The loaded state goes on {start.batches:,} batches into epoch {start.epoch}, "
                f"and skip_first_batches would skip {skipped:,} more. Leave skip_first_batches "
                "out: the state is enough."
            )
        elif self._history.loaded is not None:
            if start.epoch and start is self._history.loaded and self._history.named_epoch is None:
                warn(
                    f"The loaded state is from the start of epoch {start.epoch}, whose first "
                    f"{skipped:,} batches skip_first_batches will skip. If it was saved at the "
                    "last step of the epoch before, leave skip_first_batches out. Otherwise "
                    f"call set_epoch({start.epoch})."
                )
        elif not self._history.has_begun and not (
            self._history.has_seed and (start.epoch or self._history.named_epoch is not None)
        ):
            warn(
                f"skip_first_batches resumes in epoch {start.epoch} with seed "
                f"{self._order.options.seed}, which may not be those of the saved run. Pass seed "
                "and call set_epoch first, or save the dataset's state with "
                "accelerator.register_for_checkpointing."
            )

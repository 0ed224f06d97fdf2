"""Which samples make which batch: what all orders share, and the loader's own.

An order yields batches from a position onward, and closes each epoch with an `epoch_end`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from shmring._batch import gather
from shmring._batch.header import Array
from shmring._batch.spec import layout_of
from shmring._engine import seeding
from shmring._engine.records import PendingBatch, Task, new_task_id, split_rows, task_from
from shmring._loader import mixes
from shmring._loader.block_shuffle import BlockOrder, BlockShuffle
from shmring._loader.dataset_epochs import DatasetEpochs
from shmring._loader.options import Options
from shmring._loader.shared_state import SharedState
from shmring._loader.state import Position, SavedState, position_from
from shmring._loader.tasks import batch_details_from
from shmring._warnings import warn_caller
from shmring.errors import ShmringError, StateError

Shuffled = Array | BlockOrder | None  # The samples' indices in order, or None if unshuffled.


class EpochBatch(PendingBatch):
    """A batch of a RingLoader. `position` is the loader's once this has been consumed."""

    position: Position | None = None  # None for a stream's batch: see `Order.position_after`.
    # Other batches to load in turn, if `on_error="skip"` leaves this one with no sample.
    spares: Iterator[EpochBatch] | None = None

    def try_other_samples(self) -> bool:
        if self.spares is None or (spare := next(self.spares, None)) is None:
            return False
        self.tasks, self.layout = spare.tasks, spare.layout
        return True


def epoch_end(next_start: Position | None) -> EpochBatch:
    batch = EpochBatch()
    batch.outcome, batch.position = "end", next_start
    return batch


def used_up(what: str, source: object) -> ShmringError:
    return ShmringError(
        f"The {what} ({type(source).__name__}) gave nothing this epoch, though it did before. It "
        "is, or reads, a one-shot iterator that is used up. Make its __iter__ start afresh."
    )


class Order:
    """The source of a RingLoader's batches: it turns a position into tasks for the engine."""

    # Whether `batches` runs on into later epochs, so that they are prefetched.
    spans_epochs = False

    def __init__(self, dataset: Any, options: Options) -> None:
        self.dataset, self.options = dataset, options
        self.dataset_epochs = DatasetEpochs(dataset)
        self.shared_state, self._mixes = SharedState(dataset), mixes.mixes_in(dataset)
        self._packings = mixes.packings_in(dataset)
        # Within a wrapper that has no `set_epoch`, only the user can set a Mix's epoch.
        self._hidden_mixes = [] if self.dataset_epochs.applies else self._mixes
        has_shared_state = bool(self.shared_state.parts and options.num_workers)
        self.sets_epoch_first = has_shared_state and self.dataset_epochs.applies
        # The dataset's `set_epoch` has been called for each epoch from this one on.
        self.first_epoch = 0
        self.current_epoch = -1  # The epoch that began last, or that a loaded state is from.
        self.last_drawn_epoch = -1  # The epoch of the last batch that went to the engine.

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, start: Position) -> Iterator[EpochBatch | None]:
        raise NotImplementedError

    def position_after(self, batch: EpochBatch, before: Position) -> Position:
        """The position after a batch for which only the worker's result can tell it."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Called when the user, or `forever`, chooses the next epoch."""

    def explain_empty_epoch(self) -> Exception | None:
        """An epoch had no batch, though an earlier one had. Returns the error, if it is one."""
        return None

    def dataset_length(self) -> int | None:
        """None if it is unknown. Wrappers often have a `__len__` that only raises."""
        try:
            return len(self.dataset)
        except TypeError, NotImplementedError:
            return None

    def shape(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        return {
            "length": self.dataset_length(),
            "batch_size": self.options.batch_size,
            "drop_last": self.options.drop_last,
            **({"mix": mixes.shares_of(self._mixes)} if self._mixes else {}),
            **({"packing": self._packings} if self._packings else {}),
        }

    def save(self, position: Position) -> Any:
        """The "order" entry of a saved state."""
        return None

    def restore(self, saved: SavedState) -> Position:
        """Check a saved state, and undo `save`."""
        raise NotImplementedError

    def batches_in(self, samples: int) -> int:
        size = self.options.batch_size or 1
        return samples // size if self.options.drop_last else math.ceil(samples / size)

    def batch_of(self, keys: Sequence[Any], epoch: int, number: int, position: int) -> EpochBatch:
        """One task for an indexed dataset. A batch of a `fill` dataset is split among workers."""
        options, rows = self.options, len(keys)
        layout, drawn_spec, checksum, shares = None, None, 0, [(0, rows)]
        if options.kind == "fill":
            spec = self.dataset.spec
            if hasattr(keys[0], "_spec_in"):  # `AspectBuckets` gives its keys the batch's size.
                spec = drawn_spec = keys[0]._spec_in(self.dataset)
            elif callable(spec):
                # The same on every rank, so that all take equally long over a step.
                spec = drawn_spec = spec(seeding.generator("spec", options.seed, epoch, number))
            layout = layout_of(spec, rows)
            parts = max(1, min(options.num_workers, math.ceil(rows / options.threads_per_worker)))
            checksum, shares = layout.checksum, split_rows(rows, parts)
        details = batch_details_from((self.first_epoch, position, rows, drawn_spec, checksum))
        tasks = []
        for first, end in shares:
            tasks.append(task_from((new_task_id(), keys[first:end], epoch, number, first, details)))
        batch, self.last_drawn_epoch = EpochBatch(tasks, layout), epoch
        batch.seed, batch.rank = options.seed, options.rank
        return batch

    def warn_of_hidden_mix(self, epoch: int) -> None:
        if epoch and any(map(mixes.is_left_at_first_epoch, self._hidden_mixes)):
            self._hidden_mixes = []
            warn_caller(
                f"The {type(self.dataset).__name__} holds a Mix, but has no set_epoch to pass on, "
                "so every epoch reads the same part of each source. Call mix.set_epoch(epoch) "
                "before each one. To keep those samples, call mix.set_epoch(0) once.",
                RuntimeWarning,
            )

    def set_epoch_in_shared_state(self, epoch: int) -> bool:
        """Call a `set_epoch` that may write to shared memory, here and while no worker is loading.

        Returns whether the workers must be replaced: old ones would repeat the call and write
        again, while new ones inherit its effect. An iterable dataset's workers may hold state from
        the last epoch, so they are kept if the call only writes the epoch's number.
        """
        shared, epochs, seed = self.shared_state, self.dataset_epochs, self.options.seed
        missed = epochs.missed(self.first_epoch, epoch)
        for number in missed or [epoch]:  # Again, as another loader may share the dataset.
            with shared.watching(number):
                seeding.preserving_globals(epochs.advance, seed, self.first_epoch, number)
        may_repeat_call = self.options.kind == "iterable" and shared.holds_only_the_epoch
        return bool(missed) and shared.is_written and not may_repeat_call

    def prepare_spec(self, epoch: int) -> None:
        """Set the epoch of the consumer's dataset, whose `spec` method may depend on it."""
        if self.options.kind == "fill" and callable(self.dataset.spec):
            advance, seed = self.dataset_epochs.advance, self.options.seed
            seeding.preserving_globals(advance, seed, self.first_epoch, epoch)


class OwnOrder(Order):
    """Fixed by the seed and the epoch, so it can start anywhere, and run on into later epochs."""

    def __init__(self, dataset: Any, options: Options) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"dataset ({type(dataset).__name__}) has no __len__. Add one, or pass a sampler."
            )
        super().__init__(dataset, options)
        # Every rank must get a batch at each step. So if all samples of a batch are skipped, it
        # borrows the samples of a later batch.
        sharded = options.world_size > 1 and options.pad_shards
        self._borrows = sharded and options.on_error == "skip"
        # Prefetching the next epoch calls the dataset's `set_epoch`, which cannot be undone. That
        # must wait if a worker may still have to load borrowed samples of this epoch, or if the
        # call would be made on the consumer's copy, from which a dead worker's replacement starts.
        moves_dataset = options.kind == "fill" and callable(self.dataset.spec)
        cannot_go_back = self.dataset_epochs.applies and (self._borrows or moves_dataset)
        # It must also wait if the epoch lies in shared memory, where a change reaches all workers.
        shares_epoch = self._hidden_mixes or (self.shared_state.parts and options.num_workers)
        self.spans_epochs = not cannot_go_back and not shares_epoch

    def __len__(self) -> int:
        return self.batches_in(len(self._shard(len(self.dataset))))

    def shape(self) -> dict[str, Any]:
        options = self.options
        sharding = {"world_size": options.world_size, "pad_shards": options.pad_shards}
        name = "shuffled" if options.shuffle else "plain"
        if isinstance(options.shuffle, BlockShuffle):
            name = f"blocks of {options.shuffle.block}, {options.shuffle.window} at a time"
        return {"order": name, **super().shape(), **sharding}

    def restore(self, saved: SavedState) -> Position:
        # Ranks take the order's samples in turn, so the first n batches of all ranks hold the same
        # samples at any world size. Without `pad_shards`, this rank may lack the last batch.
        if saved.resized and saved.batches == len(self) + 1:
            return Position(saved.epoch, len(self))
        if saved.batches > len(self):
            raise StateError(
                f"The state is at batch {saved.batches:,}, but an epoch of this loader has "
                f"only {len(self):,}. Load each rank's own state, or start afresh with set_epoch."
            )
        return Position(saved.epoch, saved.batches)

    def batches(self, start: Position) -> Iterator[EpochBatch | None]:
        size, length = self.options.batch_size or 1, len(self.dataset)
        shard = self._shard(length)
        total = self.batches_in(len(shard))
        keys_at = _compact_keys if size >= gather.fewest_rows(self.dataset) else _keys
        for epoch in self._epochs_from(start):
            yield from self._prepare_epoch(epoch, start)
            order = self._shuffled(length, epoch)
            for number in range(start.batches if epoch == start.epoch else 0, total):
                places = shard[number * size : (number + 1) * size]
                batch = self.batch_of(keys_at(order, places, length), epoch, number, number * size)
                batch.position = position_from((epoch, number + 1, None, None))
                if self._borrows:
                    batch.spares = self._spares(order, places, length, batch.tasks[0])
                yield batch
            order = batch = None  # type: ignore[assignment]  # Free it before the next is made.
            yield epoch_end(Position(epoch + 1))

    def _epochs_from(self, start: Position) -> Iterable[int]:
        return itertools.count(start.epoch) if self.spans_epochs else [start.epoch]

    def _prepare_epoch(self, epoch: int, start: Position) -> Iterator[None]:
        """Yields None, which tells the engine to ask again later, until `epoch` may be loaded.

        A dataset with `set_epoch` is prefetched at most one epoch ahead. The user may still choose
        another epoch, and a call of its `set_epoch` cannot be undone.
        """
        while self.dataset_epochs.applies and epoch > max(start.epoch, self.current_epoch) + 1:
            yield None
        self.prepare_spec(epoch)

    def _shuffled(self, length: int, epoch: int) -> Shuffled:
        shuffle, seed = self.options.shuffle, self.options.seed
        if isinstance(shuffle, BlockShuffle):
            return BlockOrder(shuffle, length, seed, epoch)
        return seeding.permutation(length, seed, epoch) if shuffle else None

    def _shard(self, length: int) -> range:
        """This rank's indices into the epoch's order. Those past its end wrap round."""
        options = self.options
        if options.pad_shards:
            length = math.ceil(length / options.world_size) * options.world_size
        return range(options.rank, length, options.world_size)

    def _spares(
        self, order: Shuffled, places: range, length: int, task: Task
    ) -> Iterator[EpochBatch]:
        for first in range(places.stop, places.stop + length, len(places)):
            keys = _keys(order, range(first, first + len(places)), length)
            yield self.batch_of(keys, task.epoch, task.number, task.details.position)


def _keys(order: Shuffled, places: range, length: int) -> list[int]:
    if places[-1] >= length:
        inside = range(places.start, length, places.step)
        wrapped = [place % length for place in places[len(inside) :]]
        rest = wrapped if order is None else [int(order[place]) for place in wrapped]
        return _keys(order, inside, length) + rest if inside else rest
    if order is None:
        return list(places)
    keys: list[int] = order[places.start : places.stop : places.step].tolist()
    return keys


def _compact_keys(order: Shuffled, places: range, length: int) -> Sequence[int]:
    """As `_keys`, for a table, whose batches are too long to make an object for each key."""
    if places[-1] >= length:
        return _keys(order, places, length)
    if order is None:
        return gather.compact_keys(np.arange(places.start, places.stop, places.step))
    return gather.compact_keys(order[places.start : places.stop : places.step])

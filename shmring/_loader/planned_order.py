"""The order of a `BatchPlanner`, which the loader seeds, shards and resumes as it does its own."""

from collections.abc import Iterator
from typing import Any

from shmring._loader.options import Options
from shmring._loader.orders import EpochBatch, Order, OwnOrder, epoch_end
from shmring._loader.planner import BatchPlanner, Plan, Step
from shmring._loader.state import Position, SamplerProgress, SavedState, is_count
from shmring.errors import StateError


class PlannedOrder(OwnOrder):
    """A position's `sampler.samples` counts the samples that all ranks together have consumed."""

    def __init__(self, dataset: Any, options: Options) -> None:
        super().__init__(dataset, options)
        self._planner: BatchPlanner = options.batch_sampler
        planner, self._name = self._planner, type(self._planner).__name__
        if planner._seed or planner._world_size > 1:
            raise ValueError(
                f"Under RingLoader, {self._name} takes the loader's seed, rank and world_size. "
                "Pass them to the loader instead."
            )
        moves_samples = any(mix._shuffle or mix._has_other_samples_later() for mix in self._mixes)
        if moves_samples and self.dataset_epochs.applies:
            raise ValueError(
                f"{self._name} needs each index to be the same sample in every epoch, and in a Mix "
                "it is not. Join the datasets with ConcatDataset, or pack each and mix those."
            )
        planner._check_dataset(dataset)
        self._check_length()

    def __len__(self) -> int:
        options = self.options
        steps = self._planner._steps_per_epoch(options.world_size)
        with_a_sample = len(range(options.rank, self._planner._sample_count, options.world_size))
        return steps if options.pad_shards else min(steps, with_a_sample)

    def shape(self) -> dict[str, Any]:
        shape = {"order": "planned", **Order.shape(self), **self._planner._summary()}
        del shape["batch_size"], shape["drop_last"]
        return shape

    def save(self, position: Position) -> Any:
        if position.sampler is None and position.batches:  # A framework has named only the step.
            steps = self._steps(self._planner._plan(self.options.seed, position.epoch), 0)
            return {"samples": max(s.consumed for s in steps if s.number < position.batches)}
        return {"samples": (position.sampler or SamplerProgress()).samples}

    def restore(self, saved: SavedState) -> Position:
        consumed = saved.order.get("samples") if isinstance(saved.order, dict) else None
        if consumed is None or not is_count(consumed) or consumed > self._planner._sample_count:
            raise StateError(f"The state's record of {self._name} is damaged: {saved.order!r:.200}")
        if not consumed:
            return Position(saved.epoch)
        # The count of batches is that of this world size, so that the epoch ends at `len`.
        following = next(self._steps(self._planner._plan(saved.seed, saved.epoch), consumed), None)
        batches = len(self) if following is None else following.number
        return Position(saved.epoch, batches, SamplerProgress(consumed))

    def batches(self, start: Position) -> Iterator[EpochBatch | None]:
        self._check_length()
        for epoch in self._epochs_from(start):
            yield from self._prepare_epoch(epoch, start)
            yield from self._rest_of_epoch(start if epoch == start.epoch else Position(epoch))
            yield epoch_end(Position(epoch + 1))

    def _rest_of_epoch(self, start: Position) -> Iterator[EpochBatch]:
        epoch, plan = start.epoch, self._planner._plan(self.options.seed, start.epoch)
        for step in self._steps(plan, (start.sampler or SamplerProgress()).samples):
            if step.number >= start.batches:
                batch = self.batch_of(step.keys, epoch, step.number, step.place)
                batch.position = Position(epoch, step.number + 1, SamplerProgress(step.consumed))
                if self._borrows:
                    batch.spares = self._other_batches(plan, epoch, step)
                yield batch

    def _steps(self, plan: Plan, consumed: int) -> Iterator[Step]:
        rank, world_size = self.options.rank, self.options.world_size
        return self._planner._steps(plan, consumed, rank, world_size, self.options.pad_shards)

    def _other_batches(self, plan: Plan, epoch: int, step: Step) -> Iterator[EpochBatch]:
        """To stand in for a batch whose samples are all skipped."""
        after = int(plan.cuts.searchsorted(step.place, "right"))
        for number in range(after, after + len(plan.cuts) - 1):
            yield self.batch_of(self._planner._keys(plan, number), epoch, step.number, step.place)

    def _check_length(self) -> None:
        if len(self.dataset) != self._planner._sample_count:
            raise ValueError(
                f"{self._name} was made for {self._planner._sample_count:,} samples, but the "
                f"dataset has {len(self.dataset):,}. Make it from this dataset."
            )

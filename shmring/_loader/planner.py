"""Batch samplers that plan a whole epoch from a seed, such as `data.Buckets`.

A plan is the same on every rank, and ranks take its batches in turn. So what all ranks have
consumed is always the start of the plan, and one number, a count of samples, resumes it at any
world size.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmring._arguments import integer
from shmring._batch.header import Array
from shmring._loader.state import is_count
from shmring.errors import StateError


class Plan(NamedTuple):
    """One epoch. Batch `n` holds `samples[cuts[n] : cuts[n + 1]]`, and no batch is empty."""

    samples: Array
    cuts: Array

    def keys(self, number: int) -> list[int]:
        """Numbers past the last batch wrap round."""
        number %= len(self.cuts) - 1
        keys: list[int] = self.samples[self.cuts[number] : self.cuts[number + 1]].tolist()
        return keys


class Step(NamedTuple):
    """One rank's batch."""

    number: int  # Within the rank's epoch.
    keys: list[int]
    place: int  # Of its first sample in the plan.
    consumed: int  # Samples of the plan that all ranks have had after this step.


class BatchPlanner:
    """A subclass gives `_plan` and `_summary`. Every epoch has the same number of batches.

    RingLoader calls `_steps` with its own seed and rank. Other loaders iterate, and get those that
    were passed here.
    """

    def __init__(self, samples: int, batches: int, seed: int, rank: int, world_size: int) -> None:
        self._sample_count, self._batch_count = samples, batches
        self._seed, self._rank = integer("seed", seed, 0), integer("rank", rank, 0)
        self._world_size = integer("world_size", world_size, 1)
        if self._rank >= self._world_size:
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")
        self._next_epoch = 0

    def __len__(self) -> int:
        return self._steps_per_epoch(self._world_size)

    def __iter__(self) -> Iterator[list[int]]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass takes the next one."""
        self._next_epoch = integer("epoch", epoch, 0)

    def _plan(self, seed: int, epoch: int) -> Plan:
        """It holds each sample once. Any run of samples within a batch must be a valid batch."""
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        """All that decides the plans, as JSON's types. A saved state must agree with it."""
        raise NotImplementedError

    def _check_dataset(self, dataset: Any) -> None:
        """Raise if this planner cannot serve a loader of that dataset."""

    def _keys(self, plan: Plan, number: int) -> list[int]:
        """A batch's keys, as the dataset gets them."""
        return plan.keys(number)

    def _steps_per_epoch(self, world_size: int) -> int:
        return -(-self._batch_count // world_size)

    def _steps(
        self, plan: Plan, consumed: int, rank: int, world_size: int, repeats: bool = True
    ) -> Iterator[Step]:
        """One rank's share of what follows the first `consumed` samples.

        Where too few samples are left to give each rank a batch, `repeats` fills the last step
        with batches from the start of the epoch.
        """
        rest = Plan(plan.samples, _cuts_from(plan.cuts, consumed, world_size))
        batches = len(rest.cuts) - 1
        firsts = range(0, batches, world_size)
        for number, first in enumerate(firsts, self._steps_per_epoch(world_size) - len(firsts)):
            ours, consumed = first + rank, int(rest.cuts[min(first + world_size, batches)])
            if ours < batches:
                yield Step(number, self._keys(rest, ours), int(rest.cuts[ours]), consumed)
            elif repeats:
                yield Step(number, self._keys(plan, ours - batches), len(plan.samples), consumed)


def is_planner(batch_sampler: object) -> bool:
    """False for a user's subclass that has its own `__iter__`, which a plan would pass over."""
    return getattr(type(batch_sampler), "__iter__", None) is BatchPlanner.__iter__


def _cuts_from(cuts: Array, consumed: int, world_size: int) -> Array:
    """The cuts from `consumed` on, with a few batches split so that all ranks get equally many.

    New cuts are preferred in an order that does not depend on `consumed`: the middles of batches
    from the last backwards, and then any other place. So a resume splits as the saved run did.
    """
    later = cuts[cuts > consumed]
    missing = -len(later) % world_size
    middles = ((cuts[:-1] + cuts[1:]) // 2)[np.diff(cuts) > 1]
    added = middles[middles > consumed][::-1][:missing]
    if len(added) < missing:
        others = np.setdiff1d(np.arange(consumed + 1, cuts[-1]), np.append(later, added))
        added = np.append(added, others[::-1][: missing - len(added)])
    return np.sort(np.concatenate([[consumed], later, added]))


class _Pass(Iterator[list[int]]):
    """One epoch under another loader than RingLoader. A StatefulDataLoader saves its state.

    It takes its epoch at the first `next`, because torch makes iterators that it never reads.
    """

    def __init__(self, planner: BatchPlanner) -> None:
        self._planner, self._consumed = planner, 0
        self._epoch: int | None = None
        self._steps: Iterator[Step] | None = None

    def __next__(self) -> list[int]:
        planner = self._planner
        if self._steps is None:
            if self._epoch is None:
                self._begin(planner._next_epoch)
            assert self._epoch is not None
            plan = planner._plan(planner._seed, self._epoch)
            self._steps = planner._steps(plan, self._consumed, planner._rank, planner._world_size)
        step = next(self._steps)
        self._consumed = step.consumed
        return step.keys

    def state_dict(self) -> dict[str, Any]:
        epoch = self._planner._next_epoch if self._epoch is None else self._epoch
        return {"epoch": epoch, "samples": self._consumed, "planner": self._summary()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("planner") != self._summary():
            raise StateError(
                f"The state was saved with the batch sampler {state.get('planner')}, but this one "
                f"is {self._summary()}. Build it as it was, or go on without the state."
            )
        if not is_count(state.get("epoch")) or not is_count(state.get("samples")):
            raise StateError(f"The state of the batch sampler is damaged: {state!r:.200}")
        self._consumed, self._steps = state["samples"], None
        self._begin(state["epoch"])

    def _begin(self, epoch: int) -> None:
        self._epoch, self._planner._next_epoch = epoch, epoch + 1

    def _summary(self) -> dict[str, Any]:
        return {**self._planner._summary(), "seed": self._planner._seed}

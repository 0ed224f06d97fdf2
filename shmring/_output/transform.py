"""The user's `device_transform`. It runs once for each batch, as that batch is handed over."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from shmring._engine import seeding
from shmring._engine.records import PendingBatch

# As the user gives it: a function of a batch, or several that are applied in turn.
TransformArgument = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Transform:
    """Steps with a parameter `rng` share one generator, seeded by the batch's epoch and number."""

    def __init__(self, argument: Any) -> None:
        listed = isinstance(argument, (list, tuple)) and not callable(argument)
        steps = list(argument) if listed else [argument]
        for step in steps:
            if not callable(step):
                raise TypeError(
                    f"device_transform must be callable, or a list of callables, not {step!r:.80}."
                )
        self._steps = [(step, _wants_rng(step)) for step in steps]

    def __call__(self, value: Any, batch: PendingBatch) -> Any:
        rng = None
        for step, wants_rng in self._steps:
            if wants_rng:
                task = batch.tasks[0]
                key = (batch.seed, batch.rank, task.epoch, task.number)
                rng = rng or seeding.generator("transform", *key)
                value = step(value, rng=rng)
            else:
                value = step(value)
        return value


def transform_from(argument: TransformArgument) -> Transform | None:
    return None if argument is None else Transform(argument)


def _wants_rng(step: Any) -> bool:
    if isinstance(step, functools.partial) and "rng" in step.keywords:
        return False  # The user has chosen one.
    try:
        # A torch module passes its arguments on to `forward`.
        parameters = inspect.signature(getattr(step, "forward", step)).parameters
    except TypeError, ValueError:  # Some functions written in C have no signature.
        return False
    return "rng" in list(parameters)[1:]

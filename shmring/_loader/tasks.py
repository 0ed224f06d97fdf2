"""What a RingLoader's tasks carry in `details`, besides their keys."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from shmring._engine.records import StreamMark


class BatchDetails(NamedTuple):
    """For an indexed dataset. Only one with `fill` needs more than the first."""

    first_epoch: int  # Of the unbroken run of epochs that the task's epoch belongs to.
    position: int  # How many samples of this epoch and rank come before the batch.
    batch_rows: int  # Of the whole batch, which several tasks may share.
    spec: Any  # None unless the dataset draws one for each batch.
    layout_checksum: int


# As `_make`, but with no Python call.
batch_details_from: Callable[[tuple[Any, ...]], BatchDetails] = functools.partial(
    tuple.__new__, BatchDetails
)


class StreamStart(NamedTuple):
    """Starts a worker's pass over an iterable dataset, after `batches` consumed ones."""

    batches: int
    state: bytes | None  # The dataset's, pickled. With no batches, from the last pass's end.
    iterator_state: bytes | None = None
    digest: int | None = None  # Of the consumed items, if a replay is to be checked.
    ended: bool = False  # No item follows those batches.
    earlier: StreamMark | None = None  # As in `StreamReport`.
    first: StreamMark | None = None


class StreamDetails(NamedTuple):
    """For an iterable dataset."""

    first_epoch: int  # As in `BatchDetails`.
    start: StreamStart | None  # Only in a worker's first task of a pass.
    repeat: int  # How often the stream has been started again, to fill this epoch.

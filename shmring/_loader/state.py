"""How far the consumer has come, and the saved form of that."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from shmring._engine.records import StreamMark
from shmring._warnings import warn_caller
from shmring.errors import StateError

VERSION = 1
# A resume calls the dataset's `set_epoch` for each epoch from `first_epoch` on, which the first
# release did not save. It is taken as 0, unless the state's epoch is past this number: a user's
# `set_epoch` must have jumped there, and so many calls would take too long.
_LONGEST_RUN = 100_000


class SamplerProgress(NamedTuple):
    """What a sampler had given by some batch."""

    samples: int = 0
    last: list[Any] | int | None = None  # The last batch's keys, or their checksum.
    sampler: Any = None  # Its own state.
    ended: bool = False  # Whether that state was taken after the epoch's last batch.
    digest: int | None = None  # Of all keys so far, for a sampler without state.


class ShardProgress(NamedTuple):
    """How far one worker's iterator has been consumed."""

    batches: int = 0
    ended: bool = False
    # The dataset's, pickled. Before the first batch, it is the one from the last epoch's end.
    state: bytes | None = None
    iterator_state: bytes | None = None
    digest: int | None = None  # Of the items so far.
    earlier: StreamMark | None = None  # As in `StreamReport`.
    first: StreamMark | None = None


class StreamProgress(NamedTuple):
    turn: int  # The worker whose batch comes next.
    shards: tuple[ShardProgress, ...]
    repeat: int = 0  # How often the stream has been started again, for `batches_per_epoch`.


class Position(NamedTuple):
    """How far the user has come: `batches` batches of `epoch` are consumed.

    It is replaced and never changed, so a signal handler or a thread never sees half of an update.
    """

    epoch: int = 0
    batches: int = 0
    sampler: SamplerProgress | None = None
    stream: StreamProgress | None = None


# Makes a Position from a tuple, as `Position._make` does, but saves a Python call for each batch.
position_from: Callable[[tuple[Any, ...]], Position] = functools.partial(tuple.__new__, Position)


class SavedState(NamedTuple):
    seed: int
    epoch: int
    batches: int
    order: Any  # What else the order needs to go on from there, as the order saved it.
    first_epoch: int = 0  # The dataset's `set_epoch` has been called for each epoch from this one.
    resized: bool = False  # Set by `load`, if the state is from another world size.


_ENTRIES = ("seed", "epoch", "batches", "order", "first_epoch")


def save(saved: SavedState, shape: dict[str, Any]) -> dict[str, Any]:
    """`shape` is what a restoring loader must match."""
    entries = {name: getattr(saved, name) for name in _ENTRIES}
    return copy.deepcopy({"version": VERSION, **entries, "loader": shape})


def load(state: Any, shape: dict[str, Any]) -> SavedState:
    if not isinstance(state, Mapping) or not is_count(state.get("version")):
        raise StateError(f"This is not a state from RingLoader.state_dict(): {state!r:.200}")
    if state["version"] > VERSION:
        raise StateError(
            f"The state has format version {state['version']}, but this shmring reads up to "
            f"version {VERSION}. Upgrade shmring."
        )
    if "first_epoch" not in state and is_count(state.get("epoch")):
        state = {**state, "first_epoch": 0 if state["epoch"] <= _LONGEST_RUN else state["epoch"]}
    counts = ("seed", "epoch", "batches", "first_epoch")
    damaged = [name for name in counts if not is_count(state.get(name))]
    if damaged or "order" not in state or not isinstance(state.get("loader"), Mapping):
        raise StateError(f"The state is damaged, or lacks entries: {state!r:.200}")
    resized = _is_resized(state["loader"], shape)
    for name, value in shape.items():
        # The first two releases did not record a Mix.
        saved = state["loader"].get(name, value if name == "mix" else None)
        is_size = name in ("batch_size", "world_size") and "world_size" in shape
        if saved != value and not (resized and is_size):
            cure = "Keep batch_size times world_size" if is_size else "Build the loader"
            raise StateError(
                f"The state was saved with {name}={saved!r}, but this loader has {name}={value!r}. "
                f"{cure} as it was, or start afresh with set_epoch({state['epoch'] + 1})."
            )
    return SavedState(*copy.deepcopy([state[name] for name in _ENTRIES]))._replace(resized=resized)


def _is_resized(saved: Mapping[str, Any], shape: Mapping[str, Any]) -> bool:
    """Whether the same global batch is now shared among another number of ranks."""
    sizes = [side.get(name) for side in (saved, shape) for name in ("batch_size", "world_size")]
    if not all(map(is_count, sizes)):
        return False
    rows_before, ranks_before, rows, ranks = cast(list[int], sizes)
    return ranks != ranks_before and rows * ranks == rows_before * ranks_before


def warn_unchecked(what: str, why: str) -> None:
    warn_caller(
        f"To resume, {what} is run again up to the saved batch, but whether it repeats itself "
        f"cannot be checked, because {why}. If its order differs, samples are lost and repeated. "
        "Give it state_dict and load_state_dict to be sure.",
        RuntimeWarning,
    )


def is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def has_state(sampler_or_dataset: object) -> bool:
    return all(hasattr(sampler_or_dataset, name) for name in ("state_dict", "load_state_dict"))

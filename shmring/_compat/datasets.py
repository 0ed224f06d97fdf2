"""The streams of Hugging Face's `datasets`. It is safe without their private names."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def is_imported() -> bool:
    return bool(sys.modules.get("datasets.iterable_dataset"))


def forget_loaded_states(objects: Iterable[Any]) -> None:
    """Otherwise a later iteration could start from a state that no iteration has used."""
    for stream in _instances(objects, "IterableDataset"):
        stream._starting_state_dict = None


@contextlib.contextmanager
def preserve_epochs(objects: Iterable[Any]) -> Iterator[None]:
    """In this block, a stream's `load_state_dict` does not set its epoch.

    All workers share that epoch, and a state from before an iteration's first item has an old one.
    """
    streams = _instances(objects, "IterableDataset")
    try:
        for stream in streams:
            vars(stream)["set_epoch"] = lambda epoch: None
        yield
    finally:
        for stream in streams:
            vars(stream).pop("set_epoch", None)


def may_have_shuffle_buffer(objects: list[Any]) -> bool:
    """Whether any stream may shuffle through a buffer, whose rows its `state_dict` leaves out.

    Trying one batch would not show that if the batch came from another of the mixed sources.
    """
    name = "BufferShuffledExamplesIterable"
    is_known = hasattr(sys.modules["datasets.iterable_dataset"], name)
    return bool(_instances(objects, name if is_known else "IterableDataset"))


def _instances(objects: Iterable[Any], class_name: str) -> list[Any]:
    kind = getattr(sys.modules.get("datasets.iterable_dataset"), class_name, ())
    return [value for value in objects if issubclass(type(value), kind)]

"""What a loader knows of `data.Mix` and `data.Packed`, which may lie within other datasets."""

from typing import Any

from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.contents import held_by


class MixesSources:
    """A dataset of ours whose samples depend on its epoch, and on its sources' shares."""

    _has_been_told = False  # Whether its `set_epoch` has been called.
    _shuffle: bool | BlockShuffle = False  # These two are missing from older pickles.
    _seed = 0

    def set_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def _epoch(self) -> int:
        raise NotImplementedError

    def _counts_and_sizes(self) -> list[tuple[int, int]]:
        """For each source: how many of an epoch's samples it gives, and how many it has."""
        raise NotImplementedError

    def _has_other_samples_later(self) -> bool:
        """Whether an epoch ends partway through some source, so that the next one reads on."""
        return any(count and count % size for count, size in self._counts_and_sizes())


class PacksDocuments:
    """A dataset of ours whose rows are planned from the lengths of documents."""

    _packing: str  # All that decides the rows, in words.


def mixes_in(dataset: Any) -> list[MixesSources]:
    return _found_in(dataset, MixesSources)


def packings_in(dataset: Any) -> list[str]:
    """What a saved state must agree with."""
    return [packed._packing for packed in _found_in(dataset, PacksDocuments)]


def shares_of(mixes: list[MixesSources]) -> list[list[str]]:
    """What a saved state must agree with."""
    return [
        [f"{count} of {size}" for count, size in mix._counts_and_sizes()]
        + ([f"shuffle={mix._shuffle}, seed={mix._seed}"] if mix._shuffle else [])
        for mix in mixes
    ]


def is_left_at_first_epoch(mix: MixesSources) -> bool:
    """Whether nobody has set its epoch, though a later one would have other samples."""
    return mix._has_other_samples_later() and not mix._has_been_told and not mix._epoch()


def _found_in[T](dataset: Any, wanted: type[T]) -> list[T]:
    """Among the dataset itself, and those within its wrappers and their containers."""

    def is_dataset(kind: type) -> bool:
        return any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "fill"))

    found = held_by(dataset, enters=is_dataset)
    return [value for value, _ in found if issubclass(type(value), wanted)]

"""The order of a user's sampler, which runs in the consumer, ahead of what is consumed."""

import copy
import itertools
import zlib
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from shmring._loader import digests, portable
from shmring._loader.options import Options
from shmring._loader.orders import EpochBatch, Order, epoch_end, used_up
from shmring._loader.state import (
    Position,
    SamplerProgress,
    SavedState,
    has_state,
    is_count,
    warn_unchecked,
)
from shmring.errors import BatchError, StateError


class _Drawn(NamedTuple):
    """A batch's keys, with the sampler's state after them."""

    keys: list[Any]
    state: Any = None
    ended: bool = False  # Whether this is the sampler's last batch of the epoch.
    digest: int | None = None  # Of all the epoch's keys so far.


class SampledOrder(Order):
    """For any sampler. To resume, it is run again up to the saved batch, which must agree."""

    def __init__(self, dataset: Any, options: Options) -> None:
        super().__init__(dataset, options)
        self._sampler = options.any_sampler
        # torch's BatchSampler has no `set_epoch`, but the sampler that it wraps may.
        inner = getattr(self._sampler, "sampler", None)
        self._takes_epoch: Any = self._sampler if hasattr(self._sampler, "set_epoch") else inner
        self._named_epoch: int | None = None

    def __len__(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise TypeError("The loader has no len(), because its sampler has none.")
        count = len(self._sampler)
        return self.batches_in(count) if self.options.batch_sampler is None else count

    def set_epoch(self, epoch: int) -> None:
        self._tell_sampler(epoch)

    def explain_empty_epoch(self) -> Exception | None:
        inner = getattr(self._sampler, "sampler", None)
        spent = isinstance(self._sampler, Iterator) or isinstance(inner, Iterator)
        return used_up("sampler", self._sampler) if spent else None

    def shape(self) -> dict[str, Any]:
        name = "sampler" if self.options.batch_sampler is None else "batch_sampler"
        return {"order": name, **super().shape()}

    def save(self, position: Position) -> Any:
        samples, last, state, ended, digest = position.sampler or SamplerProgress()
        return {
            "samples": samples,
            "last": _checksum(last) if isinstance(last, list) else last,
            "sampler": portable.encode(state),
            "ended": ended,
            "digest": digest,
            "named_epoch": self._named_epoch,
        }

    def restore(self, saved: SavedState) -> Position:
        progress, named_epoch = self._read(saved)
        if saved.batches and progress.digest is None:
            old = "digest" not in saved.order
            why = "the state only records its last batch" if old else "its keys cannot be read"
            warn_unchecked("the sampler", why)
        self._tell_sampler(named_epoch)
        return Position(saved.epoch, saved.batches, progress)

    def batches(self, start: Position) -> Iterator[EpochBatch]:
        epoch, samples = start.epoch, (start.sampler or SamplerProgress()).samples
        self.prepare_spec(epoch)
        for number, (keys, state, ended, digest) in enumerate(
            self._pass_from(start), start.batches
        ):
            if not keys:
                raise BatchError(f"batch_sampler gave no keys for batch {number}. Leave it out.")
            batch = self.batch_of(keys, epoch, number, samples)
            samples += len(keys)
            progress = SamplerProgress(samples, keys, state, ended, digest)
            batch.position = Position(epoch, number + 1, progress)
            yield batch
        yield epoch_end(Position(epoch + 1))

    def _pass_from(self, start: Position) -> Iterator[_Drawn]:
        drawn, epoch = self._with_digests(), start.epoch
        if start.batches and (saved := start.sampler) is not None:
            last = next(itertools.islice(drawn, start.batches - 1, None), None)
            if (
                last is None
                or _checksum(last.keys) != saved.last
                or saved.digest not in (None, last.digest)
            ):
                raise StateError(
                    f"The sampler does not repeat the order it had in epoch {epoch}, so the state "
                    "cannot be resumed. Seed it and call its set_epoch as before, or give it "
                    f"state_dict and load_state_dict, or start afresh with set_epoch({epoch + 1})."
                )
        return drawn

    def _with_digests(self) -> Iterator[_Drawn]:
        digest: int | None = 0
        for keys in self._key_lists():
            digest = digests.extend(digest, keys)
            yield _Drawn(keys, digest=digest)

    def _key_lists(self) -> Iterator[list[Any]]:
        """One pass over the sampler, a batch at a time."""
        if self.options.batch_sampler is not None:
            yield from map(list, self._sampler)
            return
        keys, size = iter(self._sampler), self.options.batch_size or 1
        while len(batch := list(itertools.islice(keys, size))) == size:
            yield batch
        if batch and not self.options.drop_last:
            yield batch

    def _tell_sampler(self, epoch: int | None) -> None:
        if epoch is not None and hasattr(self._takes_epoch, "set_epoch"):
            self._takes_epoch.set_epoch(epoch)
            self._named_epoch = epoch

    def _read(self, saved: SavedState) -> tuple[SamplerProgress, int | None]:
        """What `save` wrote, and the epoch to pass to the sampler's `set_epoch`."""
        entry = saved.order
        if (
            not isinstance(entry, dict)
            or {"samples", "last", "sampler", "ended", "named_epoch"} - {*entry}
            or not is_count(entry["samples"])
            or not (entry["named_epoch"] is None or is_count(entry["named_epoch"]))
        ):
            raise StateError(f"The state's record of its sampler is damaged: {entry!r:.200}")
        state, ended = portable.decode(entry["sampler"]), bool(entry["ended"])
        digest = entry.get("digest")  # The first release did not save it.
        progress = SamplerProgress(entry["samples"], entry["last"], state, ended, digest)
        # If the user called `set_epoch` for the saved epoch before loading, that call stands.
        named_before = not saved.batches and self._named_epoch == saved.epoch
        return progress, saved.epoch if named_before else entry["named_epoch"]


class StatefulOrder(SampledOrder):
    """For a sampler with `state_dict`, whose state is noted after every batch.

    A pass is one iteration over the sampler. After a pass's last batch, some samplers' states have
    already rewound for the next pass, and others' have not. So this order draws one batch ahead to
    learn which batch is the last, and saves that fact beside the sampler's state.
    """

    def __init__(self, dataset: Any, options: Options) -> None:
        super().__init__(dataset, options)
        # The sampler's latest state, prefetching included.
        self._latest: SamplerProgress | None = None
        # Where the present pass started, and the sampler's state then.
        self._pass_start: tuple[Position, SamplerProgress] | None = None
        # These two describe a state that has been loaded, until the next pass begins.
        self._loaded_epoch: int | None = None  # Its epoch, if it was saved within a pass.
        self._loaded_exhausted = False  # Whether it was saved after a pass's last batch.

    def set_epoch(self, epoch: int) -> None:
        if self._loaded_epoch not in (None, epoch):
            self._leave_loaded_pass()
        self._tell_sampler(epoch)

    def shape(self) -> dict[str, Any]:
        shape = super().shape()
        return {**shape, "order": f"{shape['order']} with state"}

    def save(self, position: Position) -> Any:
        if not position.batches:
            start = self._pass_start
            progress = start[1] if start and start[0] is position else self._present_progress()
            position = position._replace(sampler=progress)
        return super().save(position)

    def restore(self, saved: SavedState) -> Position:
        progress, named_epoch = self._read(saved)
        self._tell_sampler(named_epoch)
        self._sampler.load_state_dict(copy.deepcopy(progress.sampler))
        self._latest = SamplerProgress(0, None, progress.sampler, progress.ended)
        self._loaded_exhausted = progress.ended
        self._loaded_epoch = None if progress.ended else saved.epoch
        if not saved.batches:
            if not progress.ended:
                self._leave_loaded_pass()
            if named_epoch == saved.epoch:
                self._tell_sampler(named_epoch)
        return Position(saved.epoch, saved.batches, progress)

    def _pass_from(self, start: Position) -> Iterator[_Drawn]:
        self._pass_start, self._loaded_epoch = (start, self._present_progress()), None
        if start.batches and start.sampler is not None:
            if start.sampler.ended:
                return
            # Load the state again, since the sampler's `set_epoch` may have rewound it.
            self._sampler.load_state_dict(copy.deepcopy(start.sampler.sampler))
        key_lists = self._key_lists()
        keys = next(key_lists, None)
        # A sampler that had not rewound gives an empty pass first, which ends the saved one.
        if keys is None and self._loaded_exhausted:
            keys = next(key_lists := self._key_lists(), None)
        self._loaded_exhausted = False
        while keys is not None:
            state = self._snapshot()
            try:
                following = next(key_lists, None)
            except Exception:
                yield _Drawn(keys, state)
                raise
            if ended := following is None:
                state = self._snapshot()
            self._latest = SamplerProgress(0, None, state, ended)
            yield _Drawn(keys, state, ended)
            keys = following

    def _present_progress(self) -> SamplerProgress:
        if self._latest is not None and not self._latest.ended:
            return self._latest
        return SamplerProgress(0, None, self._snapshot(), True)

    def _leave_loaded_pass(self) -> None:
        """Drop the rest of the loaded pass.

        The saved run had drawn one batch ahead, so draw that too, to leave the sampler as it did.
        """
        self._loaded_epoch = None
        next(self._key_lists(), None)

    def _snapshot(self) -> Any:
        return copy.deepcopy(self._sampler.state_dict())


def sampled_order(dataset: Any, options: Options) -> SampledOrder:
    return (StatefulOrder if has_state(options.any_sampler) else SampledOrder)(dataset, options)


def _portable_text(key: Any) -> str:
    """The part of a key that is the same in every process."""
    if hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, (tuple, list)):
        return f"[{','.join(map(_portable_text, key))}]"
    return repr(key) if isinstance(key, (int, float, str, bytes)) else type(key).__name__


def _checksum(keys: list[Any]) -> int:
    return zlib.crc32(_portable_text(keys).encode(errors="replace"))

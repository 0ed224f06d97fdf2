"""The order of an iterable dataset: a batch from each worker in turn, until all have ended."""

import pickle
from collections.abc import Iterator, Sized
from typing import Any

from shmring._batch import pickling
from shmring._engine.records import StreamMark, StreamReport, Task, new_task_id
from shmring._engine.turns import Turns
from shmring._loader import portable
from shmring._loader.options import Options
from shmring._loader.orders import EpochBatch, Order, epoch_end, used_up
from shmring._loader.state import (
    Position,
    SavedState,
    ShardProgress,
    StreamProgress,
    has_state,
    is_count,
    warn_unchecked,
)
from shmring._loader.stream_producer import start_after
from shmring._loader.tasks import StreamDetails, StreamStart
from shmring._warnings import warn_caller
from shmring.errors import ShmringError, StateError


class StreamOrder(Order):
    def __init__(self, dataset: Any, options: Options) -> None:
        super().__init__(dataset, options)
        self._workers = max(1, options.num_workers)
        self._turns, self._limit = Turns(self._workers), options.batches_per_epoch
        self._taken, self._in_flight = Position(), 0  # Of the epoch under way.
        self._loaded_states: dict[int, bytes | None] = {}  # For each worker's next pass.
        self._first_digests: dict[int, tuple[int, int | None]] = {}  # By worker, with the epoch.
        self._has_warned_of_cut = False
        # Workers by the checksum of their first batch. None with one worker, or after the warning.
        self._first_batches: dict[int, int] | None = {} if self._workers > 1 else None

    def __len__(self) -> int:
        if self._limit is not None:
            return self._limit
        if not isinstance(self.dataset, Sized):
            raise TypeError("The loader has no len(), because its iterable dataset has none.")
        return self.batches_in(len(self.dataset))

    def explain_empty_epoch(self) -> Exception | None:
        return used_up("dataset", self.dataset)

    def shape(self) -> dict[str, Any]:
        name = "iterable with state" if has_state(self.dataset) else "iterable"
        if self._limit is not None:
            name += f", {self._limit} batches an epoch"
        return {"order": name, **super().shape(), "num_workers": self._workers}

    def save(self, position: Position) -> Any:
        turn, shards, repeat = self._progress(position)
        saved = {"turn": turn, "shards": [_save_shard(shard) for shard in shards]}
        return saved if self._limit is None else {**saved, "repeat": repeat}

    def restore(self, saved: SavedState) -> Position:
        try:
            turn, entries = saved.order["turn"], saved.order["shards"]
            shards = [_load_shard(entry) for entry in entries]
            repeat = saved.order.get("repeat", 0)
            counts = [turn, repeat, *(shard.batches for shard in shards)]
            whole = len(shards) == self._workers and all(map(is_count, counts))
        except AttributeError, KeyError, TypeError:
            whole = False
        if not whole:
            raise StateError(f"The state's record of its dataset is damaged: {saved.order!r:.200}")
        if any(shard.batches and not shard.ended and shard.digest is None for shard in shards):
            self._warn_unchecked(entries[0])
        self._loaded_states = {
            worker: shard.state
            for worker, shard in enumerate(shards)
            if shard.ended or not shard.batches
        }
        progress = StreamProgress(turn % self._workers, tuple(shards), repeat)
        return Position(saved.epoch, saved.batches, stream=progress)

    def batches(self, start: Position) -> Iterator[EpochBatch | None]:
        self._taken, self._in_flight = start, 0
        yield from self._one_pass(start.epoch, self._progress(start))
        while self._limit is not None and self._taken.batches < self._limit:
            progress = self._progress(self._taken)
            if not any(shard.batches for shard in progress.shards):
                raise ShmringError(
                    f"The dataset has no batch left after {self._taken.batches:,}, and gives none "
                    f"when it is started again, so batches_per_epoch={self._limit} cannot be met. "
                    "Make its __iter__ start afresh, and give every rank some data."
                )
            again = _rewound(progress, progress.repeat + 1)
            self._taken = self._taken._replace(stream=again)
            yield from self._one_pass(start.epoch, again)
        yield epoch_end(None)

    def position_after(self, batch: EpochBatch, before: Position) -> Position:
        worker, progress = batch.worker, self._progress(before)
        if worker is None:  # The epoch's end.
            return Position(before.epoch + 1, stream=_rewound(progress, 0))
        ((task, result),) = batch.answers
        if (repeat := task.details.repeat) != progress.repeat:
            progress = _rewound(progress, repeat)
        shards, batches = list(progress.shards), before.batches
        shard = shards[worker]
        report = result.stream or StreamReport(False, shard.state, shard.iterator_state)
        if batch.outcome == "end":
            self._turns.active.discard(worker)
            self._first_digests.pop(worker, None)  # Its stream was read to the end.
            shards[worker] = ShardProgress(shard.batches, True, report.state)
        else:
            if self._limit is not None and not task.number and not repeat:
                self._warn_of_cut(worker, task.epoch, report)
            mark = report.state, report.iterator_state, report.digest
            shards[worker] = ShardProgress(
                shard.batches + 1, report.ended, *mark, report.earlier, report.first
            )
            # A batch whose samples were all skipped must not leave this rank one short.
            if self._limit is None or batch.outcome != "empty":
                batches += 1
            self._warn_of_repeats(worker, report.checksum)
        progress = StreamProgress((worker + 1) % self._workers, tuple(shards), repeat)
        self._taken = Position(before.epoch, batches, stream=progress)
        self._in_flight -= 1
        return self._taken

    def _one_pass(self, epoch: int, progress: StreamProgress) -> Iterator[EpochBatch | None]:
        """Until every worker has ended, or the limit is met. Nothing past the limit is loaded."""
        turn, shards, repeat = progress
        if self._first_batches is not None:
            self._first_batches.clear()  # Shards may move between workers from pass to pass.
        # If `set_epoch` writes to shared memory, a new worker must not catch up on earlier epochs:
        # the other workers would see them.
        first_epoch = epoch if self.shared_state.is_written else self.first_epoch
        turns = self._turns = Turns(self._workers, turn)
        turns.active -= {worker for worker, shard in enumerate(shards) if shard.ended}
        size, counts = self.options.batch_size or 1, [shard.batches for shard in shards]
        while True:
            has_room = self._limit is None or self._taken.batches + self._in_flight < self._limit
            if not has_room or (worker := turns.next()) is None:
                if self._limit is None or not self._in_flight:
                    return
                yield None  # Only the results can tell whether more batches are needed.
                continue
            number, start = counts[worker], None
            counts[worker] += 1
            if number == shards[worker].batches:
                start = self._start_of(worker, shards[worker])
            keys = range(number * size, (number + 1) * size)  # They count this worker's items.
            details = StreamDetails(first_epoch, start, repeat)
            batch = EpochBatch(
                (Task(new_task_id(), keys, epoch, number, 0, details),), worker=worker
            )
            # Each worker numbers its own batches, from 0 in each pass.
            batch.seed, batch.rank = self.options.seed, worker + repeat * self._workers
            self._in_flight += 1
            yield batch

    def _start_of(self, worker: int, shard: ShardProgress) -> StreamStart:
        loaded = self._loaded_states.pop(worker, None)
        if shard.batches:
            return start_after(shard.batches, shard)
        # With a limit, the last pass may have been cut. Its state is loaded in an unbroken run
        # too, so that the dataset goes on from there just as it would after a resume.
        return StreamStart(0, loaded if self._limit is None else shard.state or loaded)

    def _progress(self, position: Position) -> StreamProgress:
        return position.stream or StreamProgress(0, (ShardProgress(),) * self._workers)

    def _warn_unchecked(self, entry: dict[str, Any]) -> None:
        is_old = ("first" if has_state(self.dataset) else "digest") not in entry
        why = "the state does not record its items" if is_old else "its items cannot be read"
        if not has_state(self.dataset):
            warn_unchecked("the iterable dataset", why)
            return
        warn_caller(
            "The iterable dataset goes on from its own state, which cannot be checked, because "
            f"{why}. If that state leaves something out, as a shuffle buffer, samples are lost.",
            RuntimeWarning,
        )

    def _warn_of_cut(self, worker: int, epoch: int, report: StreamReport) -> None:
        """At a worker's first batch. A stream with state should go on where it was cut."""
        before = self._first_digests.get(worker)
        self._first_digests[worker] = epoch, report.digest
        if self._has_warned_of_cut or report.state is None or report.digest is None:
            return
        if before == (epoch - 1, report.digest):
            problem = (
                "began this epoch with the same batch as the last, so its later samples never "
                "come. Hugging Face's streams ignore a state from another epoch."
            )
        elif report.doubts_state:
            problem = (
                "goes on from a state that did not reproduce a batch, so samples may be lost, as "
                "those in a shuffle buffer."
            )
        else:
            return
        self._has_warned_of_cut = True
        warn_caller(
            f"After batches_per_epoch cut it short, the dataset {problem} To read on through one "
            "pass, leave that argument out, and take each epoch from loader.forever() with islice.",
            RuntimeWarning,
        )

    def _warn_of_repeats(self, worker: int, checksum: int | None) -> None:
        """Warn, once, if two workers begin with the same batch."""
        if self._first_batches is None or checksum is None:
            return
        if (other := self._first_batches.setdefault(checksum, worker)) != worker:
            self._first_batches = None
            warn_caller(
                f"Workers {other} and {worker} began with identical batches, so each sample "
                f"probably comes {self._workers} times. Shard the dataset in __iter__ with "
                "shmring.get_worker_info(), or pass num_workers=1.",
                RuntimeWarning,
            )


def _rewound(progress: StreamProgress, repeat: int) -> StreamProgress:
    return StreamProgress(0, tuple(ShardProgress(state=s.state) for s in progress.shards), repeat)


def _save_shard(shard: ShardProgress) -> dict[str, Any]:
    earlier, first = (mark and _save_states(mark) for mark in (shard.earlier, shard.first))
    return {**_save_states(shard), "earlier": earlier, "first": first}


def _save_states(point: StreamMark | ShardProgress) -> dict[str, Any]:
    states = {"state": _portable(point.state), "iterator_state": _portable(point.iterator_state)}
    return {**point._asdict(), **states}


def _load_shard(entry: dict[str, Any]) -> ShardProgress:
    # The first two releases saved neither of these.
    earlier, first = (entry.get(name) and _load_mark(entry[name]) for name in ("earlier", "first"))
    return ShardProgress(entry["batches"], entry["ended"], *_load_mark(entry)[:3], earlier, first)


def _load_mark(entry: dict[str, Any]) -> StreamMark:
    # The first release saved only the dataset's state.
    states = _pickled(entry["state"]), _pickled(entry.get("iterator_state"))
    return StreamMark(*states, entry.get("digest"), entry.get("next_digest"))


def _portable(state: bytes | None) -> Any:
    return None if state is None else portable.encode(pickle.loads(state))


def _pickled(state: Any) -> bytes | None:
    return None if state is None else pickling.dumps(portable.decode(state))

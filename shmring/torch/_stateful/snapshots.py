"""The parts of a StatefulDataLoader's state, in torchdata's format, and when they agree."""

import copy
import math
import pickle
from typing import Any, NamedTuple

from shmring._compat.torch import Draws
from shmring._engine.records import PendingBatch
from shmring._loader.state import has_state
from shmring.torch._stateful.producer import holds_no_state
from shmring.torch._stateful.samplers import State, fingerprint, load_into, replay, state_of


class SamplerRecord:
    """Saves and restores the consumer's part of the state: the sampler and the seeds."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._last_keys: list[int] | None = None
        # Until its first draw, a sampler that is a generator reports its state from before a load.
        self.loaded_states: State = {}

    def note_drawn(self, keys: Any) -> None:
        self.loaded_states.clear()
        self._last_keys = fingerprint(keys)

    def state(self, epoch: int, drawn: int) -> State:
        """As it is now, when the sampler has given `drawn` batches of that epoch."""
        draws = self._draws
        return {
            "_index_sampler_state": state_of(draws.index_sampler),
            "_sampler_iter_state": state_of(draws.indices),
            **copy.deepcopy(self.loaded_states),
            "_sampler_iter_yielded": drawn,
            "_IterableDataset_len_called": draws.stated_length,
            "_shared_seed": draws.datapipe_seed,
            "_base_seed": draws.base_seed,
            "shmring_epoch": epoch,
            "shmring_last_keys": self._last_keys,
        }

    def restore(self, saved: State, iterable: bool) -> int:
        """Move the sampler to where it was. Returns how many batches it had given."""
        draws = self._draws
        drawn: int = saved["_sampler_iter_yielded"]
        self._last_keys = saved.get("shmring_last_keys")
        if has_state(draws.index_sampler) or has_state(draws.indices):
            load_into(draws.index_sampler, saved["_index_sampler_state"])
            draws.indices = iter(draws.index_sampler)
            load_into(draws.indices, saved["_sampler_iter_state"])
            names = "_index_sampler_state", "_sampler_iter_state"
            self.loaded_states = {name: saved[name] for name in names}
        elif not iterable:
            draws.indices = replay(iter(draws.index_sampler), drawn, self._last_keys)
        return drawn


class Snapshot(NamedTuple):
    """All the states as they were after the epoch's first `step` batches."""

    step: int
    last_worker: int
    sampler: State
    workers: tuple[bytes | None, ...]  # Pickled.

    def saved(self) -> State:
        workers = {f"worker_{n}": pickle.loads(s or b"") for n, s in enumerate(self.workers)}
        return {
            "_snapshot_step": self.step,
            "_last_yielded_worker_id": self.last_worker,
            "_main_snapshot": {**copy.deepcopy(self.sampler), "_num_workers": len(workers)},
            "_worker_snapshots": workers,
        }


class Snapshots:
    """Follows the workers' states through one epoch, and takes a snapshot every `interval` steps.

    The sampler and the workers run ahead of the user, so their states travel with the batches.
    Only the batches just before a snapshot carry them. A snapshot is left out if some worker's
    last batch came without its state.
    """

    latest: Snapshot

    def __init__(self, interval: int, openings: list[PendingBatch]) -> None:
        """`openings` has each worker's answer to the task that began its pass."""
        self._interval = interval
        self._worker_states = list(map(_reported_state, openings))
        self._out_of_date: set[int] = set()  # Workers that have gone on since their last state.
        states = (pickle.loads(state or b"") for state in self._worker_states)
        self.workers_have_state = not all(map(holds_no_state, states))

    def take(self, step: int, last_worker: int, sampler: State) -> None:
        self.latest = Snapshot(step, last_worker, sampler, tuple(self._worker_states))

    def needs_states(self, earliest_step: int, latest_step: int) -> bool:
        """Whether a batch due between those steps may be its worker's last before a snapshot."""
        if not self._interval:
            return False
        next_snapshot = math.ceil(earliest_step / self._interval) * self._interval
        return next_snapshot < latest_step + len(self._worker_states)

    def note_delivered(self, batch: PendingBatch, step: int, sampler: State | None) -> None:
        """`sampler` is the sampler's state at that step, if it was kept."""
        assert batch.worker is not None
        if (state := _reported_state(batch)) is not None:
            self._worker_states[batch.worker] = state
            self._out_of_date.discard(batch.worker)
        elif self.workers_have_state:
            self._out_of_date.add(batch.worker)
        is_due = batch.outcome != "end" and self._interval and step % self._interval == 0
        if is_due and sampler is not None and not self._out_of_date:
            self.take(step, batch.worker, sampler)


def _reported_state(batch: PendingBatch) -> bytes | None:
    report = batch.answers[0][1].stream
    return None if report is None else report.state

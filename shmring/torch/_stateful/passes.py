"""Passes that know their position, and can begin at a saved one.

Both kinds have `state_dict`, `finished`, and `count_as_consumed`, which the iterator calls once the
batch from `take` has reached the user. Only their first epoch starts from `saved`.
"""

import copy
from typing import Any

from shmring._batch import pickling
from shmring._engine.engine import Engine
from shmring._engine.records import PendingBatch, Task, new_task_id
from shmring._engine.turns import Turns
from shmring._warnings import warn_caller
from shmring.errors import StateError
from shmring.torch._engines import Engines
from shmring.torch._passes import LocalPass, Passes, WorkerPasses
from shmring.torch._producer import PassDetails
from shmring.torch._stateful.producer import StatefulProducer, holds_no_state
from shmring.torch._stateful.samplers import State
from shmring.torch._stateful.snapshots import SamplerRecord, Snapshots
from shmring.torch._stateful.unordered import Deliveries


class StatefulLocalPass(LocalPass):
    """Nothing is loaded ahead, so the state is that of the sampler and the dataset right now."""

    _producer: StatefulProducer
    _producer_class = StatefulProducer

    def __init__(self, loader: Any, engines: Engines, saved: State | None) -> None:
        super().__init__(loader, engines, saved.get("_base_seed") if saved else None)
        self.finished = bool(saved and saved["_iterator_finished"])
        self._saved, self._sampler = saved, SamplerRecord(self.draws)

    def begin(self, loader: Any) -> None:
        super().begin(loader)
        if (saved := self._saved) is None:
            self._producer.begin_pass(None)
            return
        self._drawn = self._sampler.restore(saved, self._producer.iterable)
        self._producer.begin_pass(saved)
        if self._producer.iterable and holds_no_state(saved):
            self._drawn = 0
            _drop_batches(self, saved["_num_yielded"], unchecked=True)
        self._yielded = saved["_num_yielded"]

    def take(self, taken: list[PendingBatch]) -> None:
        self._sampler.loaded_states.clear()  # Also if the sampler turns out to be exhausted.
        super().take(taken)

    def count_as_consumed(self) -> None:
        """Nothing lags behind the user."""

    def state_dict(self) -> State:
        return {
            **self._sampler.state(self._epoch, self._drawn),
            **copy.deepcopy(self._producer.state()),
            "_num_yielded": self._yielded,
            "_iterator_finished": self.finished,
        }

    def _task(self, index: Any) -> Task:
        self._sampler.note_drawn(index)
        return super()._task(index)


class _Batch(PendingBatch):
    sampler_state: State | None = None  # Just after its keys were drawn.


class StatefulWorkerPasses(WorkerPasses):
    """Its state is the latest snapshot, and how many batches the user has had since."""

    _producer_class = StatefulProducer
    _batch_class = _Batch
    _deliveries: Deliveries | None = None  # For an indexed dataset with `in_order=False`.

    def __init__(self, loader: Any, engines: Engines, saved: State | None) -> None:
        main = saved["_snapshot"]["_main_snapshot"] if saved else {}
        super().__init__(loader, engines, main.get("_base_seed"))
        self.finished = bool(saved and saved["_iterator_finished"])
        self._saved, self._sampler = saved, SamplerRecord(self.draws)
        self._interval = loader.snapshot_every_n_steps or 0
        self._epoch = main.get("shmring_epoch", 0)

    def count_as_consumed(self) -> None:
        snapshot, numbers = self._snapshots.latest, None
        if self._deliveries is not None:
            numbers = self._deliveries.since(snapshot.sampler["_sampler_iter_yielded"])
        self._consumed = snapshot, self._yielded, numbers

    def state_dict(self) -> State:
        snapshot, yielded, numbers = self._consumed
        return {
            "_snapshot": snapshot.saved(),
            "_steps_since_snapshot": yielded - snapshot.step,
            "_iterator_finished": self.finished,
            **({} if numbers is None else {"shmring_batches_since_snapshot": numbers}),
        }

    def _fill_window(self, engine: Engine) -> None:
        saved, self._saved = self._saved, None
        snapshot = saved["_snapshot"] if saved else {}
        self._snapshots = Snapshots(self._interval, self._begin_in_workers(engine, snapshot))
        workers = self._settings.workers
        last_worker, to_drop = workers - 1, saved["_steps_since_snapshot"] if saved else 0
        from_the_start = self._producer.iterable and not self._snapshots.workers_have_state
        if saved is None:
            self.finished = False
        elif from_the_start:
            to_drop += snapshot["_snapshot_step"]
        else:
            self._drawn = self._sampler.restore(snapshot["_main_snapshot"], self._producer.iterable)
            last_worker = snapshot["_last_yielded_worker_id"]
            self._yielded = snapshot["_snapshot_step"]
            self._turns = Turns(workers, (last_worker + 1) % workers)
        sampler_state = self._sampler.state(self._epoch, self._drawn)
        self._snapshots.take(self._yielded, last_worker, sampler_state)
        self._deliveries = None
        numbers = saved.get("shmring_batches_since_snapshot") if saved else None
        if numbers is not None or not (self._settings.in_order or self._producer.iterable):
            self._deliveries = Deliveries(self._drawn, numbers or ())
            to_drop = to_drop if numbers is None else 0
        super()._fill_window(engine)
        _drop_batches(self, to_drop, unchecked=from_the_start)
        self.count_as_consumed()

    def _begin_in_workers(self, engine: Engine, snapshot: State) -> list[PendingBatch]:
        """Have each worker begin its pass. Returns their answers, which hold their states."""
        saved = snapshot.get("_worker_snapshots", {})
        if saved:
            self.draws.datapipe_seed = snapshot["_main_snapshot"]["_shared_seed"]
        elif not self._epoch:
            _, self.draws.datapipe_seed = self._producer.seeds  # The one they started with.
        seed, batches = self.draws.datapipe_seed if saved or self._epoch else None, []
        for worker in range(self._settings.workers):
            state = saved.get(f"worker_{worker}")
            pickled = None if state is None else pickling.dumps(state)
            details = PassDetails(seed, reports_state=True, begins_pass=True, saved_state=pickled)
            task = Task(new_task_id(), (), self._epoch, details=details)
            batches.append(PendingBatch((task,), worker=worker))
            engine.run(engine.put, batches[-1])
        for _ in batches:
            engine.run(engine.get)
        if errors := [batch.error for batch in batches if batch.error is not None]:
            raise errors[0]
        return batches

    def _task(self, index: Any) -> Task:
        self._sampler.note_drawn(index)
        return super()._task(index)

    def _pending(self, task: Task, worker: int | None = None) -> PendingBatch:
        step = self._yielded + sum(self._loads)
        # A task in flight that finds its stream ended gives no batch, so this one may come sooner.
        earliest_step = step - self._settings.window if self._producer.iterable else step
        needs_states = self._snapshots.needs_states(earliest_step, step)
        if needs_states and self._snapshots.workers_have_state:
            task = task._replace(details=PassDetails(task.details.datapipe_seed, True))
        batch = super()._pending(task, worker)
        assert isinstance(batch, _Batch)
        if needs_states:
            batch.sampler_state = self._sampler.state(self._epoch, self._drawn)
        return batch

    def _replace(self, engine: Engine, batch: PendingBatch, asked: float) -> bool:
        is_for_user = super()._replace(engine, batch, asked)
        assert isinstance(batch, _Batch)
        step, sampler_state = self._yielded, batch.sampler_state
        if (deliveries := self._deliveries) is not None:
            number = batch.tasks[0].number
            sampler_state = deliveries.add(number, sampler_state)
            step -= len(deliveries.early)
            is_for_user = is_for_user and not deliveries.is_repeat(number)
        if batch.outcome != "error":
            self._snapshots.note_delivered(batch, step, sampler_state)
        return is_for_user


StatefulPasses = StatefulLocalPass | StatefulWorkerPasses


def _drop_batches(passes: Passes, count: int, unchecked: bool) -> None:
    """Load and drop batches that the saved run had consumed."""
    if count and unchecked:
        warn_caller(
            f"The iterable dataset has no state_dict, so {count:,} batches are read again and "
            "dropped. The resume is right only if the dataset repeats itself, which is not "
            "checked. Give it state_dict and load_state_dict.",
            RuntimeWarning,
        )
    for done in range(count):
        taken: list[PendingBatch] = []
        passes.take(taken)
        if not taken:
            raise StateError(
                f"The state is from batch {count:,} on, but the dataset ends after {done:,}. "
                "Resume with the dataset that was saved."
            )
        if taken[0].error is not None:
            raise taken[0].error

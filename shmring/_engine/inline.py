"""With no workers, each task runs in the consumer, in place of a sleep."""

from collections.abc import Callable
from typing import Any

from shmring._engine import imitation, status
from shmring._engine.pool import ForkGuard, WorkerPool
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import PendingBatch, Task
from shmring._engine.runner import TaskRunner
from shmring._engine.template import Templates
from shmring._os.wakeup import Sleeper
from shmring._slots.slots import Slot


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _InlineWorker:
    """What the dispatcher needs of a `WorkerHandle`. It is its own channel of results."""

    process = None
    stuck = False

    def __init__(self, threads: int) -> None:
        self.assigned: dict[int, tuple[PendingBatch, Task]] = {}
        self.sent = self.slots_to_come = 0
        self.status = status.private_block(threads)
        self.unread: bytes | None = None
        self.runner: TaskRunner | None = None
        self.call: Callable[..., Any] = _call  # It runs this worker's code.

    @property
    def results(self) -> _InlineWorker:
        return self

    def send(self, batch: PendingBatch, task: Task, slots_to_come: int, alone: bool) -> bool:
        self.assigned[task.id], self.slots_to_come = (batch, task), slots_to_come
        return True

    def receive(self) -> bytes | None:
        message, self.unread = self.unread, None
        return message

    def message_bytes(self) -> int:
        return 0


class InlinePool(WorkerPool):
    """An interrupt may leave `wait` at any point. The next call runs that task again."""

    def __init__(
        self,
        producer: Producer,
        settings: Settings,
        sleeper: Sleeper,
        fork_guard: ForkGuard,
        templates: Templates,
    ) -> None:
        super().__init__(producer, settings, sleeper, fork_guard, templates)
        count = settings.imitated_workers or 1
        self._workers = [_InlineWorker(settings.threads) for _ in range(count)]
        stand_ins: Any = self._workers
        self.workers = stand_ins
        self._unfinished: Slot | None = None  # The slot of the task that is running, or was cut.

    def start(self) -> None:
        if self._workers[-1].runner is not None:
            return
        count = self.settings.imitated_workers
        producers = imitation.producers_for(self.producer, count) if count else [self.producer]
        for worker, producer in zip(self._workers, producers, strict=True):
            worker.call = imitation.WorkerGlobals().call if count else _call
            runner = TaskRunner(producer, worker.status, self.settings)
            before = imitation.globals_of_init(producer)
            worker.call(runner.start)
            if producer.worker:  # A later worker, which may have overwritten an earlier one's.
                imitation.warn_of_changed_globals(before, imitation.globals_of_init(producer))
            worker.runner = runner

    def pickle_tasks(self, batch: PendingBatch) -> bool:
        return True  # They do not travel.

    def wait(self, seconds: float) -> bool:
        busy = [worker for worker in self._workers if worker.assigned]
        if not busy:
            return super().wait(seconds)
        worker = min(busy, key=lambda worker: min(worker.assigned))  # It has the oldest task.
        if worker.unread is None:
            if self._unfinished is not None:
                self.stop(0.0)
            self.start()
            batch, task = next(iter(worker.assigned.values()))
            assert worker.runner is not None and batch.slot is not None
            self._unfinished = batch.slot
            message = worker.call(worker.runner.run, task, batch.slot.segment, worker.slots_to_come)
            self._unfinished = None
            worker.unread = message
        return False

    def stop(self, grace: float) -> None:
        if (slot := self._unfinished) is not None:
            # Row threads may still be loading. They keep the old memory, and stop at their row.
            slot.replace_memory()
        for worker in self._workers:
            if (runner := worker.runner) is None:
                continue
            if slot is not None:
                worker.status = status.private_block(self.settings.threads)
                runner.status[status.CANCELLED_BELOW] = status.STOP
            if runner.threads is not None:
                runner.threads.close(wait=slot is None)
            worker.runner = self._unfinished = None
            runner.producer.stop()

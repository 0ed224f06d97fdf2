"""Decides what becomes of the tasks of a worker that died, or was killed for taking too long."""

from shmring._engine import reports
from shmring._engine.handle import WorkerHandle
from shmring._engine.meter import Meter
from shmring._engine.pool import WorkerPool
from shmring._engine.records import PendingBatch, StreamReport, Task
from shmring._engine.status import READY
from shmring.errors import WorkerDiedError, WorkerTimeoutError

# For each task that will never be answered, newest first: its batch, and the tasks that replace it.
Replacements = list[tuple[PendingBatch, list[Task]]]


class Recovery:
    """The dispatcher's record of deaths, which it consults as it sends tasks."""

    def __init__(self, pool: WorkerPool, meter: Meter) -> None:
        self.fatal_death: str | None = None  # Once it is set, no task is sent any more.
        self.notices: list[str] = []  # Of deaths that the user has not been warned of.
        self.deaths: dict[int, int] = {}  # By task id: how many workers have died on it so far.
        # By task id: the index of the worker that died with it, whose replacement must redo it.
        # Another worker's dataset may already be set to a later epoch.
        self.redo_at: dict[int, int] = {}
        # For iterable datasets, by the worker's index:
        self.stream_reports: dict[int, StreamReport] = {}  # The latest.
        self.lost_streams: dict[int, str] = {}  # How it died, until its replacement gets a task.
        self._pool, self._meter = pool, meter

    def remove(self, worker: WorkerHandle) -> Replacements:
        """Take a worker that has ended out of the pool."""
        if worker.timed_out is None:
            return self._after_death(worker)
        return self._after_timeout(worker, *worker.timed_out)

    def first_task_for(self, index: int, task: Task) -> Task | None:
        """`task`, changed so that a replacement picks up its lost stream. None if it cannot."""
        death = self.lost_streams.pop(index)
        adapted = self._pool.producer.for_new_worker(task, last := self.stream_reports.get(index))
        if adapted is None:
            self.fatal_death = death
        elif last is not None and last.digest is None and not last.ended:
            self.notices.append(
                "The new worker goes on from the dataset's own state, which cannot be checked, "
                "because its items cannot be pickled. If it leaves something out, samples are lost."
            )
        return adapted

    def _after_death(self, worker: WorkerHandle) -> Replacements:
        pool, limit, process = self._pool, self._pool.settings.max_restarts, worker.process
        assert process is not None
        what, advice = reports.death(worker, pool.producer), reports.death_advice(worker)
        # If it had begun nothing, its first task is blamed, or it could be restarted without end.
        blamed = worker.rows_in_progress() or {task_id: [] for task_id in list(worker.assigned)[:1]}
        # A worker that exits with an error while starting would do so every time.
        hopeless = not limit or (not worker.status[READY] and (process.exit_code() or 0) > 0)
        if not pool.producer.repeatable:  # A stream cannot skip a batch that kills workers.
            hopeless |= any(self.deaths.get(task_id, 0) >= limit for task_id in blamed)
            self.lost_streams[worker.index] = what + advice
        pool.remove(worker)
        if hopeless:
            message = pool.producer.describe_fatal_death(process.pid, what + advice)
            self.fatal_death = self.fatal_death or message
            return []

        self._meter.restarts += 1
        notice = f"{what} A new worker takes over, and redoes any unfinished work."
        replacements = []
        for batch, task in reversed(worker.assigned.values()):
            deaths = self.deaths.pop(task.id, 0) + int(task.id in blamed)
            again = [] if batch.cancelled else [task]
            if again and deaths > limit:
                count = f"That makes {deaths} deaths at one batch, with max_restarts={limit}."
                error = WorkerDiedError(f"{what} {count}{advice}")
                again, notice = batch.give_up(task, blamed[task.id], error), ""
                if again:
                    pool.pickle_tasks(batch)
            elif again and deaths:
                self.deaths[task.id] = deaths
            if pool.settings.row_timeout is None:  # Otherwise any worker may redo them.
                self.redo_at.update((redone.id, worker.index) for redone in again)
            replacements.append((batch, again))
        if notice:
            self.notices.append(notice)
        return replacements

    def _after_timeout(self, worker: WorkerHandle, task_id: int, row: int) -> Replacements:
        """That row fails at once. The worker's other tasks are redone, and not blamed."""
        pool = self._pool
        pool.remove(worker)
        self._meter.restarts += 1
        replacements = []
        for batch, task in reversed(worker.assigned.values()):
            again = [task]
            if task.id == task_id:
                self.deaths.pop(task.id, None)
                message = reports.row_timeout(task, row, pool.producer, pool.settings.row_timeout)
                again = batch.fail_row(task, row, WorkerTimeoutError(message))
                pool.pickle_tasks(batch)
            replacements.append((batch, again))
        return replacements

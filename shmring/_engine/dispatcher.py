"""Gives batches their slots and their workers, takes in results, and redoes a dead worker's tasks.

Slots go out in the order of submission, so later batches cannot starve the next one. A batch has
an outcome only when every task has been answered, so a half-written slot is never delivered.
"""

import pickle
from collections import deque

from shmring._batch.header import decode_header
from shmring._engine.meter import Meter
from shmring._engine.pool import WorkerPool
from shmring._engine.records import PendingBatch, Task, result_from
from shmring._engine.recovery import Recovery
from shmring._engine.status import UNDER_WAY
from shmring._slots.channel import CAPACITY
from shmring._slots.slots import SlotTable

_MOST_ASSIGNED = CAPACITY - 1  # One message is kept for telling a worker to stop.
_STUCK = 1 << 30  # A stuck worker's backlog, so that any other worker is chosen first.
_STUCK_SECONDS = 0.2


class Dispatcher:
    """Only a limited number of batches, cancelled ones included, hold a slot. Others wait."""

    def __init__(self, pool: WorkerPool, ring: SlotTable, meter: Meter) -> None:
        self.unsent: deque[tuple[PendingBatch, Task]] = deque()
        self.recovery = Recovery(pool, meter)
        self._pool, self._ring, self._meter = pool, ring, meter
        self._slot_limit, self._slots_held = 1, 0
        self._next_worker = 0

    def submit(self, batch: PendingBatch, slot_limit: int) -> None:
        """Have the batch's tasks run. From now on, up to `slot_limit` batches may hold a slot."""
        if not batch.tasks:
            return
        self._slot_limit = slot_limit
        if not self._pool.pickle_tasks(batch):
            return
        batch.unanswered = len(batch.tasks)
        for task in batch.tasks:
            self.unsent.append((batch, task))
        self._dispatch()

    def hand_over_slot(self) -> None:
        """A finished batch has gone to the output, which now answers for its slot."""
        self._slots_held -= 1

    def is_idle(self) -> bool:
        """Whether no worker has a task, and more could be sent."""
        return not self._slots_held and self.recovery.fatal_death is None

    def poll(self) -> int:
        """Take in results, and send what waits. Returns how many results came. Never sleeps."""
        count = 0
        for worker in self._pool.workers:
            while worker and worker.assigned and (message := worker.results.receive()):
                result = result_from(pickle.loads(message))
                (batch, task), worker.stuck = worker.assigned.pop(result.task_id), False
                if result.stream is not None:
                    reports = self.recovery.stream_reports
                    reports[result.worker] = result.stream.after(reports.get(result.worker))
                    result = result._replace(stream=reports[result.worker])
                batch.answers.append((task, result))
                batch.unanswered -= 1
                if not batch.unanswered:
                    self._finish(batch)
                count += 1
        if self.unsent:
            self._dispatch()
        return count

    def handle_deaths(self) -> None:
        if dead := self._pool.dead_workers():
            # Take in the results that they sent before dying, but send them no further task.
            unsent, self.unsent = self.unsent, deque()
            self.poll()
            self.unsent += unsent
            for worker in dead:
                for batch, tasks in self.recovery.remove(worker):
                    self._replace_task(batch, tasks)
            self._dispatch()

    def handle_stuck_workers(self, now: float, row_timeout: float) -> None:
        """Move the tasks that wait behind a stuck row, and kill a worker that has timed out."""
        for worker in filter(None, self._pool.workers):
            row, seconds = worker.watch_row(now)
            worker.stuck = seconds >= _STUCK_SECONDS
            if row is not None:
                batch, _ = worker.assigned[row[0]]
                batch.stuck_seconds = max(batch.stuck_seconds, seconds)
            while worker.stuck and (waiting := worker.take_back()):
                self.unsent.appendleft(waiting)
            if row is not None and seconds >= row_timeout:
                worker.timed_out = row
                worker.join(0.0)

    def backlogs(self) -> list[int]:
        """For each worker, how many of its tasks are unfinished. See `UNDER_WAY` for threads."""
        backlogs = []
        for worker in self._pool.workers:  # A comprehension would be one more call a batch.
            if worker is None:
                backlogs.append(0)
            else:
                backlogs.append(_STUCK if worker.stuck else worker.sent - worker.status[UNDER_WAY])
        return backlogs

    def cancel(self, batches: deque[PendingBatch]) -> None:
        """Their slots are freed as soon as no worker has a task of theirs."""
        while self.unsent:
            self.unsent.pop()[0].unanswered -= 1
        self.recovery.redo_at.clear()
        for batch in batches:
            batch.cancelled = True
            if not batch.unanswered:
                self._release(batch)
        self._pool.cancel_tasks()

    def _dispatch(self) -> None:
        unsent, workers, backlogs = self.unsent, self._pool.workers, self.backlogs()
        recovery = self.recovery
        while unsent and recovery.fatal_death is None:
            batch, task = unsent[0]
            if batch.slot is None and self._slots_held >= self._slot_limit:
                return
            if (index := recovery.redo_at.get(task.id, batch.worker)) is None:
                # Equally busy workers take turns, or a short burst would all go to the first.
                least, turn = min(backlogs), self._next_worker
                index = backlogs.index(least, turn if least in backlogs[turn:] else 0)
                self._next_worker = index + 1
            if index in recovery.lost_streams:
                self._adapt_first_task(index)
                continue
            worker = workers[index] or self._pool.launch(index)
            if len(worker.assigned) >= _MOST_ASSIGNED or worker.stuck:
                return
            if batch.slot is None:
                batch.slot = self._ring.acquire()
                self._slots_held += 1
            # Until the first batch, a worker checks that memory suffices for the slots to come.
            to_come = 0
            if not self._meter.batches:
                to_come = max(1, self._slot_limit + 2 - self._slots_held)
            # A task that was running at a death is redone with no other beside it, so that another
            # death can be blamed on the right task.
            if not worker.send(batch, task, to_come, task.id in recovery.deaths):
                return  # The next poll tries again.
            unsent.popleft()
            recovery.redo_at.pop(task.id, None)
            backlogs[index] += 1

    def _adapt_first_task(self, index: int) -> None:
        """The next task goes to a new worker. Tell it where the dead one stood in its stream."""
        batch, task = self.unsent[0]
        if (adapted := self.recovery.first_task_for(index, task)) is not None:
            batch.tasks, self.unsent[0] = (adapted,), (batch, adapted)
            self._pool.pickle_tasks(batch)

    def _finish(self, batch: PendingBatch) -> None:
        """Work out the batch's outcome from its results."""
        answers, slot = batch.answers, batch.slot
        assert slot is not None
        self._meter.worked(answers)
        if len(answers) > 1:
            answers.sort()  # By task id, so that the batch's error is its first task's.
        skipped = []
        for task, result in answers:
            slot.shared |= result.slot_kept
            slot.nbytes = max(slot.nbytes, result.slot_bytes)
            batch.samples += result.samples
            if result.failure is not None and batch.error is None and not batch.cancelled:
                batch.error = result.failure.exception()
            if result.skipped:
                skipped += [(task.first_row + row, why) for row, why in result.skipped.items()]
            if self.recovery.deaths:
                self.recovery.deaths.pop(task.id, None)
        if skipped and not batch.skipped:  # Only the first try's, not `try_other_samples`'.
            batch.skipped = sorted(skipped, key=lambda entry: entry[0])
        if batch.error is not None or batch.cancelled:
            batch.outcome = "error"
        elif batch.layout is None:
            _, result = answers[0]  # Without a layout there is one task.
            if result.header is not None:
                batch.header = decode_header(result.header)
            batch.outcome = result.outcome
        elif batch.samples:
            self._describe_rows(batch, {row for row, _ in skipped} if skipped else set())
        else:
            batch.outcome = "empty"
        if batch.outcome == "empty" and batch.try_other_samples():
            batch.outcome, batch.answers = None, []
            if self._pool.pickle_tasks(batch):
                self._redo(batch, list(batch.tasks))
                return
        if batch.outcome != "batch":
            self._release(batch)

    def _describe_rows(self, batch: PendingBatch, gaps: set[int]) -> None:
        """Give a batch with a layout its header, after removing the skipped rows in `gaps`."""
        layout, slot = batch.layout, batch.slot
        assert layout is not None and slot is not None
        if gaps:
            rows = [row for row in range(batch.samples + len(gaps)) if row not in gaps]
            layout.close_gaps(slot.memory(layout.header.nbytes), rows)
        whole = batch.samples == layout.rows
        batch.header = layout.header if whole else layout.first_rows(batch.samples)
        batch.outcome = "batch"

    def _redo(self, batch: PendingBatch, tasks: list[Task]) -> None:
        """Put tasks ahead of all others. Their batch has its slot already."""
        batch.unanswered += len(tasks)
        self.unsent.extendleft((batch, task) for task in reversed(tasks))

    def _release(self, batch: PendingBatch) -> None:
        slot, batch.slot = batch.slot, None
        if slot is not None:
            self._slots_held -= 1
            self._ring.release(slot)

    def _replace_task(self, batch: PendingBatch, tasks: list[Task]) -> None:
        """One task of the batch will never be answered. `tasks`, if any, replace it."""
        self._redo(batch, tasks)
        batch.unanswered -= 1
        if not batch.unanswered:
            self._finish(batch)

"""Runs one task with a producer, and makes the message that answers it."""

import pickle
import time

from shmring._batch.writer import SlotWriter
from shmring._engine.failure import Failure, capture
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import Result, Task
from shmring._engine.rows import Cancelled, RowLoop, RowThreads
from shmring._engine.status import CANCELLED_BELOW, CURRENT_TASK, UNDER_WAY
from shmring._slots.segment import Segment

_FROM_PRODUCER = Result._fields.index("task_id")


class TaskRunner:
    """If the producer could not start, `failure` says why, and every task fails with it."""

    def __init__(self, producer: Producer, status: memoryview, settings: Settings) -> None:
        self.producer, self.status = producer, status
        self.threads = RowThreads(settings.threads) if settings.threads > 1 else None
        self.failure: Failure | None = None
        self._slot_bytes, self._is_in_consumer = settings.slot_bytes, not settings.workers
        self._last_ended = self._last_cpu = 0.0

    def start(self) -> None:
        try:
            self.producer.start()
        except Exception as error:
            self.failure = capture(error, f"at the start of {self.producer.process_name}")

    def run(
        self,
        task: Task,
        segment: Segment,
        slots_to_come: int,
        serial: int = 0,
        overlapped: bool = False,
    ) -> bytes:
        """The pickled `Result`. `serial` and `overlapped` are as for `RowLoop`."""
        started, cpu_before, status = time.monotonic(), time.process_time(), self.status
        status[CURRENT_TASK] = task.id
        writer = SlotWriter(segment, self._slot_bytes, slots_to_come)
        rows = RowLoop(status, task.id, serial, self.threads, overlapped)
        try:
            if status[CANCELLED_BELOW] > task.id:
                raise Cancelled
            if self.failure is None:
                result = self.producer.run(task, writer, rows)
            else:
                result = Result("error", failure=self.failure)
        except Cancelled:
            result = Result("empty")
        except BaseException as error:
            # In a worker, even asyncio's CancelledError or a Rust panic is the sample's fault.
            if not isinstance(error, Exception) and (
                self._is_in_consumer or isinstance(error, SystemExit)
            ):
                raise
            result = Result("error", failure=self.producer.capture(error, task, None))
        ended, cpu = time.monotonic(), time.process_time()
        if overlapped:  # Time in which tasks overlap is counted only for the first to end.
            started, cpu_before = max(started, self._last_ended), max(cpu_before, self._last_cpu)
            self._last_ended, self._last_cpu = ended, cpu
        if serial > status[UNDER_WAY]:
            status[UNDER_WAY] = serial
        status[CURRENT_TASK] = 0
        slot_kept = rows.threads_may_write or (bool(writer.loans) and writer.still_lent())
        report = (task.id, self.producer.worker or 0, len(segment.view), slot_kept)
        times = (started, ended, cpu - cpu_before)
        return pickle.dumps(result[:_FROM_PRODUCER] + report + times + rows.slowest)


def error_message(task_id: int, error: Exception, where: str) -> bytes:
    """The answer to a task that failed outside its producer."""
    return pickle.dumps(tuple(Result("error", failure=capture(error, where), task_id=task_id)))

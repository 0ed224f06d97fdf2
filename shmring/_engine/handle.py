"""The consumer's handle on one worker: starting it, sending it tasks, and ending it."""

import contextlib
import functools
import multiprocessing
import os
import re
import time
from typing import Any

from shmring._compat import torch_gate
from shmring._engine import rows, status, worker, worker_setup
from shmring._engine.connection import ENVELOPE, Connection
from shmring._engine.forked_process import ForkedProcess
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import PendingBatch, Task
from shmring._engine.template import Snapshot, Templates
from shmring._os import cpus, cpython, descriptors, forks, processes, signals
from shmring._os.wakeup import Sleeper
from shmring._slots.channel import Channel
from shmring._slots.segment import Segment
from shmring.errors import ShmringError

_STACK_SECONDS = 1.0
# Descriptors that were sent but not yet received count against one limit for the whole user.
_MOST_UNREAD_WITH_MEMORY = 16
_REFUSAL_SECONDS = 30
# The stack of a thread that only waits for work, or for rows. There may be dozens.
_IDLE_THREAD = re.compile(
    rf'^.*hread 0x.*\n  File "{re.escape(rows.__file__)}".*\n(  .*\n)*\n', re.M
)


class WorkerHandle(forks.Owner):
    """`assigned` holds the tasks that were sent and not yet answered, by id and oldest first."""

    def __init__(self, index: int, settings: Settings, sleeper: Sleeper) -> None:
        self.index = index
        self.assigned: dict[int, tuple[PendingBatch, Task]] = {}
        self.sent = 0
        self.stuck = False  # It has been on one row for a while, and gets no more tasks.
        self.timed_out: tuple[int, int] | None = None  # The task and row for which it was killed.
        self._row_seen: tuple[tuple[int, int] | None, float] = (None, 0.0)  # And since when.
        self.process: processes.ProcessHandle | None = None
        self._refused_since: float | None = None  # The kernel has not taken a slot's descriptor.
        self._settings, self._sleeper = settings, sleeper
        self._slot_serials: dict[int, int] = {}  # Of the memory that the worker has for each slot.
        with contextlib.ExitStack() as undo:
            self._tasks = undo.enter_context(contextlib.closing(Channel()))
            self.results = undo.enter_context(contextlib.closing(Channel()))
            block = Segment()
            block.reserve(status.block_bytes(settings.threads))
            self.status = block.mapping(1).cast("q")
            self._dumps_read = os.lseek(block.file.fd, 0, os.SEEK_END)
            self._slot_socket, workers_socket = map(undo.enter_context, descriptors.socket_pair())
            workers_pipe, self._parent_pipe = descriptors.pipe()
            self._connection = Connection(
                self._tasks, self.results, block, workers_socket, workers_pipe, sleeper.wakeup_fd()
            )
            undo.pop_all()
        super().__init__()

    def start(self, producer: Producer, templates: Templates, snapshot: Snapshot | None) -> None:
        """Fork it from a template of `snapshot`, or without one from this process.

        The caller defers signal handlers, so that a started process is never lost.
        """
        connection, handled = self._connection, signals.handled()
        start = worker.Start(
            self.index,
            self._settings,
            handled,
            cpus.allowed_cpus(),
            producer.kept_sockets,
            producer.seeds,
            torch_gate.differences,
        )
        context: Any = multiprocessing  # As in torch, since the class gives the default name.
        if self._settings.start_method is not None:
            context = multiprocessing.get_context(self._settings.start_method)
        name = f"shmring-worker-{self.index}" if producer.names_workers else None
        process = context.Process(name=name, daemon=True)
        try:
            if snapshot is not None:
                arguments = process, connection, start
                self.process = ForkedProcess(
                    templates, snapshot, arguments, connection.status, self._sleeper
                )
                return
            if producer.caps_blas:
                worker_setup.thread_pools()
            process.run = functools.partial(worker.main, connection, start, lambda: producer)
            with signals.blocked(handled), forks.on_behalf_of(self), cpython.ignore_fork_warning():
                process.start()
            self.process = processes.ChildProcess(process, from_fork_server=False)
        finally:
            connection.close_workers_ends()

    def send(self, batch: PendingBatch, task: Task, slots_to_come: int, alone: bool) -> bool:
        """Returns False if the slot's descriptor cannot be sent just now."""
        slot = batch.slot
        assert slot is not None
        if new_memory := self._slot_serials.get(slot.index) != slot.serial:
            if self._tasks.count_unread() >= _MOST_UNREAD_WITH_MEMORY:
                return False
            if not descriptors.send(self._slot_socket, slot.segment.file, task.id):
                self._raise_if_refused_for_long()
                return False
            self._slot_serials[slot.index], self._refused_since = slot.serial, None
        self.assigned[task.id] = batch, task
        self.sent += 1
        envelope = ENVELOPE.pack(task.id, slot.index, slots_to_come, new_memory, alone)
        self._tasks.send(envelope + batch.pickled_tasks[task.id])
        return True

    def take_back(self) -> tuple[PendingBatch, Task] | None:
        """Withdraw the newest task and return it, unless the worker has received it already."""
        if not self._tasks.take_back():
            return None
        batch, task = self.assigned.popitem()[1]
        assert batch.slot is not None
        self.sent -= 1
        self._slot_serials.pop(batch.slot.index, None)  # Its descriptor may have gone with it.
        return batch, task

    def watch_row(self, now: float) -> tuple[tuple[int, int] | None, float]:
        """The task and row that it is loading, and for how long these calls have seen it there."""
        begun = self.rows_in_progress().items()
        row = next(((task_id, rows[0]) for task_id, rows in begun if rows), None)
        if row is None or row != self._row_seen[0]:
            self._row_seen = row, now
        return row, now - self._row_seen[1]

    def message_bytes(self) -> int:
        return self._tasks.grown_bytes() + self.results.grown_bytes()

    def rows_in_progress(self) -> dict[int, list[int]]:
        """For each unanswered task that the worker has begun, by id, the rows it is loading."""
        begun = status.rows_in_progress(self.status, self._settings.threads)
        return {task_id: begun[task_id] for task_id in self.assigned if task_id in begun}

    def stack(self) -> str:
        """The Python stack of each of the worker's threads, now or when it crashed."""
        text = self._read_dumps()
        if self.process and self.status[status.READY] and self.process.exit_code() is None:
            self.process.signal(signals.STACK_SIGNAL)
            text, deadline = b"", time.monotonic() + _STACK_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.05)
                if not (more := self._read_dumps()) and text:
                    break
                text += more
        stacks = text.decode(errors="replace").partition("Extension modules")[0].strip()
        return _IDLE_THREAD.sub("", stacks + "\n\n").strip()

    def ask_to_stop(self) -> None:
        if self._parent_pipe.fd >= 0:
            self.status[status.CANCELLED_BELOW] = status.STOP
            self._tasks.send(b"")  # It ends the worker's wait, and is not read as a task.

    def join(self, deadline: float) -> None:
        """Wait until `deadline`, then kill. Afterwards the worker writes to no slot."""
        if self.process is not None:
            self.process.end(deadline)

    def close(self) -> None:
        self._close_consumers_ends()
        self._connection.close()
        process, self.process = self.process, None
        if process is not None:
            process.close()

    def after_fork(self) -> None:
        self._close_consumers_ends()
        if not forks.made_by(self):
            self._connection.close()
        process, self.process = self.process, None
        if process is not None:
            process.disown()

    def _raise_if_refused_for_long(self) -> None:
        if self._refused_since is None or self.assigned:
            self._refused_since = time.monotonic()
        elif time.monotonic() - self._refused_since > _REFUSAL_SECONDS:
            raise ShmringError(
                "A slot cannot be passed to a worker, because this user's processes have more "
                "descriptors in transit than `ulimit -n` allows. Raise that, or lower prefetch."
            )

    def _close_consumers_ends(self) -> None:
        self._parent_pipe.close()
        self._slot_socket.close()

    def _read_dumps(self) -> bytes:
        text = os.pread(self._connection.status.file.fd, 1 << 20, self._dumps_read)
        self._dumps_read += len(text)
        return text

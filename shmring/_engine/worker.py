"""The loop of a worker process. Every task gets exactly one result, unless the worker dies."""

import faulthandler
import functools
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from shmring._compat import torch_gate
from shmring._engine import worker_setup
from shmring._engine.connection import ENVELOPE, Connection
from shmring._engine.failure import capture
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import task_from_message
from shmring._engine.runner import TaskRunner, error_message
from shmring._engine.status import CANCELLED_BELOW, READY, STOP
from shmring._os import cpus, descriptors, processes, signals, sockets
from shmring._os.heap import HeapBound
from shmring._os.wakeup import write_wakeup
from shmring._slots.segment import Segment
from shmring.errors import RingMemoryError


class Start(NamedTuple):
    """What a worker is told as it starts."""

    worker: int
    settings: Settings
    handled_signals: list[int]
    cpus: set[int]
    kept_sockets: frozenset[int] | None  # The producer's, needed before that is unpickled.
    seeds: object  # The producer's.
    torch_differences: dict[str, str] | None


def main(
    connection: Connection,
    start: Start,
    load_producer: Callable[[], Producer],
    import_script: Callable[[], None] = lambda: None,
) -> None:
    _exit_on_error(lambda: _work(connection, start, load_producer, import_script))


def _work(
    connection: Connection,
    start: Start,
    load_producer: Callable[[], Producer],
    import_script: Callable[[], None],
) -> None:
    processes.die_with_parent(connection.parent_pipe)
    if processes.parent_is_gone(connection.parent_pipe):
        return
    import_script()
    torch_gate.differences = start.torch_differences
    index, settings = start.worker, start.settings
    status = connection.status.mapping(1).cast("q")
    faulthandler.enable(connection.status.file.fd)
    faulthandler.register(signals.STACK_SIGNAL, connection.status.file.fd)
    signals.ignore(start.handled_signals)
    connection.slot_socket.setblocking(True)
    connection.slot_socket.set_inheritable(False)
    status[READY] = 1
    if start.kept_sockets is not None:
        sockets.drop_all_but(start.kept_sockets, connection.slot_socket)
    heap_bound = worker_setup.keep_memory_warm()
    try:
        runner = TaskRunner(load_producer(), status, settings)
    except Exception as error:
        runner = TaskRunner(Producer(), status, settings)
        runner.failure = capture(error, f"while worker {index} unpickled the dataset")
    worker_setup.cap_threads(runner.producer.caps_blas)
    cpus.spread_over(start.cpus)
    runner.producer.worker, runner.producer.seeds = index, start.seeds
    runner.start()
    _TaskLoop(connection, runner, heap_bound).run()


class _TaskLoop:
    """Receives tasks. With row threads, it starts each without waiting for the ones before."""

    def __init__(self, connection: Connection, runner: TaskRunner, heap_bound: HeapBound) -> None:
        self._connection, self._runner, self._heap_bound = connection, runner, heap_bound
        self._segments: dict[int, Segment] = {}  # By slot.
        self._overlapping: list[threading.Thread] = []  # One for each task.

    def run(self) -> None:
        if self._runner.threads is None:
            self._receive_tasks()
        else:
            _start_thread(self._receive_tasks)
            self._runner.threads.serve_main_calls()
        self._runner.producer.stop()

    def _receive_tasks(self) -> None:
        connection, runner, serial = self._connection, self._runner, 0
        while True:
            self._heap_bound.enforce()
            message = connection.tasks.receive(1.0)
            if runner.status[CANCELLED_BELOW] == STOP:
                break
            if message is not None:
                serial += 1
                self._serve(message, serial)
            # On some kernels `die_with_parent` has no effect.
            elif processes.parent_is_gone(connection.parent_pipe):
                break
        self._wait_for_tasks()
        if runner.threads is not None:
            runner.threads.close()

    def _serve(self, message: bytes, serial: int) -> None:
        runner, threads = self._runner, self._runner.threads
        task_id, slot, slots_to_come, new_memory, alone = ENVELOPE.unpack_from(message)
        if new_memory:
            file = descriptors.receive(self._connection.slot_socket, task_id)
            self._segments[slot] = Segment(file)
        try:
            fields = pickle.loads(message[ENVELOPE.size :])
            task = task_from_message(fields, runner.producer.details_type)
        except Exception as error:
            self._wait_for_tasks()
            where = "while a worker unpickled a batch's keys"
            self._send(task_id, error_message(task_id, error, where))
            return
        run = functools.partial(runner.run, task, self._segments[slot], slots_to_come, serial)
        if threads is None:
            self._send(task_id, run())
        elif alone or not runner.producer.can_overlap(task):
            self._wait_for_tasks()
            self._send(task_id, threads.on_main_thread(run))
        else:

            def overlap() -> None:
                self._send(task_id, run(overlapped=True))
                threads.turn.release()

            threads.turn.acquire()  # `overlap` releases it. Taken here, so tasks begin in order.
            self._overlapping = [thread for thread in self._overlapping if thread.is_alive()]
            self._overlapping.append(_start_thread(overlap))

    def _wait_for_tasks(self) -> None:
        while self._overlapping:
            self._overlapping.pop().join()

    def _send(self, task_id: int, message: bytes) -> None:
        connection = self._connection
        try:
            connection.results.send(message)
        except RingMemoryError as error:
            where = f"while {self._runner.producer.process_name} sent what goes with a batch"
            connection.results.send(error_message(task_id, error, where))
        write_wakeup(connection.wakeup_fd.checked(), 1)


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(None, _exit_on_error, "shmring-task", (function,), daemon=True)
    thread.start()
    return thread


def _exit_on_error(function: Callable[[], None]) -> None:
    try:
        function()
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr, flush=True)
    except BaseException:
        code = 1
        traceback.print_exc()
    else:
        return
    # A normal exit would wait for the dataset's threads, and the consumer would never see a death.
    os._exit(code & 0xFF)

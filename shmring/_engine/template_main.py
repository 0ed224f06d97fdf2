"""The template process, which unpickles the dataset once and forks the workers that share it.

Each request brings a *report socket*. The worker sends its pid there, and the template later sends
the worker's exit code. Both hold the socket, so an end of file before the pid proves that no
worker exists.
"""

import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import signal
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from shmring._engine import worker, worker_setup
from shmring._engine.pickling import PickleFile
from shmring._engine.producer import Producer
from shmring._engine.side_effects import detect_side_effects
from shmring._engine.status import READY
from shmring._os import cpython, descriptors, processes, signals
from shmring._os.descriptors import Descriptor
from shmring._slots.segment import Segment

REPORT = struct.Struct("q")  # A pid, or an exit code.


class TemplateStart(NamedTuple):
    """What the template is told as it starts."""

    control: socket.socket  # It brings the pickle's descriptors, and then the requests.
    parent_pipe: Descriptor
    status: Segment  # Of the first worker, which reports the stack if the unpickling hangs.
    pickle_file: PickleFile
    descriptor_count: int
    script: dict[str, str]  # For `cpython.import_script`.
    environment: dict[str, str] | None  # None keeps the inherited one.
    handled_signals: list[int]
    shares_dataset: bool  # Otherwise each worker imports the script and unpickles the dataset.


def run_template(start: TemplateStart) -> None:
    signals.ignore(start.handled_signals)
    processes.die_with_parent(start.parent_pipe)
    if processes.parent_is_gone(start.parent_pipe):
        return
    start.control.setblocking(True)
    start.control.set_inheritable(False)
    if start.environment is not None:
        os.environ.clear()
        os.environ.update(start.environment)
    descriptors.make_room(2 * start.descriptor_count + 512)
    inherited: list[Descriptor] = []
    while len(inherited) < start.descriptor_count:
        inherited += _receive_or_exit(start.control)[1]

    def load_producer() -> Producer:
        descriptors.provide_pickled_descriptors(inherited)
        return start.pickle_file.load_producer()

    import_script = functools.partial(cpython.import_script, start.script)
    if start.shares_dataset:
        producer = _load_shared_producer(start, import_script, load_producer)
        _ForkLoop(start, lambda: None, lambda: producer).run()
    else:
        _ForkLoop(start, import_script, load_producer).run()


def _load_shared_producer(
    start: TemplateStart, import_script: Callable[[], None], load_producer: Callable[[], Producer]
) -> Producer:
    def reject(cause: str) -> NoReturn:
        with contextlib.suppress(OSError):
            start.control.send(cause[:1000].encode(errors="replace"))
        os._exit(1)

    faulthandler.register(signals.STACK_SIGNAL, start.status.file.fd)
    start.status.mapping(1).cast("q")[READY] = 1
    gc.disable()
    try:
        with detect_side_effects(reject):
            import_script()
            producer = load_producer()
    except BaseException as error:  # Each worker then raises it too, and reports it in full.
        reject(f"it raises {type(error).__name__}")
    start.pickle_file.free_pickle()
    if producer.caps_blas:
        worker_setup.cap_threads(blas=True)  # The search for thread pools is slow, so it runs once.
    signals.ignore(start.handled_signals)  # The script may have installed handlers.
    return producer


def _receive_or_exit(control: socket.socket) -> tuple[bytes, list[Descriptor]]:
    message, files = descriptors.receive_message(control)
    if not message:
        os._exit(0)
    return message, files


class _ForkLoop:
    def __init__(
        self,
        start: TemplateStart,
        import_script: Callable[[], None],
        load_producer: Callable[[], Producer],
    ) -> None:
        self._start, self._import_script, self._load_producer = start, import_script, load_producer
        self._reports: dict[int, Descriptor] = {}  # By pid.
        self._wakeup_reader, self._wakeup_writer = descriptors.pipe()

    def run(self) -> NoReturn:
        os.set_blocking(self._wakeup_writer.fd, False)
        signal.set_wakeup_fd(self._wakeup_writer.fd)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        gc.freeze()  # A collection in a worker would copy every page that holds an object.
        control = self._start.control
        while True:
            readable = processes.wait_readable([control.fileno(), self._wakeup_reader.fd], 1.0)
            if self._wakeup_reader.fd in readable:
                os.read(self._wakeup_reader.fd, 4096)
            self._report_exits()
            if control.fileno() in readable:
                self._fork_worker(*_receive_or_exit(control))

    def _fork_worker(self, request: bytes, files: list[Descriptor]) -> None:
        report = files.pop()
        pid = cpython.fork_child(functools.partial(self._run_worker, request, files, report))
        self._reports[pid] = report

    def _report_exits(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                pid, wait_status = result
                if report := self._reports.pop(pid, None):
                    _send_report(report, os.waitstatus_to_exitcode(wait_status))

    def _run_worker(self, request: bytes, files: list[Descriptor], report: Descriptor) -> int:
        if not _send_report(report, os.getpid()):  # The consumer has withdrawn the request.
            return 0
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._start.control.close()
        wakeup = self._wakeup_reader, self._wakeup_writer
        for file in (self._start.parent_pipe, *wakeup, *self._reports.values()):
            file.close()
        descriptors.provide_pickled_descriptors(files)
        process, connection, worker_start = pickle.loads(request)
        process.run = functools.partial(
            worker.main, connection, worker_start, self._load_producer, self._import_script
        )
        return cpython.run_as_process(process, connection.parent_pipe.fd)


def _send_report(report: Descriptor, value: int) -> bool:
    """Returns whether the consumer still listens."""
    try:
        os.write(report.fd, REPORT.pack(value))
    except OSError:
        return False
    return True

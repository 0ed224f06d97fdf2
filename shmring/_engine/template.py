"""The consumer's side of the template processes, which start workers under forkserver and spawn.

No call waits for a template to unpickle the dataset, so timeouts, interrupts and `close` work
meanwhile.
"""

import contextlib
import itertools
import logging
import os
import socket
import sys
from collections import deque

from shmring._engine.pickling import PickledProducer
from shmring._engine.producer import Producer
from shmring._engine.template_main import TemplateStart, run_template
from shmring._os import cpython, descriptors, forks, processes, signals
from shmring._os.descriptors import Descriptor
from shmring._slots.segment import Segment

_log = logging.getLogger("shmring")


class Snapshot:
    """A producer and its process's state at one moment. An equal `key` gives an equal template."""

    def __init__(self, producer: Producer, start_method: str, may_import_script: bool) -> None:
        self.start_method, self.handled_signals = start_method, signals.handled()
        self.script = cpython.locate_script() if may_import_script else {}
        # The fork server imports the script while the producer is pickled. The helpers must not
        # start under the signal mask of `Template`, either.
        cpython.start_helper_processes(start_method)
        self.pickled = PickledProducer(producer, bool(self.script))
        environment = dict(os.environ)
        # Under forkserver, torch's workers have the environment of the fork server.
        self.environment = None if producer.pickles_like_torch else environment
        process_state = environment, os.getcwd(), [*sys.path], [*sys.argv], self.handled_signals
        self.key = self.pickled.digest, start_method, self.script, process_state


class Template(forks.Owner):
    """One template process. It must outlive its workers, since it reports their exit codes."""

    def __init__(self, snapshot: Snapshot, shares_dataset: bool, worker_status: Segment) -> None:
        self.key: object = snapshot.key, shares_dataset  # None once it serves no more requests.
        self.worker_count = 0
        chunks = itertools.batched(snapshot.pickled.descriptors, descriptors.MAX_PER_MESSAGE)  # noqa: B911
        self._outbox = deque((b"\0", list(chunk)) for chunk in chunks)
        pickle_file = snapshot.pickled.get_file()
        self._control, child_control = descriptors.socket_pair(socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        child_pipe, self._parent_pipe = descriptors.pipe()
        self._child_ends = child_control, child_pipe
        self.process: processes.ChildProcess | None = None
        super().__init__()
        start = TemplateStart(
            child_control,
            child_pipe,
            worker_status,
            pickle_file,
            len(snapshot.pickled.descriptors),
            snapshot.script,
            snapshot.environment,
            snapshot.handled_signals,
            shares_dataset,
        )
        try:
            with signals.blocked(snapshot.handled_signals):
                process = cpython.start_bare_process(snapshot.start_method, run_template, start)
            self.process = processes.ChildProcess(process, snapshot.start_method == "forkserver")
        finally:
            self._close_child_ends()
            if self.process is None:
                self.close()

    def is_alive(self) -> bool:
        return self.process is not None and self.process.exit_code() is None

    def send_request(self, request: bytes, files: list[Descriptor]) -> None:
        self._outbox.append((request, files))
        self.flush_requests()

    def flush_requests(self) -> None:
        """Send as many as the socket and the limit on descriptors in transit allow."""
        while self._outbox and descriptors.send_message(self._control, *self._outbox[0]):
            self._outbox.popleft()

    def read_rejection(self) -> str:
        """Why it has exited instead of sharing the dataset. Empty if it has not."""
        for _ in range(2):  # If it left a request unread, the first call raises ECONNRESET.
            with contextlib.suppress(OSError):
                return self._control.recv(4096).decode()
        return ""

    @signals.uninterrupted
    def close(self) -> None:
        if self.process is not None:
            self.process.end(0.0)
            self.process.close()
        self._close_consumer_ends()

    def after_fork(self) -> None:
        if self.process is not None:
            self.process.disown()
        self._close_child_ends()
        self._close_consumer_ends()

    def _close_child_ends(self) -> None:
        for end in self._child_ends:
            end.close()

    def _close_consumer_ends(self) -> None:
        self.key = self.process = None
        self._outbox.clear()
        self._control.close()
        self._parent_pipe.close()


class Templates:
    """An engine's current template, which outlives its workers, and older ones that have some."""

    def __init__(self) -> None:
        self._templates: list[Template] = []
        self._shares_dataset = True

    def acquire(self, snapshot: Snapshot, may_share: bool, worker_status: Segment) -> Template:
        """A template for one more worker. The caller defers signal handlers."""
        shares_dataset = may_share and self._shares_dataset
        for template in self._templates:
            if template.key == (snapshot.key, shares_dataset) and template.is_alive():
                break
            template.key = None
        else:
            self._close_unused()  # First, so that two copies of the dataset do not coexist.
            self._templates.append(template := Template(snapshot, shares_dataset, worker_status))
        template.worker_count += 1
        return template

    def release(self, template: Template, has_failed: bool) -> None:
        """`has_failed` means that `template` never forked the worker."""
        template.worker_count -= 1
        if has_failed:
            template.key = None
            if cause := template.read_rejection():
                self._shares_dataset = False
                _log.info("Each worker unpickles its own copy of the dataset, because %s.", cause)
        self._close_unused()

    def close(self) -> None:
        for template in self._templates:
            template.close()
        self._templates.clear()

    def _close_unused(self) -> None:
        for template in self._templates.copy():
            if template.key is None and not template.worker_count:
                self._templates.remove(template)
                template.close()

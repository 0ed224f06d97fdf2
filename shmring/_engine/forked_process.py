"""A worker that a template forks. A request that its template never served goes to a new one."""

import signal
import socket
import time
from multiprocessing.reduction import ForkingPickler

from shmring._engine import status
from shmring._engine.template import Snapshot, Template, Templates
from shmring._engine.template_main import REPORT
from shmring._os import descriptors, processes, signals
from shmring._os.descriptors import Descriptor
from shmring._os.wakeup import Sleeper
from shmring._slots.segment import Segment

# A worker is requested from the current template, from a new one, and then from one that leaves the
# unpickling to the worker. So a dataset that crashes the template is reported as a worker's death.
_MAX_ATTEMPTS = 3


class ForkedProcess(processes.ProcessHandle):
    """`pid` is 0 until the worker has reported it. `sentinel` is the report socket."""

    def __init__(
        self,
        templates: Templates,
        snapshot: Snapshot,
        arguments: object,
        worker_status: Segment,
        sleeper: Sleeper,
    ) -> None:
        super().__init__()
        self._templates, self._status, self._sleeper = templates, worker_status, sleeper
        with descriptors.collect_pickled_descriptors() as files:
            request = bytes(ForkingPickler.dumps(arguments))
        # What another attempt needs. None once the worker exists.
        self._request: tuple[Snapshot, bytes, list[Descriptor]] | None = snapshot, request, files
        self._template: Template | None = None
        self._attempt_count = 0
        self._send_request()

    def exit_code(self) -> int | None:
        self._read_reports()
        if self._exit_code is None and self.pid and self._has_ended():
            processes.wait_readable([self.sentinel], processes.REAP_SECONDS)
            self._read_reports()
            if self._exit_code is None:  # The template died before its worker.
                self._exit_code, self.exit_code_lost = 0, True
        return self._exit_code

    def is_ending(self) -> bool:
        if self.exit_code() is None and not self.pid and self._template is not None:
            self._template.flush_requests()
            if not self._template.is_alive():  # gVisor gives no end of file for an unread request.
                self._withdraw_request()
            if not self.pid and self._is_at_eof and self._attempt_count < _MAX_ATTEMPTS:
                self._repeat_request()
        return self._exit_code is not None or self._is_at_eof

    def end(self, deadline: float) -> None:
        while not self.pid and not self._is_at_eof and (left := deadline - time.monotonic()) > 0:
            processes.wait_readable([self.sentinel], left)
            self._read_reports()
        if not self.pid:
            self._withdraw_request()
        if self.pid:
            super().end(deadline)
        elif self._exit_code is None:
            process = self._template and self._template.process
            self._exit_code = (process and process.exit_code()) or -signal.SIGKILL

    def signal(self, number: int) -> None:
        if self.pid:
            super().signal(number)
        elif self._template is not None and self._template.process is not None:
            self._template.process.signal(number)

    def close(self) -> None:
        self._release_template()
        self.disown()

    def disown(self) -> None:
        self._request = None
        self._report.close()
        self._pidfd.close()

    def _has_ended(self) -> bool:
        # Without a pidfd, an orphan that nobody reaps would count as alive.
        return super()._has_ended() or (self._is_at_eof and self._pidfd.fd < 0)

    def _send_request(self) -> None:
        assert self._request is not None
        snapshot, request, files = self._request
        self._attempt_count += 1
        may_share = self._attempt_count < _MAX_ATTEMPTS
        self._status.mapping(1).cast("q")[status.READY] = 0
        self._template = self._templates.acquire(snapshot, may_share, self._status)
        self._report, child_report = descriptors.socket_pair(socket.SOCK_SEQPACKET)
        self._report.setblocking(False)
        self.sentinel, self._is_at_eof = self._report.fileno(), False
        self._template.send_request(request, [*files, Descriptor(child_report.detach())])

    @signals.uninterrupted
    def _repeat_request(self) -> None:
        old_report = self._report
        self._release_template()
        self._send_request()
        self._sleeper.unwatch(old_report.fileno())
        self._sleeper.watch(self.sentinel)
        old_report.close()

    def _withdraw_request(self) -> None:
        """A worker that has not reported its pid by now cannot do so, and exits instead."""
        self._report.shutdown(socket.SHUT_RD)
        self._read_reports()
        self._is_at_eof |= not self.pid

    def _release_template(self) -> None:
        template, self._template = self._template, None
        if template is not None:
            self._templates.release(template, has_failed=not self.pid)

    def _read_reports(self) -> None:
        if not self._is_at_eof and processes.wait_readable([self.sentinel], 0.0):
            self._receive_reports()

    @signals.uninterrupted  # Or an interrupt could lose the pid, and the worker would never end.
    def _receive_reports(self) -> None:
        while not self._is_at_eof and processes.wait_readable([self.sentinel], 0.0):
            if not (report := self._report.recv(REPORT.size)):
                self._is_at_eof = True
            elif self.pid:
                (self._exit_code,) = REPORT.unpack(report)
            else:
                self._attach(*REPORT.unpack(report))
                self._request = None

"""The worker processes: starting them, noticing their deaths, and ending them."""

import array
import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from shmring._batch import pickling, tensors
from shmring._compat import cloudpickle, jax, torch_gate
from shmring._engine.handle import WorkerHandle
from shmring._engine.pickling import UnsendableError
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import PendingBatch, new_task_id
from shmring._engine.status import CANCELLED_BELOW
from shmring._engine.template import Snapshot, Templates
from shmring._os import cpython, descriptors, processes, signals, usage
from shmring._os.wakeup import Sleeper
from shmring._warnings import warn_caller
from shmring.errors import BatchError, ShmringError

# How long workers get, together, to end by themselves.
GRACE_SECONDS = 1.0

_DESCRIPTORS_PER_WORKER = 16
_PLAIN_TYPES = {int, str, bool, type(None)}  # The standard pickler, which is faster, suits these.

ForkGuard = Callable[[], AbstractContextManager[object]]


class WorkerPool:
    """An entry of `workers` is None until `start`, and from a death until it is next needed.

    Workers are forked within `fork_guard()`, where a front with threads of its own pauses them.
    """

    def __init__(
        self,
        producer: Producer,
        settings: Settings,
        sleeper: Sleeper,
        fork_guard: ForkGuard,
        templates: Templates,
    ) -> None:
        self.producer, self.settings = producer, settings
        self.workers: list[WorkerHandle | None] = [None] * settings.workers
        self._sleeper, self._fork_guard, self._templates = sleeper, fork_guard, templates
        self._forked = processes.start_method(settings.start_method) == "fork"

    def start(self) -> None:
        if multiprocessing.current_process().daemon and not cpython.is_importing_script():
            raise ShmringError(
                "A daemon process, such as another loader's worker, cannot start workers. "
                "Create the loader in the main process, or pass num_workers=0."
            )
        # Many workers, or many loaders, outgrow the usual soft limit of 1,024.
        descriptors.make_room(
            _DESCRIPTORS_PER_WORKER * len(self.workers) + self.settings.window + 512
        )
        if missing := [index for index, worker in enumerate(self.workers) if worker is None]:
            snapshot = self._take_snapshot()
            for index in missing:
                self._launch(index, snapshot)

    def launch(self, index: int) -> WorkerHandle:
        return self._launch(index, self._take_snapshot())

    @descriptors.explaining_limit()
    def _take_snapshot(self) -> Snapshot | None:
        """The producer as it is now, pickled. None if workers are to be forked from here."""
        if sys.modules.get("torch"):
            torch_gate.COLLATION.is_trusted()  # Workers get the result, and do not warn.
        method = processes.start_method(self.settings.start_method)
        may_choose = self.producer.avoids_forking_jax and self.settings.start_method is None
        if may_choose and jax.has_threads():
            try:
                # A fork server that imports the script may start JAX's threads too.
                return Snapshot(self.producer, "spawn", may_import_script=False)
            except UnsendableError as error:
                if method == "fork":
                    warn_caller(
                        "JAX is running, so a forked worker may deadlock, but this one has to be "
                        f"forked. {error}",
                        RuntimeWarning,
                    )
        return None if method == "fork" else Snapshot(self.producer, method, may_import_script=True)

    @signals.uninterrupted
    @descriptors.explaining_limit()
    def _launch(self, index: int, snapshot: Snapshot | None) -> WorkerHandle:
        self._forked &= snapshot is None
        worker = self.workers[index] = WorkerHandle(index, self.settings, self._sleeper)
        try:
            with self._fork_guard() if snapshot is None else nullcontext():
                worker.start(self.producer, self._templates, snapshot)
            assert worker.process is not None
            self._sleeper.watch(worker.process.sentinel)
        except BaseException:
            self.remove(worker)
            raise
        return worker

    def pickle_tasks(self, batch: PendingBatch) -> bool:
        """Returns whether that worked. If not, the batch has failed."""
        for task in batch.tasks:
            keys, details = task.keys, tuple(task.details)
            plain = type(keys) is list and {*map(type, keys)} <= _PLAIN_TYPES
            if (plain or isinstance(keys, array.array)) and {*map(type, details)} <= _PLAIN_TYPES:
                batch.pickled_tasks[task.id] = pickle.dumps((*task[:-1], details))
                continue
            dumps = pickling.dumps if self._forked else cloudpickle.dumps
            try:
                compact = task._replace(keys=tensors.compact(keys), details=details)
                batch.pickled_tasks[task.id] = dumps(tuple(compact))
            except Exception as error:
                fault = f"The keys of {self.producer.describe(task, None)} cannot be sent"
                batch.fail(BatchError(f"{fault} to a worker: {error}. Use picklable keys."))
                return False
        return True

    def wait(self, seconds: float) -> bool:
        """Sleep until a result, a death or a wake-up. Returns whether a worker may have died."""
        return self._sleeper.sleep(seconds)

    def dead_workers(self) -> list[WorkerHandle]:
        """Those that have ended. They can write no more, and `remove` is due."""
        dead = [w for w in self.workers if w and w.process and w.process.is_ending()]
        for worker in dead:
            worker.join(time.monotonic() + GRACE_SECONDS)
        return dead

    def cancel_tasks(self) -> None:
        """Have the workers drop, at their next sample, every task that exists."""
        for worker in filter(None, self.workers):
            worker.status[CANCELLED_BELOW] = new_task_id()

    def scheduler_seconds(self) -> tuple[float, float]:
        """The living workers' time on a CPU, and their time waiting for one."""
        children = [worker.process for worker in self.workers.copy() if worker]
        return usage.scheduler_seconds(process.pid for process in children if process)

    def message_bytes(self) -> int:
        return sum(worker.message_bytes() for worker in filter(None, self.workers.copy()))

    @signals.uninterrupted
    def remove(self, worker: WorkerHandle) -> None:
        worker.join(0.0)
        if worker.process is not None:
            self._sleeper.unwatch(worker.process.sentinel)
        worker.close()
        self.workers[worker.index] = None

    @signals.uninterrupted
    def stop(self, grace: float) -> None:
        """End every worker, with one deadline for all."""
        workers, deadline = list(filter(None, self.workers)), time.monotonic() + grace
        try:
            for worker in workers:
                worker.ask_to_stop()
            for worker in workers:
                worker.join(deadline)
        finally:
            for worker in workers:
                self.remove(worker)

"""Owns a Pipeline's engine and its three threads, and the one way in which they end.

The batcher ends first, and closes the engine. The model's stage drains. The last stage drains
and fails whatever is still pending, so no future is left waiting. Nothing here refers to the
Pipeline, whose end therefore closes the service.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shmring._engine import threads
from shmring._engine.meter import Meter
from shmring._engine.polled import PolledEngine
from shmring._engine.producer import Settings
from shmring._os import cpython, forks, processes, sockets
from shmring._pipeline.batch import RequestBatch
from shmring._pipeline.batcher import Batcher, Batching
from shmring._pipeline.inference import Batches, Inference
from shmring._pipeline.inputs import CLOSED
from shmring._pipeline.postprocessor import Postprocessor
from shmring._pipeline.producer import PreprocessProducer
from shmring._pipeline.requests import RequestQueue
from shmring._pipeline.stats import Counters, PipelineStats
from shmring._slots.slots import require_ring
from shmring.errors import ShmringError

_MAX_RESTARTS = 2
# How long a cancelling close waits for the user's code that is under way.
_GRACE_SECONDS = 2.0
_EXIT_SECONDS = 0.2
_LOOK_SECONDS = 0.05


class Service:
    def __init__(
        self,
        preprocess: Callable[[Any, Any], Any],
        make_inference: Callable[[RequestQueue, Counters], Inference],
        postprocess: Callable[[Any, Any], Any] | None,
        batching: Batching,
        max_queue: int,
        start_method: str | None,
        timeout: float,
    ) -> None:
        layout, self._workers = batching.layout, batching.workers
        require_ring(batching.window + batching.at_model, layout.header.nbytes)
        self._pid, self._meter, self._counters = os.getpid(), Meter(), Counters()
        self._fault: BaseException | None = None
        self._to_model, self._to_postprocess = Batches(), Batches()
        self.requests = requests = RequestQueue(layout.rows, max_queue, self._wake)
        with contextlib.ExitStack() as undo:
            undo.callback(requests.arena.close)
            self._inference = make_inference(requests, self._counters)
            self._postprocessor = Postprocessor(postprocess, requests, self._counters)
            producer = PreprocessProducer(preprocess, layout, requests.arena.segment, self._workers)
            if self._workers and processes.start_method(start_method) == "fork":
                producer.kept_sockets = sockets.client_sockets()
            settings = Settings(
                self._workers,
                batching.window,
                max_restarts=_MAX_RESTARTS,
                start_method=start_method,
                row_timeout=(timeout or math.inf) if self._workers else None,
            )
            output = self._inference.output
            self._engine = engine = PolledEngine(
                producer, settings, output, self._meter, self._paused
            )
            undo.callback(engine.close)
            engine.run(engine.start)  # Fork the workers before any thread of ours exists.
            self._inference.start()
            self._batcher = Batcher(engine, requests, batching, self._counters, self._to_model.put)
            stages = {"dispatch": self._dispatch, "model": self._infer, "postprocess": self._answer}
            self._threads = [
                threading.Thread(target=run, name=f"shmring-{name}", daemon=True)
                for name, run in stages.items()
            ]
            requests.own_threads.update(self._threads)
            # Its priority puts it before the engine's own hook.
            self._cancel_exit_hook = cpython.at_exit(self._exit, priority=20)
            undo.callback(self._cancel_exit_hook)
            undo.callback(self.close, cancel=True)
            for thread in self._threads:
                thread.start()
            undo.pop_all()

    def close_with(self, owner: object) -> None:
        weakref.finalize(owner, self._dropped).atexit = False

    def require_open(self) -> None:
        if self._pid != os.getpid():
            raise ShmringError(
                "This pipeline was started in another process, and a fork cannot share it. "
                "Create the pipeline in the process that submits to it."
            )
        self.requests.require_open()

    def stats(self) -> PipelineStats:
        queued, pinning = len(self.requests.entries), self._inference.pinning
        return self._counters.summary(queued, self._workers, self._meter.restarts, pinning)

    def close(self, cancel: bool) -> None:
        if self._pid != os.getpid():
            return
        try:
            if not cancel:
                self.requests.shut("draining")
                self._join(None)
        except BaseException:
            cancel = True
            raise
        finally:
            if cancel:
                self._cancel()
                self._join(_GRACE_SECONDS)

    def _cancel(self) -> None:
        self.requests.shut("draining")  # "stopped" would fail the futures before the cancel.
        for future in self.requests.pending.copy():
            future.without_blocking(future.cancel)
        self.requests.shut("stopped")

    def _join(self, seconds: float | None) -> None:
        # A signal handler may have interrupted the holder of the lock, which the threads need.
        if threading.current_thread() in self._threads or self.requests.lock.held_here():
            return
        deadline = None if seconds is None else time.monotonic() + seconds
        for thread in self._threads:
            while not threads.join(thread, _LOOK_SECONDS):
                if deadline is None and self.requests.state == "stopped":  # By another thread.
                    deadline = time.monotonic() + _GRACE_SECONDS
                if deadline is not None and time.monotonic() >= deadline:
                    return

    def _dropped(self) -> None:
        """Whoever holds a future still gets its results."""
        if self._pid == os.getpid() and self.requests.state == "open":
            self.requests.shut("draining")
            if not self.requests.pending:
                self._join(_GRACE_SECONDS)

    def _exit(self) -> None:
        self._cancel()
        self._join(_EXIT_SECONDS)
        # The last resort, for user's code that is still running. A thread that returns from C++,
        # as from torch, into a finalising interpreter aborts the process.
        locks = self._inference.busy, self._postprocessor.busy
        for thread, busy in zip(self._threads[1:], locks, strict=True):
            if busy.locked():
                cpython.exit_thread(thread)
        self._join(_GRACE_SECONDS)

    def _wake(self) -> None:
        self._engine.wake()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """For a fork: wait until neither the model nor `postprocess` runs, and keep it so."""
        with contextlib.ExitStack() as held:
            for lock in (self._inference.busy, self._postprocessor.busy):
                while not lock.acquire(timeout=_LOOK_SECONDS):
                    if self.requests.state == "stopped":
                        raise ShmringError(CLOSED)
                held.callback(lock.release)
            with forks.on_behalf_of(self.requests.arena):
                yield

    def _stop(self, error: BaseException) -> None:
        self._fault = self._fault or error
        self.requests.shut("stopped", f"The pipeline has stopped, and a new one is needed. {error}")

    def _dispatch(self) -> None:
        try:
            self._engine.run(self._batcher.run)
        except BaseException as error:
            self._stop(error)
        finally:
            try:
                self._engine.close()
                self.requests.arena.close()
            finally:
                self._to_model.put(None)

    def _infer(self) -> None:
        def hand_on(batch: RequestBatch) -> None:
            self._counters.inferred += 1
            self._to_postprocess.put(batch)

        try:
            self._inference.run(self._to_model, hand_on)
        except BaseException as error:
            self._stop(error)
        finally:
            self._to_postprocess.put(None)

    def _answer(self) -> None:
        try:
            self._postprocessor.run(self._to_postprocess, self._made_room)
        except BaseException as error:
            self._stop(error)
        finally:
            fault = self._fault
            self.requests.fail_all(fault if isinstance(fault, Exception) else ShmringError(CLOSED))
            self._cancel_exit_hook()

    def _made_room(self) -> None:
        if self._batcher.has_work():
            self._wake()

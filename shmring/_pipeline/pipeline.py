"""Pipeline: preprocess in workers, a model and postprocess, all overlapped, on the ring."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NoReturn

from shmring._arguments import START_METHODS, choice, function, integer, seconds, worker_count
from shmring._batch.spec import layout_of
from shmring._engine.imitation import warn_of_no_workers
from shmring._os.system import IS_LINUX
from shmring._output.choice import PINNINGS, PIPELINE_OUTPUTS, choose_backend, host_kind
from shmring._pipeline.batcher import Batching
from shmring._pipeline.gpu import GpuInference
from shmring._pipeline.inference import HostInference, Inference
from shmring._pipeline.mapping import Results
from shmring._pipeline.outputs import OutputChecker
from shmring._pipeline.service import Service
from shmring._pipeline.stats import PipelineStats


class Pipeline:
    """Runs `preprocess(item, out)`, `model(batch)` and `postprocess(output, context)` at once.

    Workers and threads start here, and stay until `close()`. Every method is safe to call from any
    thread. The arguments are described in docs/pipeline.md.
    """

    def __init__(
        self,
        preprocess: Callable[[Any, Any], Any],
        model: Callable[[Any], Any],
        postprocess: Callable[[Any, Any], Any] | None = None,
        *,
        spec: Any,
        batch_size: int = 1,
        max_wait: float = 0.002,
        max_queue: int | None = None,
        pad: bool = False,
        num_workers: int | None = None,
        output: Literal["auto", "numpy", "torch", "cupy"] = "auto",
        device: Any = None,
        pinning: Literal["auto", "register", "stage"] = "auto",
        start_method: Literal["fork", "forkserver", "spawn"] | None = None,
        outputs: Literal["rows", "items"] = "rows",
        timeout: float | None = None,
    ) -> None:
        for name, stage in (("preprocess", preprocess), ("model", model)):
            if not callable(stage):
                raise TypeError(f"{name} must be callable, not {stage!r:.80}.")
        function("postprocess", postprocess)
        batch_size = integer("batch_size", batch_size, 1)
        if max_queue is None:
            max_queue = max(128, 4 * batch_size)
        max_queue = integer("max_queue", max_queue, 1)
        choice("pad", pad, (True, False))
        choice("output", output, PIPELINE_OUTPUTS)
        choice("pinning", pinning, PINNINGS)
        choice("start_method", start_method, START_METHODS)
        layout, workers = layout_of(spec, batch_size), worker_count(num_workers)
        max_wait = seconds("max_wait", max_wait)
        choice("outputs", outputs, ("rows", "items"))
        timeout = 0 if timeout is None else seconds("timeout", timeout)
        if timeout and not workers:
            raise ValueError(
                "timeout needs workers to replace. Leave it out, or raise num_workers."
            )
        if workers and not IS_LINUX:
            warn_of_no_workers()
            workers = timeout = 0
        checker = OutputChecker(per_item=outputs == "items")
        inference: Callable[..., Inference]
        if (backend := choose_backend(output, device)) is None:
            inference = functools.partial(HostInference, model, checker, host_kind(output, device))
        else:
            inference = functools.partial(GpuInference, model, checker, backend, pinning)
        # One batch runs and two wait. On a GPU a fourth is on its way back.
        batching = Batching(layout, workers, max_wait, bool(pad), 3 if backend is None else 4)
        self._ahead = (batching.window + batching.downstream + 1) * batch_size
        self._service = Service(
            preprocess, inference, postprocess, batching, max_queue, start_method, timeout
        )
        self._service.close_with(self)

    def __enter__(self) -> Pipeline:
        self._service.require_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Pipeline cannot be pickled or copied. Create one in each process that needs it."
        )

    def submit(self, items: Iterable[Any], timeout: float | None = None) -> Future[list[Any]]:
        """A future of the items' results, in order. The items may be reused once this returns.

        While the queue is full this blocks, and raises TimeoutError after `timeout` seconds.
        """
        self._service.require_open()
        if timeout is not None:
            timeout = None if seconds("timeout", timeout) == math.inf else float(timeout)
        return self._service.requests.submit(_many("submit", items), timeout)

    def map(self, stream: Iterable[Any]) -> Iterator[Any]:
        """One result for each item, in order. The stream is read only a few batches ahead."""
        self._service.require_open()
        return Results(self, self._service.requests, _many("map", stream), self._ahead)

    def stats(self) -> PipelineStats:
        """Each stage's time so far, and the latency of requests."""
        return self._service.stats()

    def close(self, cancel: bool = False) -> None:
        """Finish the pending requests, or `cancel` them, then end the workers and threads."""
        self._service.close(cancel)


def _many(method: str, items: Any) -> Iterator[Any]:
    """Refuses one item given in place of several, which would be taken apart."""
    single = isinstance(items, (str, bytes, bytearray, memoryview, os.PathLike, Mapping))
    if single or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise TypeError(
            f"{method} takes an iterable of items, not one {type(items).__name__}. "
            f"For a single item, call {method}([item])."
        )
    iterator: Iterator[Any] = iter(items)
    return iterator

"""A function that runs as a CUDA graph, and a capture beside a busy Pipeline."""

import concurrent.futures
import json
import sys
import threading

import numpy as np
import torch

from shmring import Field, Pipeline
from tests.output.simulator import to_host
from tests.support import wait_until

WIDTH = 10_000


class AddOne:
    """`rows + 1` through a graph, which the first call captures.

    The result is the graph's own buffer, which the next call overwrites.
    """

    def __init__(self, backend, mode="global", during_capture=lambda: None):
        self.backend, self.mode, self.during_capture = backend, mode, during_capture
        self.buffer = self.replay = None

    def __call__(self, rows):
        if self.replay is None:
            self.buffer = rows + 0
            self.buffer += 1  # Loads the kernel, which should not happen in a capture.
            capture = self._with_torch if self.backend == "torch" else self._with_cupy
            self.replay = capture()
        self.buffer[...] = rows
        self.replay()
        return self.buffer

    def _with_torch(self):
        graph = torch.cuda.CUDAGraph()
        # torch hands out its streams in turn, so an older one could also be a loader's by now.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode=self.mode):
            self.buffer += 1
            self.during_capture()
        return graph.replay

    def _with_cupy(self):
        with sys.modules["cupy"].cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self.buffer += 1
            self.during_capture()
            return stream.end_capture().launch


def fill(item, out):
    out["x"][...] = item


def pipeline(backend, model, **options):
    """Item i becomes a row of i's, and its result is the model's row."""
    spec = {"x": Field((WIDTH,), "int32")}
    options = {"batch_size": 2, "pad": True, "num_workers": 1, "device": "cuda", **options}
    return Pipeline(fill, lambda batch: model(batch["x"]), spec=spec, output=backend, **options)


def assert_items_plus_one(rows, count):
    assert len(rows) == count
    for item, row in enumerate(rows):
        assert (np.asarray(row) == item + 1).all(), f"Item {item} is wrong."


def capture_beside_pipeline(mode):
    """Capture while a Pipeline answers requests. Returns what raised; wrong data is an error."""
    raised, answered, stop = set(), [], threading.Event()

    def keep_busy(pipe):
        while not stop.is_set():
            try:
                assert_items_plus_one(pipe.submit(range(8)).result(20), 8)
            except RuntimeError:
                raised.add("a request")
            answered.append(None)

    def await_whole_request():
        due = len(answered) + 2
        wait_until(lambda: len(answered) >= due or client.done())

    rows = torch.arange(4).to("cuda")
    with (
        pipeline("torch", lambda rows: rows + 1) as pipe,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
    ):
        client = threads.submit(keep_busy, pipe)
        try:
            await_whole_request()
            try:
                result = AddOne("torch", mode, await_whole_request)(rows)
            except RuntimeError:
                raised.add("the capture")
            else:
                assert to_host(result).tolist() == [1, 2, 3, 4]
            await_whole_request()
        finally:
            stop.set()
        client.result()
    return sorted(raised)


if __name__ == "__main__":
    print(json.dumps(capture_beside_pipeline("global")), flush=True)

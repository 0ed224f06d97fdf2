"""Round trips that check every byte. They run over the stand-in and on a real GPU.

`stall()` queues a long kernel on the current stream, so that the host runs ahead of the device.
"""

import numpy as np

from tests.pipeline.stages import WIDTH, fill, make
from tests.support import wait_until

ITEMS = 24


def on_device(backend, array):
    if backend == "cupy":
        import cupy

        return cupy.asarray(array)
    import torch

    return torch.from_numpy(array).to("cuda")


def serve(backend, model, **options):
    """The results for `range(ITEMS)`. Each call waits for a backlog, so that batches overlap."""
    calls = []

    def backed_up(batch):
        calls.append(None)
        counters = pipe._service._counters
        wait_until(lambda: counters.dispatched >= min(ITEMS // 2, len(calls) + 1))
        return model(batch)

    options = {"batch_size": 2, "num_workers": 1, "device": "cuda", **options}
    with make(fill, backed_up, None, output=backend, **options) as pipe:
        return pipe.submit(range(ITEMS)).result(), pipe.stats()


def assert_rows(rows, wanted):
    assert len(rows) == ITEMS
    for item, row in enumerate(rows):
        assert (np.asarray(row) == wanted(item)).all(), f"Item {item} is wrong."


def plain(backend, stall, **options):
    def model(batch):
        stall()
        return {"sum": batch["x"] + 1, "views": (batch["x"][:, 1::2], batch["x"][:, :0])}

    results, stats = serve(backend, model, **options)
    assert_rows([result["sum"] for result in results], lambda item: item + 1)
    assert_rows([result["views"][0] for result in results], lambda item: item)
    return stats


def reused_output(backend, stall, **options):
    buffer = on_device(backend, np.zeros((2, WIDTH), np.int32))

    def engine(batch):
        stall()
        buffer[...] = batch["x"]
        return buffer

    assert_rows(serve(backend, engine, pad=True, **options)[0], lambda item: item)


def late_weights(backend, stall, **options):
    weights = on_device(backend, np.zeros(WIDTH, np.int32))
    stall()
    weights = weights + 7
    results, _ = serve(backend, lambda batch: batch["x"] + weights, **options)
    assert_rows(results, lambda item: item + 7)


def kept_input(backend, stall, **options):
    history = []

    def model(batch):
        history.append(batch["x"])
        stall()
        return (history.pop(0) if len(history) > 3 else history[0]) + 0

    results, _ = serve(backend, model, **options)
    assert_rows(results, lambda item: item % 2 if item < 6 else item - 6)


SCENARIOS = (plain, reused_output, late_weights, kept_input)

"""What a server needs: no caller holds up another, or ever gets another's data."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
import torch

from shmring import BatchError, WorkerTimeoutError
from tests.output.simulator import cuda
from tests.pipeline.stages import Watched, doubled, fill, frame, make
from tests.support import ring_of, wait_until, worker_pids

__all__ = ["cuda"]

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:Worker .* takes over")]


def test_a_stuck_item_holds_up_only_its_own_batch():
    pipe = make(max_wait=0)
    stuck = pipe.submit(["stuck"])
    wait_until(lambda: not pipe.stats().queued)
    futures = [pipe.submit(range(n, n + 7)) for n in range(60)]
    assert [f.result(30) for f in futures] == [doubled(range(n, n + 7)) for n in range(60)]
    assert not stuck.done() and len(ring_of(pipe).slots) < 12
    pipe.close(cancel=True)


@pytest.mark.parametrize("method", ["submit", "map"])
def test_one_request_or_stream_stays_in_order_behind_its_own_slow_item(method):
    may_go, model = multiprocessing.RawValue("b"), Watched()

    def preprocess(item, out):
        if item == 0:
            wait_until(lambda: may_go.value)
        return fill(item, out)

    with make(preprocess, model, batch_size=1, start_method="fork") as pipe:
        stream = object() if method == "map" else None
        submit = pipe._service.requests.submit
        own = [submit([n], None, stream) for n in range(5)] if stream else [pipe.submit(range(5))]
        assert pipe.submit([100]).result(30) == [200]
        may_go.value = 1
        wait(own)
    assert model.batches == [[100], [0], [1], [2], [3], [4]]


@pytest.mark.parametrize("workers", [1, 2])
def test_timeout_fails_the_stuck_items_request_and_replaces_its_worker(workers):
    def preprocess(item, out):
        return fill(item if isinstance(item, str) else int(item.max()), out)

    with make(preprocess, timeout=0.5, num_workers=workers, max_wait=60) as pipe:
        items = [frame(1), "stuck", *map(frame, range(2, 12))]
        before, stuck, *after = [pipe.submit([item]) for item in items]
        with pytest.raises(WorkerTimeoutError, match=r"timeout=0.5 seconds on .*\('stuck'\)"):
            stuck.result(30)
        assert [future.result(30)[0] for future in (before, *after)] == doubled(range(1, 12))
        assert pipe.stats().restarts == 1
    with pytest.raises(ValueError, match="timeout needs workers"):
        make(timeout=1, num_workers=0)


def test_workers_hold_none_of_the_servers_sockets_but_keep_preprocesss_own():
    def preprocess(item, out):
        log.send(b".")
        return fill(item, out)

    def connect():
        return socket.create_connection(server.getsockname(), timeout=30), server.accept()[0]

    server, (log, log_reader) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    early = connect()
    with log, log_reader, make(preprocess, num_workers=1, start_method="fork") as pipe:
        late, address = connect(), server.getsockname()
        os.kill(*worker_pids(pipe), signal.SIGKILL)
        assert pipe.submit([1]).result() == [2] and log_reader.recv(1) == b"."
        for client, accepted in (early, late):
            accepted.close()
            with client:
                assert client.recv(1) == b""
        server.close()
        socket.create_server(address).close()


def detections(batch):
    """As many scores for each item as the item says."""
    return [{"scores": row[: int(row[0])], "name": f"item {int(row[0])}"} for row in batch["x"]]


@pytest.mark.parametrize("pad", [False, True])
def test_outputs_items_takes_one_entry_of_any_type_for_each_item(pad):
    with make(model=detections, postprocess=None, outputs="items", pad=pad) as pipe:
        for item, got in enumerate(pipe.submit(range(30)).result()):
            assert (got["scores"].tolist(), got["name"]) == ([item] * item, f"item {item}")
    with make(model=lambda batch: ["only one"], postprocess=None, outputs="items") as pipe:
        with pytest.raises(BatchError, match="2 rows, but it returned 1 entries"):
            pipe.submit([1, 2]).result()
        assert pipe.submit([1]).result() == ["only one"]


def test_entries_come_back_from_the_simulated_device(cuda):
    def model(batch):
        return [{"row": batch["x"][n] + 0, "n": n} for n in range(len(batch["x"]))]

    with make(model=model, postprocess=None, outputs="items", device="cuda") as pipe:
        for item, got in enumerate(pipe.submit(range(9)).result()):
            assert type(got["row"]) is torch.Tensor and (got["row"] == item).all()
            assert got["n"] == item % 4


@pytest.mark.parametrize(
    "model",
    [
        lambda batch: [{"scores": row[:2]} for row in batch["x"]],
        lambda batch: [row[:2] for row in batch["x"]],
        lambda batch: {"masks": [np.zeros((2, 5 + n, 3)) for n in range(2)]},
        detections,
    ],
)
def test_without_it_such_a_list_is_refused(model):
    with make(model=model, postprocess=None, batch_size=2, max_wait=60) as pipe:
        for future in [pipe.submit([2]), pipe.submit([3])]:
            with pytest.raises(BatchError, match='outputs="items"'):
                future.result()


def test_a_list_of_fields_still_works():
    with make(model=lambda b: [b["x"][:, 0], b["x"][:, :3]], postprocess=None) as pipe:
        assert [int(first) for first, _ in pipe.submit([5, 6]).result()] == [5, 6]
    with make(model=lambda b: [b["x"][:, 0], b["x"][:, 1]], postprocess=None) as pipe:
        assert pipe.submit([4]).result() == [[4, 4]]  # This shows that the length is fixed.
        assert pipe.submit([5, 6]).result() == [[5, 5], [6, 6]]


def test_the_asyncio_example_serves_several_clients():
    example = Path(__file__).parents[2] / "examples/serve_asyncio.py"
    command = [sys.executable, example, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = "127.0.0.1", int(server.stdout.readline().split()[-1])
            clients = [socket.create_connection(address, timeout=30) for _ in range(5)]
            for spaces, client in enumerate(clients):
                client.sendall(b" " * spaces + b"x\n" + b"y" * 300 + b"\n")
            for spaces, client in enumerate(clients):
                with client, client.makefile() as replies:
                    assert json.loads(next(replies)) == {"bytes": spaces + 1, "spaces": spaces}
                    assert "not 300" in json.loads(next(replies))["error"]
        finally:
            server.terminate()
        assert "5 requests answered, 5 failed" in server.stdout.read()
    assert server.returncode == 0

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from shmring import ShmringError
from shmring._pipeline import service
from tests.pipeline.stages import Watched, doubled, fill, fill_queue, frame, make
from tests.support import wait_until

pytestmark = pytest.mark.core


def resources():
    children = {child.pid for child in multiprocessing.active_children()}
    return children, set(threading.enumerate()), len(os.listdir("/proc/self/fd"))


def test_close_finishes_what_is_pending():
    pipe = make(max_wait=600)
    futures = [pipe.submit(range(n)) for n in range(12)]
    pipe.close()
    assert [future.result(0) for future in futures] == [doubled(range(n)) for n in range(12)]
    pipe.close()
    for use in (pipe.submit, pipe.map):
        with pytest.raises(ShmringError, match="closed"):
            use([1])


def test_close_can_cancel_past_a_stuck_worker():
    pipe = make()
    futures = [pipe.submit(["stuck"]), pipe.submit(range(40))]
    pipe.close(cancel=True)
    assert all(future.cancelled() for future in futures)
    assert not wait(futures, 0).not_done


def test_close_can_cancel_past_a_stuck_model_and_frees_blocked_submitters(monkeypatch):
    monkeypatch.setattr(service, "_GRACE_SECONDS", 0.2)
    model, children = Watched(shut=True), resources()[0]
    pipe = make(model=model, max_queue=4)
    futures = fill_queue(pipe, model, 4)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(pipe.submit, [1])
        wait_until(lambda: pipe._service.requests._blocked)
        pipe.close(cancel=True)
        assert "closed" in str(blocked.exception())
    assert all(future.cancelled() for future in futures)
    wait_until(lambda: resources()[0] == children)
    model.open.set()
    wait_until(lambda: not any(thread.is_alive() for thread in pipe._service._threads))


def test_an_exception_in_the_with_block_cancels():
    with pytest.raises(OSError), make() as pipe:
        future = pipe.submit(["stuck"])
        raise OSError
    with pytest.raises(CancelledError):
        future.result(0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["close", "cancel", "drop"])
def test_nothing_is_left_behind(ending, workers):
    gc.collect()
    before = resources()
    pipe = make(lambda item, out: fill(1, out), num_workers=workers)
    assert pipe.submit([frame(1)] * 9).result() == [2] * 9
    if ending != "drop":
        pipe.close(cancel=ending == "cancel")
    else:
        del pipe
    assert resources() == before


def test_a_dropped_pipeline_still_answers_and_then_ends():
    model, before = Watched(shut=True), resources()[:2]
    future = make(model=model).submit(range(30))
    model.open.set()
    assert future.result() == doubled(range(30))
    assert list(make().map(range(30))) == doubled(range(30))
    wait_until(lambda: resources()[:2] == before)


def test_a_forked_child_is_refused_and_leaves_the_pipeline_alone():
    def child():
        with pytest.raises(ShmringError, match="another process"):
            pipe.submit([1])
        pipe.close(cancel=True)

    model = Watched(shut=True)
    with make(model=model) as pipe:
        future = pipe.submit(range(40))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        model.open.set()
        assert future.result() == doubled(range(40))
        assert pipe.stats().restarts == 0
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(pipe)


BUSY = """
import torch
square = torch.ones(200, 200)
def model(batch):
    entered.set()
    while True:
        square @ square
pipe = make(model=model)
future = pipe.submit(range(99))
entered.wait()
"""


@pytest.mark.parametrize(
    "script",
    ["pipe = make(); pipe.submit([1]).result()", "make().submit(['stuck'])", BUSY],
    ids=["idle", "stuck worker", "busy model"],
)
def test_exit_with_an_open_pipeline_is_silent(script):
    head = "import threading\nfrom tests.pipeline.stages import *\nentered = threading.Event()\n"
    command, root = [sys.executable, "-c", head + script], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

"""CUDA graphs in a model and in a `device_transform`, and captures while batches are under way."""

import json
import subprocess
from pathlib import Path

import pytest

from shmring import RingLoader
from tests import stand_in
from tests.gpu.graphs import AddOne, assert_items_plus_one, capture_beside_pipeline, pipeline
from tests.output.scenarios import Rows, assert_rows

pytestmark = [pytest.mark.rest, pytest.mark.timeout(40)]
both_modes = pytest.mark.parametrize("pinning", ["register", "stage"])


@pytest.fixture
def make(backend, pinning, width):
    shared = {"output": backend, "device": "cuda", "pinning": pinning, "num_workers": 1}
    return lambda **options: RingLoader(Rows(24, width), 2, **shared, **options)


@both_modes
@pytest.mark.parametrize("captured_at", [0, 5])
def test_step_may_capture_a_graph_at_any_batch(make, backend, captured_at, delay):
    model, results = AddOne(backend), []
    with make() as loader:
        for number, (rows, _) in enumerate(loader):
            delay(backend, 0.005)
            results.append(rows + 1 if number < captured_at else model(rows) + 0)
    assert_rows(results, plus=1)


@both_modes
def test_device_transform_may_capture_and_replay_a_graph(make, backend, delay):
    add_one, results = AddOne(backend), []
    with make(device_transform=lambda batch: add_one(batch[0])) as loader:
        for rows in loader:
            delay(backend, 0.005)
            results.append(rows + 0)
    assert_rows(results, plus=1)


@both_modes
def test_pipelines_model_may_capture_and_replay_a_graph(backend, pinning):
    with pipeline(backend, AddOne(backend), pinning=pinning) as pipe:
        assert_items_plus_one(pipe.submit(range(25)).result(30), 25)


def test_thread_local_capture_works_beside_a_busy_pipeline():
    assert capture_beside_pipeline("thread_local") == []


@pytest.mark.timeout(120)
def test_global_capture_beside_a_busy_pipeline_gives_no_wrong_data(real, report):
    """torch's default mode forbids other threads to wait for the GPU, so either side may raise."""
    # A failed capture can leave torch unusable, so it gets a process of its own.
    command, root = [*stand_in.python(), "-m", "tests.gpu.graphs"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)
    assert done.stdout, done.stderr[-3000:]
    raised = json.loads(done.stdout)
    assert real or raised == ["the capture"], "The pipeline was idle during the capture."
    outcome = f"{' and '.join(raised)} raised" if raised else "works"
    report('a capture in the "global" mode beside a busy Pipeline', outcome)

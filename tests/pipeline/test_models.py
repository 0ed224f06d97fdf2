import numpy as np
import pytest
import torch

from shmring import BatchError
from tests.pipeline.stages import WIDTH, fill, make
from tests.support import ring_of

pytestmark = pytest.mark.core


def assert_rows(rows, count):
    assert len(rows) == count and all((row == n).all() for n, row in enumerate(rows))


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_model_that_reuses_its_output_buffer_corrupts_no_result(output):
    buffer = np.zeros((4, WIDTH), np.int32)
    buffer = torch.from_numpy(buffer) if output == "torch" else buffer

    def engine(batch):
        buffer[...] = batch["x"]
        return buffer

    with make(fill, engine, lambda row, _: row[1:], pad=True, output=output) as pipe:
        rows = pipe.submit(range(50)).result()
    assert_rows(rows, 50)


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_result_that_is_a_view_of_the_input_never_changes(output):
    with make(fill, lambda batch: batch["x"][:, 1:], None, output=output) as pipe:
        rows = list(pipe.map(range(50)))
    assert_rows(rows, 50)


def test_batches_that_the_model_keeps_never_change():
    kept = []
    with make(fill, lambda batch: kept.append(batch["x"][1:]) or batch["x"] * 2) as pipe:
        pipe.submit(range(120)).result()
    assert [rows[:, -1].tolist() for rows in kept] == [
        [n + 1, n + 2, n + 3] for n in range(0, 120, 4)
    ]


def test_the_model_reads_the_slot_itself():
    with make(fill, lambda batch: np.array([batch["x"].flags.owndata] * 4), None) as pipe:
        assert not any(pipe.submit(range(120)).result())
        assert ring_of(pipe).copied_out == 0


def test_each_item_gets_its_row_of_every_output():
    def model(batch):
        x = batch["x"]
        return {"pair": (x[:, 0], x[:, :2] + 1), "listed": [x[:, :0]], "absent": None}

    with make(fill, model, None) as pipe:
        last = pipe.submit(range(6)).result()[-1]
    assert last["pair"][0] == 5 and last["pair"][1].tolist() == [6, 6]
    assert last["listed"][0].shape == (0,) and last["absent"] is None


def test_a_torch_module_runs_without_gradients_and_matches_a_serial_loop():
    layer = torch.nn.Linear(WIDTH, 3).double()

    def model(batch):
        assert not torch.is_grad_enabled()
        return layer(batch["x"].double())

    with make(fill, model, None, device="cpu") as pipe:
        for item, row in enumerate(pipe.map(range(10))):
            assert torch.allclose(row, layer(torch.full((WIDTH,), item).double()))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda batch: None, "returned None"),
        (lambda batch: batch["x"].sum(), r"shape \(\), but the batch has 2 rows"),
        (lambda batch: {"y": np.zeros((4, 1))}, r"output\['y'\] has shape \(4, 1\).*pad=True"),
        (lambda batch: (batch["x"], "text"), r"output\[1\] is a str"),
    ],
)
def test_an_output_without_a_row_per_item_is_an_error(model, words):
    with make(fill, model, num_workers=0) as pipe, pytest.raises(BatchError, match=words):
        pipe.submit([1, 2]).result()

import pytest

from shmring.data import Buckets
from shmring.torch import RingIterableDataset
from tests.torch.resuming import (
    EPOCHS,
    STEPS,
    fit,
    lightning,
    new_folder,
    plain_run,
    prepare,
    wrapped,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bucketed():
    buckets = Buckets([2] * 2 * STEPS, 4)
    return RingIterableDataset(range(2 * STEPS), batch_sampler=buckets, seed=5, num_workers=0)


@pytest.mark.parametrize("make", [bucketed, lambda: wrapped(bucketed)], ids=["state", "no state"])
def test_lightning_resumes_from_every_step(make):
    whole = fit(make(), ("step_end",))
    assert whole.steps == plain_run(bucketed)
    for path, done in whole.saved[: STEPS + 1]:
        assert fit(make(), (), path).steps == whole.steps[done:]


def test_a_state_saved_as_lightning_resumes_without_one_is_at_lightnings_step():
    whole = fit(wrapped(bucketed), ("step_end",))
    states, loader = [], wrapped(bucketed)

    class Saves(lightning.Callback):
        def on_train_start(self, *_):
            states.append(loader.dataset.state_dict())

    fit(loader, (), whole.saved[STEPS][0], callbacks=Saves())
    with bucketed() as resumed:
        resumed.load_state_dict(states[0])
        assert [[1, batch.tolist()] for batch in resumed] == whole.steps[STEPS + 1 : 2 * STEPS]


def test_accelerate_resumes_from_every_step():
    accelerator, _, loader = prepare(bucketed)
    saved = [accelerator.save_state(new_folder()) for _ in range(EPOCHS) for _ in loader]
    for done, path in enumerate(saved, 1):
        accelerator, _, loader = prepare(bucketed)
        accelerator.load_state(path)
        epochs = range(done // STEPS, EPOCHS)
        assert [[e, batch.tolist()] for e in epochs for batch in loader] == plain_run(bucketed)[
            done:
        ]

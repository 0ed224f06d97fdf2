"""A checkpoint from any step resumes exactly under Lightning, accelerate and torchdata.

Where that cannot be, the loader warns once.
"""

import contextlib
import dataclasses
import pickle
import warnings

import pytest
import torch

from shmring import RingLoader, StateError
from shmring._compat import accelerate as accelerate_compat
from shmring._compat import lightning as lightning_compat
from shmring.torch import DataLoader, adopt
from tests.torch.resuming import (
    DATA,
    EPOCHS,
    STEPS,
    Data,
    Inside,
    Reloaded,
    SizedStream,
    accelerate,
    fit,
    lightning,
    new_folder,
    plain_run,
    prepare,
    reshuffling,
    resumed_accelerate,
    sampled,
    sampled_with_state,
    shuffled,
    stateful,
    streamed,
    wrapped,
)

pytestmark = pytest.mark.frameworks

EVERY_HOOK = ("epoch_start", "step_start", "step_end", "validation_end", "epoch_end")
ENDS = ("step_end", "validation_end", "epoch_end")
skip_first_batches = accelerate.skip_first_batches


@contextlib.contextmanager
def runtime_warnings(*texts):
    """The block gives one for each text, and no other. The frameworks warn in other classes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert len(found) == len(texts), found
    assert all(text in message for text, message in zip(texts, found, strict=True)), found


@pytest.fixture(autouse=True)
def _own_folder_and_no_unexpected_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with runtime_warnings():
        yield


def case(name, make, **options):
    return pytest.param(make, options, id=name)


def combined():
    loaders = [shuffled(), shuffled(data=DATA[:4])]
    return lightning.pytorch.utilities.CombinedLoader(loaders, "max_size_cycle")


# `hooks` says where to save. `like` gives the steps that are expected, in a plain loop.
@pytest.mark.parametrize(
    ("make", "options"),
    [
        case("loader", lambda: shuffled(RingLoader, output="torch"), hooks=EVERY_HOOK),
        case("workers", lambda: shuffled(num_workers=1), hooks=("epoch_end",)),
        case("wrapped", wrapped, hooks=EVERY_HOOK),
        case("drop-in", lambda: wrapped(cls=DataLoader)),
        case("pickled", lambda: pickle.loads(pickle.dumps(wrapped()))),
        case("max_steps", shuffled, max_steps=EPOCHS * STEPS),
        case("wrapped max_steps", wrapped, max_steps=EPOCHS * STEPS),
        case("validation", shuffled, validate=True),
        case("wrapped validation", wrapped, validate=True, val_check_interval=1),
        case("sampler", sampled, like=sampled),
        case("sampler with state", sampled_with_state, like=sampled_with_state),
        case("reshuffling", lambda: wrapped(reshuffling), like=reshuffling),
        case("stream", streamed, hooks=EVERY_HOOK, like=streamed),
        case("stream validation", streamed, like=streamed, validate=True),
        case("sized stream", lambda: streamed(SizedStream), like=streamed),
        case("data module", lambda: Data(streamed), like=streamed),
        case("reloaded", Reloaded, reload_dataloaders_every_n_epochs=1),
        case("limited", shuffled, like=None, limit_train_batches=2),
        case("no seed", lambda: shuffled(seed=None), like=None),
        case("combined", combined, like=None),
        case("torchdata", stateful),
        case("torchdata stream", lambda: stateful(streamed), like=streamed),
    ],
)
def test_lightning_resumes_from_every_step(make, options):
    options = dict(options)
    hooks, like = options.pop("hooks", ENDS), options.pop("like", shuffled)
    whole = fit(make(), hooks, **options)
    assert whole.saved
    if like is not None:
        assert whole.steps == plain_run(like)
    for path, done in whole.saved:
        if done <= STEPS + 1:  # The first epoch, and the step after it.
            assert fit(make(), (), path, **options).steps == whole.steps[done:], path.name


@pytest.mark.parametrize("make", [shuffled, wrapped, streamed])
def test_lightning_resumes_from_a_resumed_run(make):
    whole = fit(make(), ("step_end",))
    resumed = fit(make(), ENDS, whole.saved[STEPS - 1][0])
    assert resumed.saved
    for path, done in resumed.saved[: STEPS + 1]:
        assert fit(make(), (), path).steps == whole.steps[STEPS + done :], path.name


@pytest.mark.parametrize("make", [shuffled, wrapped, streamed])
@pytest.mark.parametrize("done", [STEPS, STEPS + 1])
def test_lightning_goes_on_after_max_steps(make, done):
    whole, first = fit(make()).steps, fit(make(), max_steps=done)
    first.trainer.save_checkpoint(path := first.folder / "last.ckpt")
    found = fit(make(), (), path, max_epochs=-1, max_steps=len(whole)).steps
    assert [batch for _, batch in found] == [batch for _, batch in whole[done:]]


INEXACT = {
    "Pass seed": lambda: wrapped(lambda: shuffled(seed=None)),
    "starts afresh": lambda: wrapped(streamed),
    "inside another iterable": Inside,
    "has had no state loaded": lambda: shuffled(RingLoader, output="torch").forever(),
}


@pytest.mark.parametrize("warning", INEXACT)
def test_lightning_resume_that_cannot_be_exact_warns(warning):
    make = INEXACT[warning]
    path, _ = fit(make(), ("step_end",), max_steps=STEPS + 2).saved[STEPS]
    with runtime_warnings(warning):
        fit(make(), (), path, max_steps=STEPS + 2)


@pytest.fixture
def unknown_lightning(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "9.0.0")
    lightning_compat.library.cache_clear()
    yield
    lightning_compat.library.cache_clear()


@pytest.mark.parametrize("make", [shuffled, sampled, reshuffling])
def test_unknown_lightning_warns_and_still_resumes(make, unknown_lightning):
    with runtime_warnings("does not know lightning 9.0.0"):
        assert fit(make()).steps == fit(wrapped(make)).steps == plain_run(make)
        path, done = fit(make(), ("step_end",)).saved[STEPS]
        assert fit(make(), (), path).steps == plain_run(make)[done:]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        case("plain", shuffled),
        case("shard", shuffled, dispatch_batches=False),
        case("workers", lambda: shuffled(num_workers=1)),
        case("stream", streamed),
        case("sampler", sampled),
        case("sampler with state", sampled_with_state),
        case("reshuffling", reshuffling),
        case("set_epoch", shuffled, names_epoch=True),
        case("state and skip", shuffled, skips=True),
        case("stream state and skip", streamed, skips=True, dispatch_batches=False),
        case("torchdata", shuffled, use_stateful_dataloader=True),
        case("torchdata shard", streamed, use_stateful_dataloader=True, dispatch_batches=False),
    ],
)
def test_accelerate_resumes_from_every_step(make, options):
    options = dict(options)
    names_epoch, skips = options.pop("names_epoch", False), options.pop("skips", False)
    accelerator, _, loader = prepare(make, **options)
    whole, saved = [], []
    for epoch in range(EPOCHS):
        for batch in loader:
            whole.append([epoch, batch.tolist()])
            saved.append(accelerator.save_state(new_folder()))
    assert whole == plain_run(make)
    for done, path in enumerate(saved, 1):
        accelerator, _, loader = prepare(make, **options)
        accelerator.load_state(path)
        (first, step), found = divmod(done, STEPS), []
        for epoch in range(first, EPOCHS):
            if names_epoch:
                loader.set_epoch(epoch)
            active = skip_first_batches(loader, step) if skips and epoch == first else loader
            found += [[epoch, batch.tolist()] for batch in active]
        assert found == whole[done:], done


@pytest.mark.parametrize("make", [shuffled, sampled])
def test_changed_accelerate_warns_and_gives_the_same_batches(make, monkeypatch):
    library = dataclasses.replace(accelerate_compat.LIBRARY, private_names=["accelerate:removed"])
    monkeypatch.setattr(accelerate_compat, "LIBRARY", library)
    with runtime_warnings("does not know accelerate"):
        _, _, loader = prepare(make)
        found = [[epoch, batch.tolist()] for epoch in range(EPOCHS) for batch in loader]
    assert found == plain_run(make)


@pytest.mark.parametrize("done", range(EPOCHS * STEPS))
def test_accelerate_resumes_by_skipping_without_a_state(done):
    _, _, loader = prepare(shuffled)
    (first, step), found = divmod(done, STEPS), []
    loader.set_epoch(first)
    for epoch in range(first, EPOCHS):
        active = skip_first_batches(loader, step) if epoch == first else loader
        found += [[epoch, batch.tolist()] for batch in active]
    assert found == plain_run(shuffled)[done:]


def test_accelerate_refuses_to_skip_beyond_a_loaded_state():
    with pytest.raises(StateError, match="Leave skip_first_batches out"):
        list(skip_first_batches(resumed_accelerate(1), 2))


def test_accelerate_refuses_an_epoch_with_no_batches_left():
    with pytest.raises(StateError, match=r"set_epoch\(1\)"):
        list(resumed_accelerate(STEPS))


def test_accelerate_warns_of_an_epoch_that_has_ended():
    loader = resumed_accelerate(STEPS + 1)
    with runtime_warnings("will be run twice"):
        loader.set_epoch(0)
        list(loader)


def test_accelerate_warns_of_a_checkpoint_without_the_dataset():
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(wrapped())
    with runtime_warnings("had no state for this dataset"):
        accelerator.load_state(accelerator.save_state(new_folder()))
        list(loader)


def test_accelerate_warns_that_it_reads_one_shard():
    with runtime_warnings("other ranks are never used"):
        list(prepare(lambda: shuffled(rank=0, world_size=2))[2])


def test_accelerate_warns_of_skipping_in_an_unknown_epoch():
    with runtime_warnings("call set_epoch first"):
        list(skip_first_batches(prepare(shuffled)[2], 1))


def test_accelerate_warns_that_prepare_drops_the_transform():
    with runtime_warnings("without its device and device_transform"):
        accelerate.Accelerator(cpu=True).prepare(DataLoader(range(4), device_transform=torch.neg))


def test_accelerate_warns_that_skipping_drops_the_transform_and_the_cure_works():
    loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(DATA, 2))
    loader = adopt(loader, device_transform=torch.neg)
    with runtime_warnings("skip first, and adopt afterwards"):
        rest = adopt(skip_first_batches(loader, 1), device_transform=torch.neg)
    assert [batch.tolist() for batch in rest] == [batch.tolist() for batch in loader][1:]


@pytest.mark.parametrize("make", [shuffled, streamed])
def test_torchdata_resumes_from_every_step(make):
    loader, whole, saved = stateful(make), [], []
    for epoch in range(EPOCHS):
        for batch in loader:
            whole.append([epoch, batch.tolist()])
            saved.append((loader.state_dict(), epoch, len(whole)))
        saved.append((loader.state_dict(), epoch + 1, len(whole)))
    assert whole == plain_run(make)
    for state, first, done in saved:
        loader = stateful(make)
        loader.load_state_dict(state)
        found = [[epoch, batch.tolist()] for epoch in range(first, EPOCHS) for batch in loader]
        assert found == whole[done:], (first, done)

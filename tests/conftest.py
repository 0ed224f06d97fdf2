import multiprocessing.forkserver
import os
import signal
import types
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cloudpickle
import pytest

from shmring._os.processes import start_method

pytest.register_assert_rewrite("tests.torch.helpers")

# No library may report to its makers, or look for an update.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", NO_ALBUMENTATIONS_UPDATE="1")


def pytest_ignore_collect(collection_path, config):
    """With `-m NAME`, import only the files that use that marker, and so only their frameworks."""
    marker = config.option.markexpr
    if not marker.isidentifier():
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    wanted = f"pytest.mark.{marker}".encode()
    return None if any(wanted in file.read_bytes() for file in files) else True


def pytest_collection_finish(session):
    """The fork server imports a user's script once for all workers. Here it imports the tests."""
    modules = sorted({item.module.__name__ for item in session.items})
    multiprocessing.set_forkserver_preload(modules)
    # Started now, so that it has no test's environment and belongs to no test's children.
    if modules and start_method(None) == "forkserver":
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def samples():
    folder = os.environ.get("SHMRING_SAMPLES")
    if not folder:
        pytest.skip("SHMRING_SAMPLES does not name a folder of sample files")
    return Path(folder)


@pytest.fixture
def forked_workers():
    """For a test whose workers must inherit its monkeypatches, or an object that has no pickle."""
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture
def picklable_locals(monkeypatch):
    """Lets torch's own loader send a test's lambdas and local classes, as shmring's does."""

    def reduce_local(pickler, value):
        if isinstance(value, type | types.FunctionType) and "<" in value.__qualname__:
            return cloudpickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    monkeypatch.setattr(ForkingPickler, "reducer_override", reduce_local, raising=False)


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, before)

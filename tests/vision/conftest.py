import os

import pytest

from shmring.vision._decode import extension
from shmring.vision._decode.reading import ImageFile
from tests.vision.pictures import paint_detection_set, photograph, save

# Otherwise importing Albumentations asks a server for its newest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = os.environ["ALBUMENTATIONS_NO_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Twelve JPEGs of different sizes, in three class folders."""
    root = tmp_path_factory.mktemp("classes")
    for index in range(12):
        image = photograph(90 + 7 * index, 160 - 5 * index, seed=index)
        save(root / ("cat", "dog", "eel")[index // 4] / f"{index:02}.jpg", image)
    return root


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """A YOLO folder whose every box is a rectangle painted in its class's channel."""
    return paint_detection_set(tmp_path_factory.mktemp("painted"))


@pytest.fixture(params=["native", "opencv"])
def decoder(request, monkeypatch):
    """Runs a test with the C extension, and as where it could not be built."""
    if request.param == "native" and not extension.in_use:
        pytest.skip(extension.describe())
    monkeypatch.setattr(extension, "in_use", request.param == "native")


@pytest.fixture
def decodes(monkeypatch):
    """The scale of each decode."""
    calls, window = [], ImageFile.window

    def noting(file, rectangle, shrink=1):
        calls.append(shrink)
        return window(file, rectangle, shrink)

    monkeypatch.setattr(ImageFile, "window", noting)
    return calls

"""Normalize as a loader's `device_transform` gives on the device what it gives on the host."""

import numpy as np
import pytest

from shmring import RingLoader
from tests.output.simulator import to_host

pytestmark = [pytest.mark.rest, pytest.mark.timeout(40)]

# The options, and how far the two results may differ. Values are under 4.
CASES = {
    "imagenet": ({}, 1e-5),
    "per image": ({"per_image": True}, 1e-4),
    "float16": ({"dtype": "float16"}, 2**-8),
    "channels last": ({"channels_last": True}, 1e-5),
    "float64": ({"dtype": "float64"}, 1e-12),
}


@pytest.mark.parametrize("case", CASES)
def test_device_and_host_agree_while_the_consumer_lags(backend, case, real, delay):
    vision = pytest.importorskip("shmring.vision")
    options, tolerance = CASES[case]
    side = 224 if real else 16
    images = np.random.default_rng(0).integers(0, 256, (32, side, side + 3, 3), np.uint8)
    images[5] = 0  # It has no deviation to divide by.

    results, normalize = [], vision.Normalize(**options)
    with RingLoader(
        images, 4, num_workers=1, output=backend, device="cuda", device_transform=normalize
    ) as loader:
        for batch in loader:
            delay(backend, 0.01)
            results.append(batch + 0)
    found = np.concatenate([to_host(result) for result in results])
    wanted = vision.Normalize(**options)(images)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


def test_mixed_batches_on_the_device_are_those_on_the_host():
    vision = pytest.importorskip("shmring.vision")
    images = np.random.default_rng(0).integers(0, 256, (32, 16, 19, 3), np.uint8)
    samples, results = list(zip(images, np.arange(32) % 5, strict=True)), []
    for device in ("cuda", "cpu"):
        steps = [vision.Normalize(channels_last=True), vision.MixBatch(5)]
        options = {"seed": 0, "num_workers": 1, "device": device, "device_transform": steps}
        with RingLoader(samples, 4, **options) as loader:
            results.append([to_host(field) for batch in loader for field in batch])
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)

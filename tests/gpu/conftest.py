"""Each test here is marked `gpu`. It runs on a real GPU, or at toy size over the stand-in.

With neither it is skipped. Only a real GPU's findings are reported.
"""

import pytest

from tests.gpu.fixtures import backend, delay, real

__all__ = ["backend", "delay", "real"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)


@pytest.fixture
def width(real):
    """Of an int32 row. On a GPU, well above what the driver copies at the call."""
    return 1 << 19 if real else 5000


@pytest.fixture
def report(real, record_property):
    """`report(name, value)` puts a finding in the summary of `make gpu`, if it is a real GPU's."""
    return record_property if real else lambda name, value: None

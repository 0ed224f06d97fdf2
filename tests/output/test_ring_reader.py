"""What a Ring's reader page-locks, and what becomes of an item that the device refuses."""

import pytest
import torch

from shmring import DeviceError, Ring
from shmring._output.torch_backend import TorchBackend
from tests.broadcast.support import put
from tests.output.simulator import BACKENDS, to_host

pytestmark = pytest.mark.rest


def next_number(reader):
    found = {name: to_host(array) for name, array in reader.read(0).items()}
    assert (found["data"] == found["number"]).all()
    return int(found["number"])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("slots", "pinning", "page_locked"),
    [(3, "auto", 4), (3, "stage", 0), (33, "auto", 0), (33, "register", 34)],
)
def test_only_a_small_ring_is_page_locked_unasked(cuda, backend, slots, pinning, page_locked):
    with (
        Ring(slots=slots) as ring,
        ring.reader(output=backend, device=0, pinning=pinning) as reader,
    ):
        for number in range(2 * slots):
            put(ring, number)
            assert next_number(reader) == number
    assert (cuda.registrations, cuda.pageable_copies) == (page_locked, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_item_whose_slot_cannot_be_page_locked_stays(cuda, backend):
    cuda.refusals = lambda count: count == 2
    with Ring() as ring, ring.reader(output=backend, device=0, pinning="register") as reader:
        for number in range(4):
            put(ring, number)
        assert next_number(reader) == 0
        with pytest.raises(DeviceError, match="refused to page-lock"):
            reader.read(0)
        assert [next_number(reader) for _ in range(3)] == [1, 2, 3] and reader.dropped == 0


def test_an_item_that_finds_the_device_full_stays(cuda, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")  # The stand-in cannot fill up.

    with Ring() as ring, ring.reader(device=0) as reader:
        put(ring, 0), put(ring, 1)
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(TorchBackend, "empty", refuse)
            reader.read(0)
        assert [next_number(reader) for _ in range(2)] == [0, 1] and reader.dropped == 0

"""A ring's items take the loader's way to the GPU."""

import numpy as np
import pytest

from shmring import Ring
from tests.output.scenarios import assert_medley, medley
from tests.output.simulator import to_host

pytestmark = [pytest.mark.rest, pytest.mark.timeout(40)]


@pytest.mark.parametrize("latest", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_no_slot_is_rewritten_under_a_copy(backend, width, delay, overwrite, latest):
    results = []
    with (
        Ring(slots=3, overwrite=overwrite) as ring,
        ring.reader(latest, output=backend, device="cuda", device_transform=plus_one) as reader,
    ):
        count = 0
        for _ in range(12):
            for _ in range(5 if overwrite else 3 if latest or not count else 1):
                ring.put((np.full(width, count, np.int32), count), timeout=0)
                count += 1
            array, number = reader.read()
            delay(backend, 0.005)
            results.append((array + 0, number))
            assert number == count - 1 or not latest
        assert results[-1][1] + 1 == len(results) + reader.dropped
    for array, number in results:
        assert (to_host(array) == number + 1).all()


def plus_one(item):
    return item[0] + 1, item[1]


def test_every_kind_of_leaf_arrives(backend):
    with Ring() as ring, ring.reader(output=backend, device="cuda") as reader:
        ring.put(medley())
        ring.finish()
        (item,) = reader
        assert_medley(item, backend)

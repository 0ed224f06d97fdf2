"""Checks every value that `output="jax"` delivers, while the steps run late.

`python tests/gpu/with_jax.py PLATFORM WIDTH`. JAX's threads must not meet other tests' forks.
"""

import sys

import jax
import numpy as np

from shmring import Ring, RingLoader

PLATFORM, WIDTH = sys.argv[1], int(sys.argv[2])
LENGTH, BATCH_SIZE = 160, 4


class Rows:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return np.full(WIDTH, index, np.int32)


@jax.jit
def late_step(rows):
    """Each row's least and greatest value, after work that takes a GPU some milliseconds."""
    busy = jax.lax.fori_loop(0, WIDTH // 2000, lambda _, x: x[::-1] + 1, rows)
    return jax.numpy.stack([rows.min(1), rows.max(1)], 1), busy


def check(batches):
    results = []
    for batch in batches:
        assert batch.devices() == {jax.devices(PLATFORM)[0]}
        results.append(late_step(batch)[0])
    assert np.concatenate(results).tolist() == [[index, index] for index in range(LENGTH)]


def through_a_ring():
    with Ring() as ring:
        reader = ring.reader(output="jax", device=PLATFORM)
        for first in range(0, LENGTH, BATCH_SIZE):
            ring.put(np.stack([Rows()[first + row] for row in range(BATCH_SIZE)]))
            yield reader.read()


if __name__ == "__main__":
    # The first loader's workers start before JAX runs, and the second's are spawned.
    for _ in range(2):
        with RingLoader(Rows(), BATCH_SIZE, num_workers=2, output="jax", device=PLATFORM) as loader:
            check(loader)
            check(list(loader))
    check(through_a_ring())
    print("passed")

"""test_jax.py runs this in a process of its own, since JAX's threads must not meet others' forks.

Like a user's script, it has no guard against being imported again.
"""

import functools
import multiprocessing
import os
import threading
import warnings

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shmring import BatchError, DeviceError, Field, Pipeline, Ring, RingLoader

warnings.simplefilter("error")
print("imported", flush=True)
WIDTH = 20_000


class Rows:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"x": np.full(WIDTH, index, np.float32), "n": index, "name": "a", "pid": os.getpid()}


def check(batches):
    assert [n for batch in batches for n in batch["n"].tolist()] == list(range(48))
    for batch in batches:
        assert isinstance(batch["x"], jax.Array) and batch["n"].dtype == np.int32
        assert (np.asarray(batch["x"]) == np.asarray(batch["n"])[:, None]).all()
        assert batch["name"] == ["a"] * 4


@functools.cache
def cached_sum(*rows):
    return sum(rows)


def is_forked(pid):
    with open(f"/proc/{pid}/cmdline") as theirs, open("/proc/self/cmdline") as ours:
        return theirs.read() == ours.read()


def through_a_ring(item, **options):
    with Ring() as ring:
        ring.put(item)
        return ring.reader(output="jax", **options).read()


# Before JAX's first array, workers may be forked. Batches that are held never change.
with RingLoader(
    Rows(), 4, num_workers=2, output="jax", device="cpu:1", start_method="fork"
) as loader:
    check(held := list(loader))
    check(list(loader)), check(held)
    assert held[0]["x"].devices() == {jax.devices()[1]} and is_forked(int(held[0]["pid"][0]))

# Now they are spawned, replacements too.
sharding = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
with RingLoader(Rows(), 4, num_workers=1, output="jax", device=sharding) as loader:
    check(batches := list(loader))
    assert batches[0]["x"].sharding == sharding and not is_forked(int(batches[0]["pid"][0]))
    os.kill(int(batches[0]["pid"][0]), 9)
    with pytest.warns(RuntimeWarning, match="takes over"):
        check(list(loader))

# A step that runs late, or is given its batch for good, still sees that batch. No slot leaks.
late = jax.jit(lambda x: x + (jax.numpy.ones((300, 300)) ** x[0, 0]).sum() * 0, donate_argnums=0)
with RingLoader(Rows(), 4, num_workers=1, prefetch=2, output="jax") as loader:
    check([{**batch, "x": late(batch["x"])} for batch in loader])
    for _ in range(5):
        for batch in loader:
            batch["x"].sum().block_until_ready()
    assert loader.stats().ring_slots < 12


def preprocess(item, out):
    out[0] = item


with Pipeline(preprocess, lambda b: b[0], spec=[Field((), "int64")], num_workers=1) as pipeline:
    assert list(pipeline.map(range(5))) == list(range(5))

# Where fork is the default, what cannot be spawned is forked, and says so.
multiprocessing.set_start_method("fork", force=True)
lock = threading.Lock()
for collate in (lambda rows: lock and sum(rows)), (lambda rows: cached_sum(*rows)):
    with (
        pytest.warns(RuntimeWarning) as caught,
        RingLoader(range(4), 4, num_workers=1, collate_fn=collate) as loader,
    ):
        assert list(loader) == [6]
    assert "has to be forked" in str(caught[0].message)

# Nothing is narrowed in silence.
with pytest.raises(BatchError, match="beyond JAX's int32"):
    through_a_ring(np.array([2**40]))
with pytest.warns(UserWarning, match="rounded to JAX's float32"):
    assert through_a_ring(np.array([0.1])).dtype == np.float32
assert through_a_ring(np.array([0.5, 2], ">f8"), device_transform=jax.numpy.sum) == 2.5
with jax.enable_x64():
    assert through_a_ring(np.array([2**40])).tolist() == [2**40]
with pytest.raises(DeviceError, match="no device 'cpu:7'"):
    through_a_ring(np.ones(1), device="cpu:7")
with pytest.raises(TypeError, match='output="jax"'):
    RingLoader(Rows(), device=jax.devices()[0])

# Each dtype of ml_dtypes becomes JAX's, unless JAX lacks it and a warning says so.
for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4"):
    found = through_a_ring(wanted := np.array([[1, 2], [3, 4]], getattr(ml_dtypes, name)).T)
    assert isinstance(found, jax.Array) and found.dtype == wanted.dtype
    assert found.tolist() == [[1, 3], [2, 4]]
with pytest.warns(RuntimeWarning, match="complex32 field stays a numpy array"):
    assert through_a_ring(np.ones(2, ml_dtypes.complex32)).tolist() == [1, 1]

import torch  # noqa: E402  (Last, or every worker would import it.)

assert through_a_ring(torch.ones(3, 2).bfloat16().T).dtype == jax.numpy.bfloat16
print("passed")

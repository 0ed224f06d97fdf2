"""The record and token files of the benchmarks. They are written once, into `.bench_cache/`."""

import functools
import importlib.util
import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np

from shmring._cli.benchmark.model import Unavailable

CACHE = Path(__file__).resolve().parents[1] / ".bench_cache"
SHARDS, EACH, SAMPLE_BYTES = 8, 512, 100_000
TOKENS = 64 << 20


def require(package):
    """For packages that the runner must not import, since they clash with those of other trials."""
    if importlib.util.find_spec(package) is None:
        raise Unavailable(f"{package} is not installed")


def written_once(write):
    """`write(folder)` becomes a function that returns the finished folder."""

    @functools.wraps(write)
    def folder():
        os.environ["XDG_CACHE_HOME"] = str(CACHE)  # Indexes stay out of the user's own cache.
        done, unfinished = CACHE / write.__name__, CACHE / "unfinished"
        if not done.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            # In a process of its own, since TensorFlow cannot be imported after `tfrecord`.
            writer = multiprocessing.get_context("fork").Process(target=write, args=(unfinished,))
            writer.start()
            writer.join()
            if writer.exitcode:
                raise Unavailable(f"its files could not be written into {unfinished}")
            unfinished.rename(done)
        return done

    return folder


@functools.cache
def noise():
    return np.random.default_rng(0).bytes(SAMPLE_BYTES + SHARDS * EACH)


def payload(number):
    return noise()[number : number + SAMPLE_BYTES]


def numbers_in(shard):
    return range(shard * EACH, (shard + 1) * EACH)


@written_once
def tars(folder):
    import webdataset

    for shard in range(SHARDS):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number in numbers_in(shard):
                writer.write({"__key__": f"{number:06}", "jpg": payload(number), "cls": number})


@written_once
def tfrecords(folder):
    import tfrecord

    for shard in range(SHARDS):
        writer = tfrecord.TFRecordWriter(str(folder / f"{shard}.tfrecord"))
        for number in numbers_in(shard):
            writer.write({"jpg": (payload(number), "byte"), "cls": (number, "int")})
        writer.close()


@written_once
def tokens(folder):
    """Each token is the one before plus 1, so any window can be checked by itself."""
    np.tile(np.arange(1 << 16).astype(np.uint16), TOKENS >> 16).tofile(folder / "train.bin")


@written_once
def ten_million(folder):
    """A thousand links to one indexed shard of ten thousand samples, with two files each."""
    import webdataset

    from shmring.data import TarShards
    from shmring.data._storage import index
    from shmring.data._storage.files import LocalFile

    paths = [str(folder / f"{number:03}.tar") for number in range(1000)]
    with webdataset.TarWriter(paths[0]) as writer:
        for number in range(10_000):
            writer.write({"__key__": f"{number:06}", "txt": "some text", "cls": number})
    for path in paths[1:]:
        os.link(paths[0], path)
    index.build_beside(LocalFile(paths[0]), TarShards._format)
    for path in paths[1:]:
        shutil.copy(index.path_beside(paths[0]), index.path_beside(path))

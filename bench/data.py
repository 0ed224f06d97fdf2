"""The rows of `shmring.data`. Peers have orders of their own, so samples are checked by content."""

import itertools
from dataclasses import replace
from functools import partial

import data_files
import numpy as np
from file_server import serving
from targets import Target, Workload

from shmring import data
from shmring._cli.benchmark.contenders import SHMRING, TORCH, ring_batches, torch_batches
from shmring._cli.benchmark.model import Contender, WrongData

BATCH, BUFFER, WINDOW = 64, 1024, 2049
REPEATS = 32  # The files are listed this often, so that no epoch ends within a trial.
SHUFFLE = data.BlockShuffle(BUFFER // 16, 16)
LATENCY = 0.02


def check_payloads(job, batch, number):
    images, labels = batch
    for image, label in zip(images, labels, strict=True):
        if image != data_files.payload(int(label)):
            raise WrongData(f"Batch {number} has the wrong bytes for sample {label}.")
    if len(labels) != BATCH:
        raise WrongData(f"Batch {number} has {len(labels)} samples.")


def pair(sample):
    return sample["jpg"], sample["cls"]


def first_of_each(features):
    return features["jpg"][0], features["cls"][0]


def tar_names(place):
    return [f"{place}/{shard}.tar" for shard in range(data_files.SHARDS)]


def ring_shards(job, place=None, shuffle=SHUFFLE):
    shards = data.TarShards(tar_names(place or job.dataset) * REPEATS, pair)
    return ring_batches(replace(job, dataset=shards), shuffle=shuffle)


def webdataset_shards(job, place=None, shuffle=True):
    import torch
    import webdataset

    names = tar_names(place or job.dataset) * REPEATS
    dataset = webdataset.WebDataset(names, shardshuffle=100 if shuffle else False)
    dataset = dataset.shuffle(BUFFER if shuffle else 0).to_tuple("jpg", "cls").batched(BATCH)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=job.workers)
    yield from itertools.chain.from_iterable(itertools.repeat(loader))


def served(batches, job, **options):
    with serving(job.dataset, LATENCY) as url:
        yield from batches(job, url, **options)


def record_names(job):
    return sorted(map(str, job.dataset.glob("*.tfrecord")))


def ring_records(job):
    records = data.TFRecords(record_names(job) * REPEATS, first_of_each)
    return ring_batches(replace(job, dataset=records), shuffle=SHUFFLE)


def tfrecord_records(job):
    data_files.require("tfrecord")
    import torch
    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import MultiTFRecordDataset

    for name in record_names(job):  # Without its own indexes, every worker reads every record.
        create_index(name, f"{name}.index")
    dataset = MultiTFRecordDataset(
        f"{job.dataset}/{{}}.tfrecord",
        f"{job.dataset}/{{}}.tfrecord.index",
        {str(shard): 1 for shard in range(data_files.SHARDS)},
        {"jpg": "byte", "cls": "int"},
        shuffle_queue_size=BUFFER,
        transform=lambda features: (bytes(features["jpg"]), int(features["cls"][0])),
    )
    yield from torch.utils.data.DataLoader(dataset, BATCH, num_workers=job.workers)


def tensorflow_records(job):
    data_files.require("tensorflow")
    import tensorflow as tf

    kinds = {"jpg": tf.string, "cls": tf.int64}
    features = {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}
    records = tf.data.TFRecordDataset(record_names(job), num_parallel_reads=job.workers)
    batches = records.repeat().shuffle(BUFFER).batch(BATCH)
    batches = batches.map(lambda b: pair(tf.io.parse_example(b, features)), tf.data.AUTOTUNE)
    yield from batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


class MemmapWindows:
    def __init__(self):
        self.tokens = np.memmap(data_files.tokens() / "train.bin", np.uint16, "r")

    def __len__(self):
        return len(self.tokens) // WINDOW

    def __getitem__(self, index):
        return self.tokens[index * WINDOW : (index + 1) * WINDOW].astype(np.int64)


def check_windows(job, batch, number):
    batch = np.asarray(batch)
    consecutive = (batch == (batch[:, :1] + np.arange(WINDOW)) % (1 << 16)).all()
    if batch.shape != (job.batch_size, WINDOW) or batch.dtype != np.int64 or not consecutive:
        raise WrongData(f"Batch {number} does not hold windows of the file.")


def token_windows(batch_size):
    return Workload(
        f"windows-{batch_size}",
        f"shmring.data: {batch_size} windows of 2,049 tokens from a file",
        lambda: data.Tokens(data_files.tokens(), WINDOW, "uint16"),
        batch_size,
        (
            replace(SHMRING, batches=partial(ring_batches, shuffle=True)),
            replace(TORCH, batches=partial(torch_batches, shuffle=True), dataset=MemmapWindows),
        ),
        check_windows,
        targets=(Target("shmring", 20, "torch"),),
        chart=False,
        note="Shuffled, from uint16 to int64. `torch` slices a `np.memmap`.",
    )


def ours(name, batches, setup):
    return Contender(name, batches, "ours", setup=setup)


WEBDATASET = Contender(
    "webdataset",
    webdataset_shards,
    requires=("webdataset", "torch"),
    setup=f"In torch's `DataLoader`, batched in the workers, with a shuffle buffer of {BUFFER}.",
)
SHUFFLED = f"`RingLoader` with `BlockShuffle({SHUFFLE.block}, {SHUFFLE.window})`."
COMMON = {"batch_size": BATCH, "check": check_payloads, "chart": False, "duration": 1.5}

WORKLOADS = [
    Workload(
        "tars",
        "shmring.data: 100 KB samples from tars, not decoded",
        data_files.tars,
        contenders=(ours("shmring", ring_shards, SHUFFLED), WEBDATASET),
        targets=(Target("shmring", 5, "webdataset"),),
        requires=("webdataset",),
        warm_batches=40,
        note="Batches of 64 from 410 MB of shards in the page cache.",
        **COMMON,
    ),
    Workload(
        "tfrecords",
        "shmring.data: the same from TFRecords",
        data_files.tfrecords,
        contenders=(
            ours("shmring", ring_records, SHUFFLED),
            Contender(
                "tfrecord",
                tfrecord_records,
                requires=("torch",),
                setup="`MultiTFRecordDataset` with indexes and a shuffle queue, in torch's "
                "`DataLoader`. It checks no checksum.",
            ),
            Contender(
                "tf.data",
                tensorflow_records,
                setup="Parallel reads, a shuffle buffer, batched parsing and autotuned prefetch, "
                "as numpy.",
            ),
        ),
        targets=(Target("shmring", 3, "tfrecord"), Target("shmring", 1, "tf.data")),
        warm_batches=40,
        **COMMON,
    ),
    Workload(
        "urls",
        "shmring.data: tars from a server with 20 ms of latency, in order",
        data_files.tars,
        contenders=(
            ours("shmring", partial(served, ring_shards, shuffle=False), "Not shuffled."),
            replace(
                WEBDATASET,
                batches=partial(served, webdataset_shards, shuffle=False),
                setup="Not shuffled. It reads each shard through curl, in one request.",
            ),
        ),
        targets=(Target("shmring", 1, "webdataset"),),
        requires=("webdataset", "fsspec", "aiohttp"),
        note="The server is a Python process on the same CPUs.",
        **COMMON,
    ),
    Workload(
        "urls-shuffled",
        "shmring.data: the same, shuffled",
        data_files.tars,
        contenders=(
            ours("shmring", partial(served, ring_shards), SHUFFLED),
            replace(WEBDATASET, batches=partial(served, webdataset_shards)),
        ),
        targets=(Target("shmring", 1, "webdataset"),),
        requires=("webdataset", "fsspec", "aiohttp"),
        **COMMON,
    ),
    token_windows(8),
    token_windows(64),
]

"""The main job: images in tar shards on S3, through a killed worker and a resume."""

import io
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from shmring import RingLoader, data, vision
from tests.data.writers import write_tar
from tests.support import worker_pids

pytestmark = pytest.mark.servers

SHARDS, BATCH = 5, 8


def jpegs():
    """Those of the ImageNet samples, or else made-up ones of many sizes."""
    if samples := os.environ.get("SHMRING_SAMPLES"):
        return [path.read_bytes() for path in sorted(Path(samples, "imagenet").glob("*/*"))]
    image, rng, files = pytest.importorskip("PIL.Image"), np.random.default_rng(0), []
    for _ in range(125):
        pixels = rng.integers(256, size=(*rng.integers(60, 200, size=2), 3), dtype=np.uint8)
        image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG")
        files.append(stream.getvalue())
    return files


def loader_of(shards, **options):
    steps = [vision.RandomResizedCrop(224), vision.HorizontalFlip()]
    images = vision.Images(shards, steps, image="jpg", label="cls")
    return RingLoader(images, BATCH, shuffle=data.BlockShuffle(4), seed=0, **options)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_broken_run_from_s3_equals_an_unbroken_local_one(tmp_path, moto, bucket, start_method):
    numbered = list(enumerate(jpegs()))
    for shard in range(SHARDS):
        files = [
            (f"{number:03}.{suffix}", content)
            for number, jpeg in numbered[shard::SHARDS]
            for suffix, content in (("cls", b"%d" % number), ("jpg", jpeg))
        ]
        write_tar(tmp_path / f"train-{shard}.tar", files)
    bucket.upload(tmp_path)
    with loader_of(data.TarShards(tmp_path), num_workers=0) as loader:
        first_epoch, second_epoch = list(loader), list(loader)

    def from_s3():
        shards = data.TarShards(bucket.url + "/train-*.tar", storage_options=moto)
        # With more batches in flight, the rest of the epoch could be ready before the kill.
        return loader_of(shards, num_workers=2, prefetch=4, start_method=start_method)

    with from_s3() as loader:
        batches = iter(loader)
        found = [next(batches)]
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            os.kill(worker_pids(loader)[0], signal.SIGKILL)
            found += [next(batches) for _ in range(11)]
        assert loader.stats().restarts == 1
        state = json.dumps(loader.state_dict())
    with from_s3() as loader:
        loader.load_state_dict(json.loads(state))
        found += [*loader, *loader]

    labels = np.concatenate([labels for _, labels in found[: len(first_epoch)]])
    assert sorted(labels) == list(range(len(numbered)))
    for ours, wanted in zip(found, first_epoch + second_epoch, strict=True):
        assert np.array_equal(ours[0], wanted[0]) and np.array_equal(ours[1], wanted[1])

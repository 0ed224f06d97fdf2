"""Shards as other people's code writes them."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest


def payload(number, size=700):
    return np.random.default_rng(number).bytes(size + number % 7)


def sample(number, size=700):
    return {"__key__": f"{number:05}", "cls": str(number).encode(), "jpg": payload(number, size)}


def write_webdataset(path, numbers, size=700):
    with pytest.importorskip("webdataset").TarWriter(str(path)) as writer:
        for number in numbers:
            writer.write(sample(number, size))
    return path


def write_tar(path, files, format=tarfile.PAX_FORMAT):
    """`files` are pairs of name and content."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, content in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_shards(folder, shards=3, each=5, size=700):
    for shard in range(shards):
        samples = [sample(number, size) for number in range(shard * each, (shard + 1) * each)]
        files = [(f"{s['__key__']}.{kind}", s[kind]) for s in samples for kind in ("cls", "jpg")]
        write_tar(folder / f"train-{shard:03}.tar", files)
    return [sample(number, size) for number in range(shards * each)]


def write_tfrecord(path, numbers):
    writer = pytest.importorskip("tfrecord").TFRecordWriter(str(path))
    for number in numbers:
        writer.write(
            {
                "image": (payload(number), "byte"),
                "label": (number, "int"),
                "extremes": ([-(2**63), -1, 2**63 - 1], "int"),
                "weights": ([0.5, number], "float"),
            }
        )
    writer.close()
    return path


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x55
    path.write_bytes(data)


def write_tables():
    """Into the current folder, the files that docs/tables.md reads."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = [list(range(n % 7 + 1)) for n in range(5000)]
    columns = {"price": [0.5] * 5000, "clicked": [1] * 5000, "input_ids": ids}
    pq.write_table(pa.table(columns), "train-0.parquet", row_group_size=1000)
    Path("sft-0.jsonl").write_text('{"text": "one line"}\n' * 40)
    for file in Path(__file__).parent.glob("formats/by_tools/megatron/narrow/*"):
        shutil.copy(file, f"web_{file.name}")


def write_partitions(folder):
    """A Parquet table in Hive's folders. Returns its rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"n": n, "city": city} for n, city in enumerate(["Bonn", "Bonn", "São Paulo"])]
    pq.write_to_dataset(pa.Table.from_pylist(rows), folder, ["city"])
    return rows

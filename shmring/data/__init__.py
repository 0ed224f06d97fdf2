"""Indexed datasets over files, and their batching. See docs/data.md and docs/tables.md."""

from shmring._loader.block_shuffle import BlockShuffle
from shmring.data._buckets import Buckets
from shmring.data._formats.documents import Documents
from shmring.data._formats.json_lines import JsonLines
from shmring.data._formats.parquet import Parquet
from shmring.data._formats.tar import TarShards
from shmring.data._formats.tfrecords import TFRecords
from shmring.data._formats.tokens import Tokens
from shmring.data._mix import Mix
from shmring.data._packed import Packed
from shmring.data._pad import pad

__all__ = [
    "BlockShuffle",
    "Buckets",
    "Documents",
    "JsonLines",
    "Mix",
    "Packed",
    "Parquet",
    "TFRecords",
    "TarShards",
    "Tokens",
    "pad",
]

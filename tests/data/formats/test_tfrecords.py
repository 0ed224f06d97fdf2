import os
import random
import struct

import numpy as np
import pytest
import torch

from shmring import RingLoader, ShmringError
from shmring.data import TFRecords
from tests.data.formats.write_by_tools import FOLDER, RECORDS
from tests.data.writers import flip_byte, payload, write_tfrecord

pytestmark = pytest.mark.rest

tfrecord = pytest.importorskip("tfrecord")
masked_crc = tfrecord.TFRecordWriter.masked_crc


def framed(*records):
    lengths = [struct.pack("<Q", len(record)) for record in records]
    pairs = zip(lengths, records, strict=True)
    return b"".join(size + masked_crc(size) + data + masked_crc(data) for size, data in pairs)


@pytest.fixture
def path(tmp_path):
    return write_tfrecord(tmp_path / "train-00000-of-00001", range(6))


def test_features_are_those_that_the_tfrecord_package_wrote(path):
    records = TFRecords(path.parent)
    assert len(records) == 6
    for number, features in enumerate(records):
        assert list(features) == ["extremes", "image", "label", "weights"]
        assert features["image"] == [payload(number)]
        assert features["extremes"].tolist() == [-(2**63), -1, 2**63 - 1]
        assert (features["label"].dtype, features["label"].tolist()) == (np.int64, [number])
        assert features["weights"].dtype == np.float32
        assert features["weights"].tolist() == [0.5, number]


def test_features_are_those_that_tensorflow_wrote():
    records = TFRecords(FOLDER / "tensorflow" / "plain")
    assert [{name: list(value) for name, value in record.items()} for record in records] == [
        {"label": [number, -1], "text": [b"record %d" % number], "weight": [number / 2]}
        for number in range(RECORDS)
    ]


def test_raw_records_are_the_packages_own(path):
    wanted = [bytes(record) for record in tfrecord.reader.tfrecord_iterator(str(path))]
    assert list(TFRecords(path, raw=True)) == wanted
    assert list(TFRecords(path, len, raw=True)) == list(map(len, wanted))


def test_both_loaders_collate_the_features(path):
    with RingLoader(TFRecords(path), 6, num_workers=1) as loader:
        (ours,) = loader
    (theirs,) = torch.utils.data.DataLoader(TFRecords(path), 6, num_workers=1)
    for batch in (ours, theirs):
        assert batch["label"].tolist() == [[number] for number in range(6)]
        assert list(batch["image"][0]) == [payload(number) for number in range(6)]


def test_a_failed_checksum_names_the_record_and_can_be_skipped(path):
    second = 16 + len(TFRecords(path, raw=True)[0])
    flip_byte(path, second + 100)
    records = TFRecords(path, decode=lambda features: features["label"][0])
    with pytest.raises(ShmringError, match=f"of-00001, offset {second}: .* fails its checksum"):
        records[1]
    with RingLoader(records, 6, num_workers=1, on_error="skip") as loader:
        assert [batch.tolist() for batch in loader] == [[0, 2, 3, 4, 5]]


@pytest.mark.parametrize("size", [5, 12, 100, -2])
def test_a_cut_file_is_refused(path, size):
    os.truncate(path, size % path.stat().st_size)
    with pytest.raises(ShmringError, match=r"of-00001, offset \d+: the file is cut short"):
        TFRecords(path)


def test_a_wrong_or_huge_length_is_refused(tmp_path):
    huge, path = struct.pack("<Q", 2**62), tmp_path / "a.tfrecord"
    for header, problem in [(huge + masked_crc(huge), "past the limit"), (huge * 2, "checksum")]:
        path.write_bytes(framed(b"") + header)
        with pytest.raises(ShmringError, match=f"offset 16: .*{problem}"):
            TFRecords(path)


def test_a_sequence_example_is_refused_and_not_read_in_part(tmp_path):
    writer = tfrecord.TFRecordWriter(str(tmp_path / "a.tfrecord"))
    writer.write({"label": (1, "int")}, {"tokens": ([[1, 2], [3]], "int")})
    writer.close()
    with pytest.raises(ShmringError, match="raw=True"):
        TFRecords(tmp_path)[0]


def test_fuzzed_files_give_right_records_or_our_own_error(path, tmp_path):
    whole, records, rng = path.read_bytes(), list(TFRecords(path, raw=True)), random.Random(0)
    for number in range(200):
        data = bytearray(whole)
        data[rng.choice([rng.randrange(len(data)), rng.randrange(12)])] ^= rng.randrange(1, 256)
        (fuzzed := tmp_path / f"{number}.tfrecord").write_bytes(data)
        with pytest.raises(ShmringError, match=fuzzed.name):
            list(TFRecords(fuzzed))
    # With right checksums, it is protobuf that meets the damage.
    mutants = [bytearray(rng.choice(records)) for _ in range(500)]
    for mutant in mutants:
        mutant[rng.choice([1, -1]) * rng.randrange(60)] = rng.randrange(256)
    path.write_bytes(framed(*map(bytes, mutants)))
    dataset, refused = TFRecords(path), 0
    for index in range(len(dataset)):
        try:
            assert isinstance(dataset[index], dict)
        except ShmringError:
            refused += 1
    assert 0 < refused < len(mutants)

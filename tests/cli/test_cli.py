import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from shmring import RingLoader
from shmring._cli import common, doctor
from shmring._cli.main import main
from shmring._engine.meter import Meter

pytestmark = pytest.mark.rest

FACTORIES = """
import numpy as np

ready = [np.full(3, index) for index in range(64)]

def make():
    print("building the dataset")
    return ready

def forgetful():
    pass

def broken():
    raise OSError("the disk is gone")
"""


@pytest.fixture
def shmring(capsys, monkeypatch, tmp_path):
    """Runs the command in a folder that holds photos/ and factories.py: (code, output, errors)."""
    for name, colour in {"red": (0, 0, 255), "blue": (255, 0, 0)}.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(4):
            image = np.full((40, 50, 3), colour, np.uint8)
            cv2.imwrite(str(tmp_path / "photos" / name / f"{number}.png"), image)
    (tmp_path / "empty").mkdir()
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    yield run
    sys.modules.pop("factories", None)


@pytest.mark.parametrize("command", ["", "bench", "doctor", "preview", "tune"])
def test_help_gives_the_exit_codes(shmring, command):
    code, out, _ = shmring(f"{command} --help")
    assert code == 0 and f"usage: shmring {command}" in out and "exit codes" in out


def test_the_module_runs_as_the_command_and_its_json_is_all_of_its_output():
    line = "bench --shape 4x16 --dtype int16 -w 1 --seconds 0.02 --repeats 2 --json"
    line += " --contenders shmring,queue,limit"
    out = subprocess.check_output([sys.executable, "-m", "shmring", *line.split()])
    record = json.loads(out)
    assert record["title"] == "In memory, 4x16 int16" and record["workers"] == 1
    trials = {name: len(entry["trials"]) for name, entry in record["contenders"].items()}
    assert trials == {"shmring": 2, "queue": 2, "limit": 2}


@pytest.mark.parametrize("batch", ["--shape 8 --dtype bool", "--shape 1,3,5 --dtype complex64"])
def test_bench_takes_any_numeric_batch(shmring, batch):
    code, out, _ = shmring(f"bench {batch} --seconds 0.02 --repeats 1 --contenders shmring,limit")
    assert code == 0 and "batches/s" in out and "failed" not in out


def test_bench_refuses_a_shape_that_cannot_fit_in_memory(shmring):
    code, out, _ = shmring("bench --shape 100000x100000x1000 --json")
    assert code == 1 and "are available" in json.loads(out)["error"]


@pytest.mark.parametrize("source", ["photos --size 16", "factories:make", "factories.py:ready"])
def test_tune_prints_options_that_the_loader_takes(shmring, source):
    code, out, _ = shmring(f"tune {source} -b 4 --seconds 1 --max-workers 1 --threads 1 --json")
    assert code == 0
    with RingLoader([1, 2], 2, **json.loads(out)["options"]) as loader:
        assert [batch.tolist() for batch in loader] == [[1, 2]]


def test_tune_prints_a_table_and_saves_its_plot(shmring, tmp_path):
    code, out, _ = shmring("tune factories:make --seconds 1 --memory 2GiB --plot tune.svg")
    assert code == 0 and "batches/s" in out and "Use num_workers=" in out
    assert "<svg" in (tmp_path / "tune.svg").read_text()


def test_preview_shows_the_images_and_its_seed_repeats_it(shmring, tmp_path):
    code, out, _ = shmring("preview photos --size 64 --json")
    record = json.loads(out)
    sheet = cv2.imread(record["path"])
    assert code == 0
    for colour in (0, 0, 255), (255, 0, 0):
        assert (sheet == colour).all(axis=2).sum() > 64 * 64
    assert shmring(f"preview photos --size 64 --seed {record['seed']} -o again.png")[0] == 0
    assert np.array_equal(cv2.imread("again.png"), sheet)


def test_preview_takes_a_folder_without_classes(shmring):
    assert shmring("preview photos/red --size 64")[0] == 0
    assert (cv2.imread("preview.png") == (0, 0, 255)).all(axis=2).sum() > 64 * 64


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "COMMAND"),
        ("bench --shape 64x0", "64x3x224x224"),
        ("bench --dtype object", "numeric"),
        ("bench --seconds nan", "above zero"),
        ("bench --contenders dali", "is not one of"),
        ("tune nowhere", "neither a folder"),
        ("tune empty", "empty"),
        ("tune absent_module:make", "no module 'absent_module'"),
        ("tune absent.py:make", "no file absent.py"),
        ("tune factories:absent", "nothing called 'absent'"),
        ("tune factories:forgetful", "not a dataset"),
        ("tune photos -b 0", "whole number"),
        ("tune photos --memory lots", "500MB"),
        ("tune photos --plot nowhere/tune.png", "not a folder"),
        ("tune photos --plot tune.txt", "must end in"),
        ("preview photos -o factories.py", "must end in"),
        ("preview photos -o empty", "is a folder"),
    ],
)
def test_a_wrong_argument_exits_with_2_and_says_why(shmring, line, said):
    code, out, err = shmring(line)
    assert (code, out) == (2, "")
    assert said in err and "Traceback" not in err


def test_the_users_own_error_exits_with_1_and_its_traceback(shmring):
    code, out, err = shmring("tune factories:broken --json")
    assert code == 1 and json.loads(out) == {"error": "OSError: the disk is gone"}
    assert "in broken" in err


@pytest.mark.parametrize(
    ("text", "count"), [("123", 123), ("1.5kB", 1500), ("4G", 4 * 10**9), ("2 MiB", 2 << 20)]
)
def test_sizes_are_decimal_unless_marked_binary(text, count):
    assert common.byte_count(text) == count


def test_doctor_proves_the_ring_and_claims_no_gpu_it_does_not_have(shmring):
    code, out, _ = shmring("doctor --json")
    record = json.loads(out)
    assert code == 0 and record["ok"] and record["ring"]["bytes"] > 0
    assert 1 <= record["cpus"]["usable"] <= record["cpus"]["machine"]
    assert 0 < record["memory"]["free_bytes"] <= record["memory"]["limit_bytes"]
    if not any(entry["device"] for entry in record["cuda"].values()):
        code, out, _ = shmring("doctor --require-cuda")
        assert code == 1 and "not tested without a CUDA device" in out and "GB/s" not in out


@pytest.mark.usefixtures("forked_workers")
def test_doctor_notices_one_changed_bit(shmring, monkeypatch):
    fill = doctor.Checksummed.fill

    def faulty(self, index, out, rng):
        fill(self, index, out, rng)
        out[0][1000] ^= index == 42

    monkeypatch.setattr(doctor.Checksummed, "fill", faulty)
    code, out, _ = shmring("doctor")
    assert code == 1 and "sample 42 came back changed" in out


def test_doctor_divides_the_bytes_it_timed_by_their_own_copy_time(monkeypatch):
    def copied(self, started, ended):
        self.copy += 0.5

    monkeypatch.setattr(Meter, "copied", copied)
    trip = doctor._round_trip(1000, device="cpu", device_transform=lambda batch: batch)
    assert trip["copy_bytes_per_second"] == 8 * 1000 / 0.5


@pytest.mark.gpu
def test_doctor_times_a_round_trip_through_the_gpu(shmring):
    code, out, _ = shmring("doctor --json")
    devices = [entry for entry in json.loads(out)["cuda"].values() if entry["device"]]
    if not devices:
        pytest.skip("needs a CUDA device")
    assert code == 0 and all(entry["stage"]["copy_bytes_per_second"] > 0 for entry in devices)


@pytest.mark.parametrize("source", ["yolo", "yolo/images", "yolo/images/train"])
def test_a_yolo_folder_is_a_detection_dataset(shmring, tmp_path, source):
    for kind in ("images", "labels"):
        (tmp_path / "yolo" / kind / "train").mkdir(parents=True)
    cv2.imwrite("yolo/images/train/a.png", np.zeros((64, 64, 3), np.uint8))
    (tmp_path / "yolo/labels/train/a.txt").write_text("0 0.5 0.5 0.5 0.25\n")
    assert common.load_source(source, 64)[0]["boxes"].tolist() == [[16, 24, 48, 40]]
    assert shmring(f"preview {source} --size 64")[0] == 0
    assert np.ptp(cv2.imread("preview.png"), axis=2).max() > 100  # Only a box has colour.


def test_captions_beside_images_are_not_yolo_labels(shmring, tmp_path):
    (tmp_path / "photos/red/0.txt").write_text("2 red squares on a table\n")
    assert common.load_source("photos", 8).classes == ["blue", "red"]

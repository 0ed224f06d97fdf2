"""The GPU benchmarks at toy size, on the CPU and over the stand-in. No speed is checked."""

import argparse
import functools
import multiprocessing

import pytest
import torch

from bench import gpu, gpu_copy, gpu_delivery, gpu_jpegs, gpu_resnet, gpu_training, gpu_trials
from shmring._cli.benchmark.synthetic import InMemory

pytestmark = [
    pytest.mark.rest,
    pytest.mark.timeout(60),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]

TOY_SHAPE = (2, 3, 128, 128)


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """Runs a benchmark with the options that bench/gpu.py gives it. Returns status and record."""
    # Without `cuda`, a collection after each toy trial would take longer than the trial.
    if "cuda" not in request.fixturenames:
        monkeypatch.setattr(gpu_trials.gc, "collect", lambda: None)

    def run(module, line):
        name = module.__name__.removeprefix("bench.gpu_")
        (part,) = (part for part in gpu.all_parts() if part.name == name)
        _, _, started, *options = part.command(tmp_path / "report", part.seconds)
        assert started == module.__name__
        before = set(multiprocessing.active_children())
        status = module.main([*options, "--repeats=1", *line.split()])
        assert set(multiprocessing.active_children()) <= before, "A trial left its workers."
        return status, part.read(tmp_path / "report")

    return run


@pytest.fixture
def toy_batches(monkeypatch):
    for module in (gpu_copy, gpu_delivery):
        monkeypatch.setattr(module, "SHAPE", TOY_SHAPE)
        monkeypatch.setattr(module, "InMemory", functools.partial(InMemory, source_bytes=1 << 21))


@pytest.fixture
def toy_training(monkeypatch):
    monkeypatch.delenv("SHMRING_SAMPLES", raising=False)
    monkeypatch.setattr(gpu_jpegs, "GENERATED", 4)
    # With fewer channels than this, a convolution of torch's corrupts the heap on some CPUs.
    for name, value in {"SIDE": 48, "WIDTH": 8, "EPOCH_BATCHES": 3}.items():
        monkeypatch.setattr(gpu_training, name, value)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield "--device=cpu --workers=1 --batch-size=4 --seconds=0"
    torch.set_num_threads(threads)


def test_copy_reports_every_contender_and_catches_wrong_data(cuda, toy_batches, run, monkeypatch):
    import cupy

    def lose_registered_copies(*arguments):
        if not cuda.registered:
            copy(*arguments)

    cuda.schedule, cuda.copy_seconds, copy = "early", 1e-4, cupy.cuda.runtime.memcpyAsync
    monkeypatch.setattr(cupy.cuda.runtime, "memcpyAsync", lose_registered_copies)
    monkeypatch.setattr(gpu_copy, "STEP_SECONDS", 0.002)
    monkeypatch.setattr(gpu_copy, "WARM_UP", 2)
    status, record = run(gpu_copy, "--batches=3")
    assert status == 1 and record["errors"] == {
        "shmring, cupy, register": "RuntimeError: Batch 1 has the wrong content."
    }
    assert [len(figures) for figures in record["results"].values()] == [1, 4, 4, 0, 4, 3]
    assert len(record["targets_met"]) == 3


def test_delivery_has_both_loaders_for_each_count_of_workers(cuda, toy_batches, run):
    status, record = run(gpu_delivery, "--workers 1 2 --seconds=0")
    assert (status, record["errors"]) == (0, {})
    assert [list(figures) for figures in record["results"].values()] == [["GB/s"]] * 4
    title, _, *rows = record["text"].splitlines()
    assert title.startswith("stand-in runtime (no GPU)")
    assert [row.split()[0] for row in rows] == ["1", "2"]


def test_delivery_catches_wrong_data(toy_batches, run, monkeypatch):
    monkeypatch.setattr(InMemory, "expected", lambda self, index: self[index + 1][0])
    status, record = run(gpu_delivery, "--workers=1 --seconds=0 --device=cpu")
    assert status == 1 and record["text"].count("has the wrong content") == 2


def test_training_runs_both_models_with_each_loader_and_none(toy_training, run):
    status, record = run(gpu_training, toy_training)
    assert (status, record["errors"]) == (0, {})
    assert [list(figures) for figures in record["results"].values()] == [["images/s"]] * 6
    assert record["text"].startswith("CPU (no GPU): 4 generated JPEGs")


def test_training_catches_images_that_were_not_normalised(toy_training, run, monkeypatch):
    def grey_levels(batch):
        return batch[0].permute(0, 3, 1, 2).float(), batch[1]

    monkeypatch.setattr(gpu_training, "MODELS", ["ResNet-18"])
    monkeypatch.setattr(gpu_training, "NORMALIZE", grey_levels)
    status, record = run(gpu_training, toy_training)
    assert status == 1 and record["text"].count("does not hold normalised images") == 2


def test_jpegs_come_from_the_folder_then_the_samples(tmp_path, monkeypatch):
    for name in ("mine/a.JPG", "mine/notes.txt", "imagenet/cat/b.jpeg", "imagenet/dog/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setenv("SHMRING_SAMPLES", str(tmp_path))
    assert gpu_jpegs.choose(tmp_path / "mine", None)[1].startswith(f"1 JPEGs from {tmp_path}/mine")
    assert gpu_jpegs.choose(None, None)[1].startswith("2 JPEGs from SHMRING_SAMPLES/imagenet")
    with pytest.raises(SystemExit, match="Check --folder"):
        gpu_jpegs.choose(tmp_path / "absent", None)


@pytest.mark.parametrize(("name", "count"), [("ResNet-18", 11_689_512), ("ResNet-50", 25_557_032)])
def test_resnets_have_the_published_number_of_parameters(name, count):
    with torch.device("meta"):
        assert sum(weights.numel() for weights in gpu_resnet.resnet(name).parameters()) == count


@pytest.mark.parametrize(("deadline", "rounds"), [(0, 1), (float("inf"), 3)])
def test_rounds_that_would_not_fit_are_left_out(deadline, rounds, monkeypatch):
    monkeypatch.setattr(gpu_trials.gc, "collect", lambda: None)
    args = argparse.Namespace(repeats=3, deadline=deadline)
    assert gpu_trials.run_rounds({"row": lambda: {"figure": 1}}, args)[2] == rounds

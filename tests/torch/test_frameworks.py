"""The drop-ins under Lightning, accelerate, the Hugging Face Trainer and torchrun, on the CPU."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest

from tests.torch.helpers import ROOT, python, torchrun

NEEDED = ("lightning", "accelerate", "transformers", "sklearn")
EVERY_INDEX = list(range(21))

pytestmark = [
    pytest.mark.programs,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not all(map(importlib.util.find_spec, NEEDED)), reason=f"needs {NEEDED}"),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """`results(part, ranks)` is what that function of frameworks.py returned on each rank."""

    @functools.cache
    def launch(ranks):
        out = tmp_path_factory.mktemp("frameworks")
        try:
            (python if ranks == 1 else torchrun)(
                Path(__file__).with_name("frameworks.py"), out, cwd=out
            )
        except Exception as error:
            return error
        return [json.loads((out / f"{rank}.json").read_text()) for rank in range(ranks)]

    def read(part, ranks):
        if isinstance(launched := launch(ranks), Exception):
            raise launched
        found = [rank[part] for rank in launched]
        assert "error" not in found[0], found[0]["error"]
        return found

    return read


def column(batches, name):
    return [batch[name] for batch in batches]


def flat(batches, name="indices"):
    return [value for values in column(batches, name) for value in values]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stage", ["fit", "validate", "predict"])
def test_lightning_gets_torchs_batches_through_the_ring(results, ranks, stage):
    indices = []
    for rank in results("lightning", ranks):
        ours, theirs = rank["ours"]["seen"][stage], rank["torch"]["seen"][stage]
        assert column(ours, "indices") == column(theirs, "indices")
        assert all(column(ours, "ring")) and not any(column(theirs, "ring"))
        assert all(column(ours, "marked"))
        indices += flat(ours)
    assert sorted(set(indices)) == EVERY_INDEX
    assert len(indices) <= 22 * (2 if stage == "fit" else 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_reaches_the_same_weights_and_keeps_our_options(results, ranks):
    for rank in results("lightning", ranks):
        assert rank["ours"]["weights"] == rank["torch"]["weights"]
        assert rank["sampler"] == ("RandomSampler" if ranks == 1 else "DistributedSampler")
        assert rank["options"] == ["cpu", "mark", "stage"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_adopted_accelerate_loader_keeps_its_shards(results, ranks):
    for rank in results("accelerate", ranks):
        for ours, theirs in zip(rank["ours"], rank["torch"], strict=True):
            assert all(column(ours, "ring")) and not any(column(theirs, "ring"))
            assert (flat(ours), flat(ours, "noise")) == (flat(theirs), flat(theirs, "noise"))
            assert len(ours) == 6 // ranks
            assert sorted(flat(ours, "gathered")) == EVERY_INDEX
        assert rank["batches"] == 12 // ranks


def test_hugging_face_trainer_reaches_the_same_weights_through_the_ring(results):
    (found,) = results("hugging_face", 1)
    assert found["ours"] == found["torch"] != found["before"]
    assert found["samples"] == 2 * len(EVERY_INDEX) and found["ring_bytes"] > 0


@pytest.mark.parametrize("name", ["sampler", "ring", "dataset", "unpadded"])
def test_ranks_cover_an_uneven_dataset_without_overlap(results, name):
    first, second = (rank[name]["indices"] for rank in results("shards", 2))
    assert sorted({*first, *second}) == EVERY_INDEX
    assert sorted([len(first), len(second)]) == ([10, 11] if name == "unpadded" else [11, 11])


def test_ring_loaders_ranks_draw_different_augmentations(results):
    first, second = (rank["ring"]["noise"] for rank in results("shards", 2))
    assert len({*first, *second}) == 22


def test_torchrun_example_learns():
    done = torchrun(ROOT / "examples" / "train_torchrun.py", "--epochs=2", "--workers=1")
    right = re.search(r"epoch 1: (\d+) of 360 ", done.stdout)
    assert right and int(right[1]) > 290, done.stdout

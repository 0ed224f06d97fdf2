import shutil

import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.vision import (
    HorizontalFlip,
    ImageError,
    ImageFolder,
    Letterbox,
    Mosaic,
    Normalize,
    RandomResizedCrop,
    Resize,
    YoloDataset,
    YoloTargets,
    preview,
    read_image,
)

pytestmark = pytest.mark.rest


def epoch(dataset, **options):
    with RingLoader(dataset, 4, shuffle=True, seed=1, **options) as loader:
        return list(loader)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_share_the_cache_and_give_what_one_process_does(folder, method):
    steps = [RandomResizedCrop(32), lambda image: 255 - image, HorizontalFlip()]
    dataset = ImageFolder(folder, steps, cache=True)
    batches = epoch(dataset, num_workers=2, threads_per_worker=2, start_method=method)
    assert dataset.cached == 12
    np.testing.assert_equal(batches, epoch(ImageFolder(folder, steps), num_workers=0))
    images, labels = batches[0]
    assert (images.shape, images.dtype, labels.dtype) == ((4, 32, 32, 3), np.uint8, np.int64)


def test_multi_scale_batches_never_show_an_older_batch(painted):
    dataset = YoloDataset(painted, [64, 96, 128], [Mosaic(0.5)], targets=YoloTargets())
    sizes = set()
    with RingLoader(dataset, 4, num_workers=2, seed=0, device_transform=Normalize()) as loader:
        for batch in (batch for _ in range(12) for batch in loader):
            sizes.add(size := batch["image"].shape[-1])
            assert batch["target_8"].shape == (4, size // 8, size // 8, 3, 8)
            for row, count in enumerate(batch["count"]):
                assert not batch["boxes"][row, count:].any()
                assert (batch["classes"][row] >= 0).sum() == count
                boxes, target = batch["boxes"][row, :count], batch["target_8"][row]
                for sides in target[target.any(axis=-1)][:, 2:4]:
                    assert np.abs(boxes[:, 2:] - boxes[:, :2] - sides).max(axis=1).min() < 1e-3
    assert sizes == {64, 96, 128}


def test_a_bad_file_is_raised_by_name_or_skipped(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "copy")
    (root / "dog/05.jpg").write_bytes((root / "dog/05.jpg").read_bytes()[:1500])
    dataset = ImageFolder(root, [RandomResizedCrop(16)])
    with pytest.raises(ImageError, match=r"dog/05\.jpg"):
        epoch(dataset, num_workers=1)
    assert sum(len(labels) for _, labels in epoch(dataset, num_workers=1, on_error="skip")) == 11


def test_the_datasets_work_in_torchs_loader(folder, painted):
    dataset = ImageFolder(folder, [Resize((16, 16))], cache=True)
    images, labels = next(iter(torch.utils.data.DataLoader(dataset, 12, num_workers=1)))
    assert (images.shape, labels.tolist()) == ((12, 16, 16, 3), [0] * 4 + [1] * 4 + [2] * 4)
    assert dataset.cached == 12
    batch = next(iter(torch.utils.data.DataLoader(YoloDataset(painted, [32, 64]), 3)))
    assert batch["count"].tolist() == [1, 2, 3] and batch["boxes"].shape == (3, 3, 4)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_letterbox_preprocess_writes_a_slots_row(folder, as_tuple):
    letterbox, path = Letterbox(48), folder / "cat/00.jpg"

    class One:
        spec = tuple(letterbox.spec.values()) if as_tuple else letterbox.spec

        def __len__(self):
            return 1

        def fill(self, index, out, rng):
            letterbox.preprocess(path, out)

    (batch,) = epoch(One(), num_workers=0)
    assert (batch[0 if as_tuple else "image"][0] == ImageFolder(folder, [letterbox])[0][0]).all()


def test_a_loader_still_gives_whole_epochs_after_a_preview(folder, tmp_path):
    with RingLoader(ImageFolder(folder, [Resize((160, 160))]), 4, num_workers=1) as loader:
        sheet = read_image(preview(loader, tmp_path / "sheet.png"))
        batches = list(loader)
    assert len(batches) == 3 and (sheet[4:164, 4:164] == batches[0][0][0]).all()


class Relabelled(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 1000


class Numbered(YoloDataset):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "index": index}


def test_a_subclasss_getitem_is_used_and_seeded(folder):
    dataset = Relabelled(folder, [RandomResizedCrop(16)])
    one, threaded = (
        epoch(dataset, num_workers=0),
        epoch(dataset, num_workers=2, threads_per_worker=3),
    )
    for (images, labels), (again, _) in zip(one, threaded, strict=True):
        assert labels.min() >= 1000 and (images == again).all()
    assert next(iter(torch.utils.data.DataLoader(dataset, 4)))[1].tolist() == [1000] * 4


def test_a_detection_subclasss_getitem_is_used_at_each_batchs_drawn_size(painted):
    dataset = Numbered(painted, [32, 64], [HorizontalFlip()])
    one, other = epoch(dataset, num_workers=0), epoch(dataset, num_workers=2)
    assert sorted(index for batch in one for index in batch["index"]) == list(range(8))
    assert all((a["image"] == b["image"]).all() for a, b in zip(one, other, strict=True))
    np.random.seed(0)
    loader = torch.utils.data.DataLoader(dataset, 2)
    batches = [*loader, *loader]
    assert batches[1]["index"].tolist() == [2, 3]
    assert {batch["image"].shape[1] for batch in batches} == {32, 64}
    assert dataset[0]["image"].shape == (32, 32, 3)

import itertools
import json
import os
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import shmring.torch
from shmring import RingLoader, StateError, vision
from shmring.data import BlockShuffle, Mix
from shmring.vision import AspectBuckets, ImageList, Images, Mask
from tests.engine.support import die
from tests.vision.datasets.test_segmentation import GREYS, MASK, agree, exif
from tests.vision.pictures import difference, encode, paint_bounds, photograph, save

pytestmark = pytest.mark.rest

SIZES = np.random.RandomState(0).randint(40, 160, (40, 2)).tolist()
AREA, MULTIPLE = 64 * 64, 16
SHAPES = [(16, 256), (32, 128), (48, 80), (64, 64), (80, 48), (128, 32), (256, 16)]
STEPS = [vision.HorizontalFlip(), vision.ColorJitter(0.3)]


def nearest(height, width):
    return min(SHAPES, key=lambda shape: abs(np.log(shape[1] / shape[0] * height / width)))


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return [(save(root / f"{n}.jpg", photograph(*size, n)), n) for n, size in enumerate(SIZES)]


def buckets_of(dataset, **options):
    return AspectBuckets(dataset, 4, AREA, MULTIPLE, **options)


def loader_of(dataset, **options):
    options = {"seed": 3, "num_workers": 0, **options}
    return RingLoader(dataset, batch_sampler=buckets_of(dataset), **options)


def contents(batches):
    return [(zlib.crc32(images), images.shape, labels.tolist()) for images, labels in batches]


def assert_one_epoch(batches):
    for images, labels in batches:
        assert len(labels) <= 4
        assert {nearest(*SIZES[label]) for label in labels} == {tuple(images.shape[1:3])}
    assert sorted(int(label) for _, labels in batches for label in labels) == list(range(40))


def test_each_image_comes_once_in_the_shape_nearest_to_its_own(listed):
    with loader_of(ImageList(listed, STEPS)) as loader:
        first, second = list(loader), list(loader)
        assert len(first) == len(second) == len(loader)
    assert_one_epoch(first)
    assert_one_epoch(second)
    assert {frozenset(b[1]) for b in first} != {frozenset(b[1]) for b in second}


def test_an_image_is_resized_without_distortion_and_cropped_after_the_steps(listed):
    with loader_of(ImageList(listed, [vision.VerticalFlip(1)])) as loader:
        for images, labels in loader:
            for image, label in zip(images, labels, strict=True):
                flipped = ImageOps.flip(Image.open(listed[label][0]))
                expected = ImageOps.fit(flipped, image.shape[1::-1], Image.Resampling.BILINEAR)
                assert difference(image, expected).mean() < 4  # The crop is of whole pixels.


def test_the_dataset_stays_as_it_was(listed):
    dataset = ImageList(listed, [vision.CenterCrop(30)])
    with loader_of(dataset) as loader:
        list(loader)
    with RingLoader(dataset, 40, num_workers=0) as loader:
        assert next(iter(loader))[0].shape == (40, 30, 30, 3)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 3, "threads_per_worker": 2}, {"num_workers": 1, "start_method": "spawn"}],
)
def test_the_seed_fixes_batches_and_draws_at_any_worker_count(listed, options):
    dataset = ImageList(listed, STEPS)
    with loader_of(dataset) as plain, loader_of(dataset, **options) as loader:
        assert contents(loader) == contents(plain)


def test_a_killed_worker_changes_nothing(listed, tmp_path):
    samples = [(path.read_bytes(), label) for path, label in listed]
    parent, killed = os.getpid(), tmp_path / "killed"

    def die_once(image):
        if os.getpid() != parent and not killed.exists():
            killed.touch()
            die()
        return image

    dataset = Images(samples, [*STEPS, die_once])
    with loader_of(dataset) as plain, loader_of(dataset, num_workers=2) as loader:
        with pytest.warns(RuntimeWarning, match="killed"):
            found = contents(loader)
        assert found == contents(plain)


def test_a_resume_at_every_step_is_exact(listed):
    dataset = ImageList(listed, STEPS)
    with loader_of(dataset) as loader:
        batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for step, state in enumerate(states[:-1], 1):
        with loader_of(dataset, seed=9) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert contents(loader) == contents(batches[step:])
    with loader_of(ImageList(listed[::-1])) as loader, pytest.raises(StateError, match="shapes"):
        loader.load_state_dict(states[0])


def test_ranks_get_equally_many_batches_and_each_image_once_through_a_resize(listed):
    dataset, seen, lengths = ImageList(listed), [], set()
    for rank in range(2):
        with loader_of(dataset, rank=rank, world_size=2) as loader:
            seen += itertools.islice(loader, 2)
            state = loader.state_dict()
    for rank in range(3):
        with loader_of(dataset, rank=rank, world_size=3) as loader:
            loader.load_state_dict(state)
            seen += (rest := list(loader))
            lengths.add(len(rest))
    assert len(lengths) == 1
    assert_one_epoch(seen)


@pytest.mark.parametrize(
    "kind",
    [torch.utils.data.DataLoader, shmring.torch.DataLoader, shmring.torch.StatefulDataLoader],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_other_loaders_take_it(listed, kind, workers):
    dataset = ImageList(listed, STEPS)
    assert_one_epoch(list(kind(dataset, batch_sampler=buckets_of(dataset), num_workers=workers)))


def test_its_batches_keep_their_size_as_an_ordinary_sampler(listed):
    dataset = ImageList(listed)
    sampler = list(buckets_of(dataset, shuffle=BlockShuffle(5, 2)))
    with RingLoader(dataset, batch_sampler=sampler, num_workers=2) as loader:
        seen, state = list(itertools.islice(loader, 3)), json.dumps(loader.state_dict())
    with RingLoader(dataset, batch_sampler=sampler, num_workers=0) as loader:
        loader.load_state_dict(json.loads(state))
        assert_one_epoch([*seen, *loader])


@pytest.mark.parametrize("more", [{}, {2: None}])
def test_masks_and_captions_come_along_and_a_turned_image_counts_as_upright(more):
    images = [encode(GREYS, "PNG", exif=exif(turn)) for turn in (1, 6, 1)]
    samples = [(image, MASK, "text") for image in images]
    with loader_of(Images(samples, STEPS[:1], fields={1: Mask(), **more}), num_workers=1) as loader:
        batches = list(loader)
    assert sorted(batch[1].shape for batch in batches) == [(1, 80, 48), (2, 48, 80)]
    assert all(agree(batch["image"], batch[1]) for batch in batches)


@pytest.mark.parametrize("kind", [RingLoader, torch.utils.data.DataLoader])
def test_boxes_come_along(painted, kind):
    dataset = vision.YoloDataset(painted, [32, 48], STEPS[:1])
    batches = list(kind(dataset, batch_sampler=buckets_of(dataset), num_workers=0))
    assert sum(len(batch["image"]) for batch in batches) == 8
    assert len({batch["image"].shape[1:3] for batch in batches} & {*SHAPES}) > 1
    for batch in batches:
        fields = (np.asarray(batch[name]) for name in ("image", "boxes", "classes", "count"))
        for image, boxes, classes, count in zip(*fields, strict=True):
            for box, label in zip(boxes[:count], classes, strict=False):
                assert np.abs(box - paint_bounds(image, label)).max() <= 1


def test_sizes_come_from_headers_read_once_with_a_progress_bar(
    listed, decodes, monkeypatch, capsys
):
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    dataset = Images(Counted(listed))
    reads.clear()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    buckets = buckets_of(dataset)
    assert len(list(buckets)) == len(list(buckets))
    assert reads == list(range(40)) and not decodes
    assert "Reading sizes" in capsys.readouterr().err


def test_an_unreadable_image_is_left_for_the_loader_to_report_or_skip(listed, tmp_path):
    (tmp_path / "empty.jpg").touch()
    dataset = ImageList([*listed, (tmp_path / "empty.jpg", 40), (tmp_path / "gone.jpg", 41)])
    with loader_of(dataset, on_error="skip", num_workers=1) as loader:
        assert_one_epoch(list(loader))
    with loader_of(dataset) as loader, pytest.raises((vision.ImageError, FileNotFoundError)):
        list(loader)


def test_a_passing_fault_is_raised_since_it_would_change_one_ranks_plan(listed):
    class Failing(list):
        def __getitem__(self, index):
            if index == 9:
                raise TimeoutError
            return super().__getitem__(index)

    with pytest.raises(TimeoutError):
        buckets_of(Images(Failing(listed)))


def test_a_source_with_other_images_in_each_epoch_is_refused(listed):
    with pytest.raises(ValueError, match="the same sample in every epoch"):
        loader_of(Images(Mix([listed, listed[:9]], [0.5, 0.5])))


def test_plans_stay_as_saved_states_know_them(listed):
    assert list(buckets_of(ImageList(listed), seed=1))[:3] == [
        [35, 36, 3],
        [17, 0],
        [32, 25, 10, 11],
    ]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [((0,), "batch_size"), ((4, 512), "counts pixels"), ((4, 4096, 0), "multiple")],
)
def test_wrong_arguments_are_refused(listed, arguments, problem):
    with pytest.raises(ValueError, match=problem):
        AspectBuckets(ImageList(listed), *arguments)


def test_a_dataset_that_would_not_be_sized_is_refused(listed):
    with pytest.raises(TypeError, match="a list is none"):
        AspectBuckets(listed, 4)
    dataset = ImageList(listed)
    with pytest.raises(TypeError, match="a Subset is none"):
        RingLoader(torch.utils.data.Subset(dataset, range(40)), batch_sampler=buckets_of(dataset))

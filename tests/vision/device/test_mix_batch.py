import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.vision import MixBatch, Normalize

pytestmark = pytest.mark.rest

# Image i is all i, and its label is i.
LABELS = np.arange(6)
IMAGES = np.broadcast_to(LABELS[:, None, None, None], (6, 3, 20, 30)).astype(np.float32)
MASKS = np.zeros((6, 20, 30), np.uint8)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("alphas", [(1, 0), (0, 1), (0.2, 1)])
def test_the_label_says_how_much_of_each_image_there_is(convert, alphas):
    kinds = set()
    for seed in range(30):
        batch = {"image": convert(IMAGES), "label": convert(LABELS), "name": "kept"}
        mixed = MixBatch(7, *alphas)(batch, np.random.default_rng(seed))
        images, shares = np.asarray(mixed["image"]), np.asarray(mixed["label"])
        assert type(mixed["label"]) is type(batch["image"]) and mixed["name"] == "kept"
        assert (shares.shape, shares.dtype, images.dtype) == ((6, 7), np.float32, np.float32)
        assert np.allclose(shares.sum(1), 1) and np.array_equal(batch["image"], IMAGES)
        assert np.allclose(images.mean((1, 2, 3)), shares @ np.arange(7), atol=1e-4)
        assert np.allclose(shares[LABELS, LABELS] + shares[LABELS, np.roll(LABELS, 1)], 1)
        if images[1].min() < 1:
            kinds.add("cutmix" if len(np.unique(images[1])) == 2 else "mixup")
    assert kinds == {kind for kind, alpha in zip(("mixup", "cutmix"), alphas, strict=True) if alpha}


def test_an_unmixed_batch_gets_shares_too():
    images, shares = MixBatch(6, p=0)((IMAGES, LABELS), np.random.default_rng(0))
    assert images is IMAGES and np.array_equal(shares, np.eye(6))


def test_another_view_and_a_texts_mask_pass_through():
    batch = {"image": IMAGES, "label": LABELS, "view": IMAGES, "mask": np.ones((6, 30), bool)}
    mixed = MixBatch(6)(batch, np.random.default_rng(0))
    assert mixed["view"] is IMAGES and mixed["mask"] is batch["mask"]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("alphas", [(1, 0), (0, 1)])
def test_each_frame_of_a_clip_is_mixed_as_one_image_would_be(convert, alphas):
    mix, clips = MixBatch(6, *alphas), np.stack([IMAGES, IMAGES + 10], axis=1)
    mixed, shares = mix((convert(clips), convert(LABELS)), np.random.default_rng(1))
    for frame in range(2):
        alone = mix((clips[:, frame], LABELS), np.random.default_rng(1))
        assert np.allclose(mixed[:, frame], alone[0]) and np.allclose(shares, alone[1])
    assert not np.allclose(mixed, clips)


def test_it_resumes_exactly_and_keeps_channels_last():
    samples = [(np.full((8, 8, 3), n, np.uint8), n % 4) for n in range(24)]

    def make():
        steps = [Normalize(channels_last=True), MixBatch(4)]
        return RingLoader(samples, 4, shuffle=True, device="cpu", device_transform=steps)

    with make() as first, make() as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        for wanted, found in zip(batches, second, strict=True):
            assert all(map(torch.equal, wanted, found, strict=True))
            assert found[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("batch", "problem"),
    [
        ((IMAGES.astype(np.uint8), LABELS), "Put it after Normalize"),
        ((IMAGES, LABELS + 1), "labels from 1 to 6"),
        ((IMAGES, torch.tensor(LABELS) - 1), "labels from -1"),
        ((IMAGES, LABELS / 2), "a class's number or 6 shares"),
        ({"image": IMAGES}, "no field 'label'"),
        (IMAGES, "takes images and labels"),
        ((IMAGES, MASKS), "a class's number or 6 shares"),
    ],
)
def test_what_would_be_mixed_wrongly_is_refused(batch, problem):
    with pytest.raises((KeyError, TypeError, ValueError), match=problem):
        MixBatch(6)(batch, np.random.default_rng(0))


@pytest.mark.parametrize(("key", "field"), [("far", MASKS / 2), ("keypoints", np.ones((6, 17, 3)))])
def test_a_field_that_will_not_match_the_mixed_images_gives_a_warning(key, field):
    with pytest.warns(UserWarning, match=f"'{key}' holds .* will not match"):
        MixBatch(6)({"image": IMAGES, "label": LABELS, key: field}, np.random.default_rng(0))


@pytest.mark.gpu
def test_a_wrong_label_on_the_device_is_refused_before_any_kernel_uses_it():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    images, labels = torch.tensor(IMAGES).cuda(), torch.tensor(LABELS).cuda()
    with pytest.raises(ValueError, match="labels from -1 to 4"):
        MixBatch(6)((images, labels - 1), np.random.default_rng(0))
    shares = MixBatch(6, p=0)((images, labels), np.random.default_rng(0))[1]
    assert np.array_equal(shares.cpu(), np.eye(6))


@pytest.mark.parametrize("options", [{}, {"per_image": True}, {"dtype": "float64"}])
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_channels_last_changes_only_the_memory_order(options, convert):
    images = convert(np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8))
    found = np.asarray(Normalize(channels_last=True, **options)(images))
    assert found.transpose(0, 2, 3, 1).flags.c_contiguous
    assert np.allclose(found, Normalize(**options)(images), atol=1e-5)

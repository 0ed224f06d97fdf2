import io
import itertools
import json
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image, ImageOps

from shmring import RingLoader, data, vision
from shmring.vision import Depth, Images, Keypoints, LabelError, Mask
from tests.vision.datasets.test_segmentation import GREYS, MASK, agree, exif, with_palette
from tests.vision.pictures import encode

pytestmark = pytest.mark.rest

STEPS = [vision.RandomResizedCrop(40, (0.5, 1)), vision.HorizontalFlip()]
JOINTS = [[24, 24, 2], [40, 24, 2]]  # In the middles of the classes 5 and 6.
MOVING = {"seg.png": Mask(), "depth.npy": Depth(), "json": Keypoints([(0, 1)])}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    path = tmp_path_factory.mktemp("fields") / "0.tar"
    with webdataset.TarWriter(str(path)) as writer:
        for index in range(10):
            sample = {"jpg": GREYS, "seg.png": with_palette(MASK), "json": JOINTS, "cls": index}
            sample |= {"depth.npy": MASK / np.float32(7), "txt": "é" + " word" * index}
            writer.write({"__key__": f"{index:03}", **sample})
    return data.TarShards(path)


def batches(dataset, limit=None, state=None, **options):
    with RingLoader(dataset, 4, shuffle=True, seed=2, **{"num_workers": 0, **options}) as loader:
        if state:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, limit)), loader.state_dict()


def tokenize(text):
    return {"ids": np.frombuffer(text, np.uint8).astype(np.int64)}


def test_a_batch_is_a_dict_whose_fields_have_moved_together(shards):
    dataset = Images(shards, STEPS, image="png;jpg", fields=MOVING)
    assert list(dataset.spec) == ["image", *MOVING]
    for batch in batches(dataset, num_workers=2)[0]:
        assert all(map(agree, batch["image"], batch["seg.png"], strict=True))
        assert batch["depth.npy"].dtype == batch["json"].dtype == np.float32
        assert np.array_equal(batch["depth.npy"], batch["seg.png"] / np.float32(7))
        for mask, (left, right) in zip(batch["seg.png"], batch["json"].astype(int), strict=True):
            assert left[0] < right[0]
            assert {mask[left[1], left[0]], mask[right[1], right[0]]} == {5, 6}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "threads_per_worker": 3}, {"num_workers": 1}]
)
def test_captions_stay_with_their_images_and_change_no_draw(shards, options):
    fields = {**MOVING, "txt": bytes.decode, "cls": int, "__key__": None}
    dataset = Images(shards, STEPS, "jpg", fields=fields)
    first, state = batches(dataset, 1, **options)
    found = first + batches(dataset, state=json.loads(json.dumps(state)), **options)[0]
    plain, _ = batches(Images(shards, STEPS, "jpg", fields=MOVING))
    for batch, expected in zip(found, plain, strict=True):
        assert list(batch) == ["image", *fields]
        assert batch["txt"] == ["é" + " word" * index for index in batch["cls"]]
        assert batch["__key__"] == [f"{index:03}" for index in batch["cls"]]
        assert all(np.array_equal(batch[key], expected[key]) for key in expected)


def test_tokens_of_any_length_are_padded_by_a_collate_fn(shards):
    fields = {"txt": lambda text: tokenize(text)["ids"], "cls": int}
    dataset, pad = Images(shards, STEPS, "jpg", fields=fields), partial(data.pad, fields=["txt"])
    for batch in batches(dataset, num_workers=1, collate_fn=pad)[0]:
        assert np.array_equal((batch["txt"] > 0).sum(axis=1), 2 + 5 * batch["cls"])
        assert batch["image"].shape[1:] == (40, 40, 3)


def test_a_function_may_return_a_dict_and_a_caption_may_go_with_views(shards):
    steps = [vision.Views([STEPS, [vision.CenterCrop(8)]])]
    dataset = Images(shards, steps, "jpg", fields={"txt": lambda text: tokenize(text[:2])})
    for batch in (batches(dataset)[0][0], next(iter(torch.utils.data.DataLoader(dataset, 4)))):
        assert batch["txt"]["ids"].tolist() == [[0xC3, 0xA9]] * 4
        assert [tuple(view.shape) for view in batch["image"]] == [(4, 40, 40, 3), (4, 8, 8, 3)]


def test_a_subclass_with_its_own_getitem_is_obeyed(shards):
    class Shouting(Images):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "txt": "!"}

    dataset = Shouting(shards, STEPS, "jpg", fields={"txt": None})
    assert batches(dataset)[0][0]["txt"] == ["!"] * 4
    with RingLoader(dataset, None, num_workers=0) as loader:
        assert next(iter(loader))["txt"] == "!"


def test_a_hugging_face_table_keeps_its_palette_and_its_depth():
    depth = Image.fromarray(MASK.astype(np.uint16) * 999)
    columns = {"image": [Image.fromarray(GREYS)], "label": [with_palette(MASK)], "depth": [depth]}
    table = datasets.Dataset.from_dict({**columns, "text": ["one"]})
    fields = {"label": Mask(), "depth": Depth(), "text": None}
    (batch,), _ = batches(Images(table, [vision.VerticalFlip(1)], "image", fields=fields))
    assert np.array_equal(batch["label"][0], MASK[::-1]) and batch["text"] == ["one"]
    assert np.array_equal(batch["depth"][0], np.asarray(depth)[::-1])


def test_hugging_face_never_turns_an_image_without_its_mask():
    columns = {"image": [encode(GREYS, "PNG", exif=exif(3))], "mask": [Image.fromarray(MASK)]}
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image(mode="RGB"))
    options = {"image": "image", "fields": {"mask": Mask()}, "orientation": "stored"}
    sample = Images(table, **options)[0]
    assert agree(sample["image"], sample["mask"])
    for decoding in (table.with_format("numpy"), torch.utils.data.Subset(table, [0])):
        with pytest.raises(ValueError, match="keeps no record"):
            Images(decoding, **options)
        assert np.array_equal(
            Images(decoding, **options | {"orientation": "upright"})[0]["mask"], MASK
        )


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def field_of(value, field, image=GREYS, **options):
    return batches(Images([(image, value)], fields={1: field}, **options))[0][0][1][0]


@pytest.mark.parametrize(
    "value",
    [
        *(MASK[None], MASK[..., None], MASK.tolist(), MASK.astype(">u2"), npy(MASK)),
        *(torch.from_numpy(MASK), with_palette(MASK), [encode(MASK, "PNG")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_mask_may_come_in_any_usual_form(value):
    assert np.array_equal(field_of(value, Mask()), MASK)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"[3, 4, 2, 9, 9, 0]", [[3, 4, 2], [0, 0, 0]]),
        ([[3, 4], [np.nan, np.nan], [-1, -1]], [[3, 4, 1], [0, 0, 0], [0, 0, 0]]),
        (npy([[[3.5, 4, 0.5]], [[65, 4, 2]]]), [[[3.5, 4, 0.5]], [[0, 0, 0]]]),
        (torch.tensor([[64, 48, 1]]), [[64, 48, 1]]),
    ],
    ids=lambda value: "",
)
def test_keypoints_may_come_in_any_usual_form(value, expected):
    assert field_of(value, Keypoints()).tolist() == expected


@pytest.mark.parametrize(
    ("value", "field", "error", "problem"),
    [
        (np.zeros((48, 64, 5)), Mask(), LabelError, "Field 1 of sample 0 .* argmax"),
        (None, Depth(), LabelError, "one number for each pixel"),
        (npy(MASK)[:-9], Depth(), vision.ImageError, "not a whole .npy"),
        (MASK[::2, ::2], Depth(), LabelError, "32 wide and 24 high"),
        (MASK, Depth(np.nan), ValueError, "uint8, which cannot hold fill=nan"),
        ([10, 20, 30, 40, 50, 60], Keypoints(), LabelError, "visibility from 0 to 2"),
        ([], Keypoints([(0, 1)]), LabelError, "zeros for a missing one"),
        (Image.open(io.BytesIO(encode(MASK, "JPEG"))), Mask(), LabelError, "exact values"),
        (b"{}", Keypoints(), LabelError, "rows of x, y"),
        ([[0.1, 0.2, 2], [0.5, 0.5, 2]], Keypoints(), LabelError, "normalised"),
        (JOINTS, Keypoints([(1, 2)]), ValueError, "keypoint 2, but there are 2"),
    ],
    ids=lambda value: "",
)
def test_a_value_that_is_not_such_a_field_is_an_error(value, field, error, problem):
    with pytest.raises(error, match=problem):
        Images([(GREYS, value)], fields={1: field})


def test_another_number_of_keypoints_is_never_broadcast():
    dataset = Images([(GREYS, JOINTS), (GREYS, JOINTS[:1])], fields={1: Keypoints()})
    with pytest.raises(LabelError, match=r"sample 1 has keypoints of shape \(1, 3\).*\(2, 3\)"):
        batches(dataset)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Images([(GREYS, MASK)], fields=[Mask()]), "must be a dict"),
        (lambda: Images([(GREYS, MASK)], fields={1: Mask}), "parentheses"),
        (lambda: Images([(GREYS, MASK)], fields={1: "mask"}), "a function or None"),
        (lambda: Images([(GREYS, MASK)], fields={2: None}), "fields=2 finds nothing"),
        (lambda: Images([(GREYS, MASK)], fields={"image": None}), 'key "image"'),
        (lambda: Images([(GREYS, MASK)], label="cls", fields={}), "Add 'cls' to the fields"),
        (lambda: Images([(GREYS, 0)], orientation="stored"), "Leave it out"),
        (
            lambda: Images([(GREYS, MASK, "")], [vision.Mosaic()], fields={1: Mask(), 2: None}),
            "mixes",
        ),
        (lambda: Images([(GREYS, encode(MASK, "PNG"))]), r"fields=\{1: Mask\(\)\}"),
        (lambda: Mask(0.5), "whole number"),
        (lambda: Mask(-1, "uint8"), "cannot hold fill=-1"),
        (lambda: Depth(None), "one number"),
        (lambda: Keypoints([1, 2]), "pairs"),
        (lambda: Keypoints([(1, 2), (2, 3)]), "at most once"),
    ],
)
def test_wrong_arguments_are_refused(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("form", ["bytes", "pillow"])
def test_keypoints_on_a_turned_image_need_to_be_told_how_they_were_drawn(orientation, form):
    image = encode(GREYS, "PNG", exif=exif(orientation))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(image))))
    image = image if form == "bytes" else Image.open(io.BytesIO(image))
    points = [[8, 8, 2], [40, 24, 2]]
    with pytest.raises(LabelError, match="Pass orientation="):
        field_of(points, Keypoints(), image)
    assert field_of(points, Keypoints(), image, orientation="upright").tolist() == points
    halved = field_of(points, Keypoints(), image, orientation="stored", max_side=32)
    assert [upright[int(2 * y), int(2 * x), 0] for x, y, _ in halved] == [0, 6 * 20]

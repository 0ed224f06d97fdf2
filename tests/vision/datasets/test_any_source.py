import io

import numpy as np
import pytest
import torch
from PIL import Image

from shmring import BatchError, RingLoader, data, vision
from tests.data.writers import write_tar
from tests.vision.pictures import encode, filled, photograph, save

pytestmark = pytest.mark.rest

PHOTOS = [photograph(40 + n, 50, seed=n) for n in range(4)]
FILES = [encode(photo, "JPEG") for photo in PHOTOS]
STEPS = [vision.RandomResizedCrop(16), vision.HorizontalFlip()]


@pytest.fixture(autouse=True)
def index_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def epoch(dataset, **options):
    with RingLoader(dataset, 4, seed=0, num_workers=1, **options) as loader:
        return [field.tolist() for batch in loader for field in batch]


@pytest.fixture
def paths(tmp_path):
    for number, content in enumerate(FILES):
        (tmp_path / f"{number}.jpg").write_bytes(content)
    return [tmp_path / f"{number}.jpg" for number in range(4)]


@pytest.fixture
def wanted(paths):
    return epoch(vision.ImageList([(path, n) for n, path in enumerate(paths)], STEPS))


@pytest.mark.parametrize(
    "form",
    [
        lambda path: path,
        lambda path: path.read_bytes(),
        lambda path: np.fromfile(path, np.uint8),
        lambda path: Image.open(path),
        lambda path: Image.open(io.BytesIO(path.read_bytes())),
        lambda path: vision.read_image(path),
        lambda path: vision.read_image(path)[..., ::-1].copy()[..., ::-1],
        lambda path: torch.from_numpy(vision.read_image(path)).permute(2, 0, 1),
    ],
)
@pytest.mark.parametrize("cache", [False, True])
def test_every_form_of_image_gives_what_its_file_gives(paths, wanted, form, cache):
    dataset = vision.Images([(form(path), n) for n, path in enumerate(paths)], STEPS, cache=cache)
    assert epoch(dataset) == epoch(dataset) == wanted


def test_tar_shards(tmp_path, wanted):
    files = [
        (f"{n}.{s}", c) for n in range(4) for s, c in (("cls", b"%03d\n" % n), ("jpg", FILES[n]))
    ]
    shards = data.TarShards(write_tar(tmp_path / "a.tar", files))
    dataset = vision.Images(shards, STEPS, image="jpg", label="cls", cache=True)
    assert epoch(dataset, start_method="spawn") == epoch(dataset) == wanted and dataset.cached == 4
    with pytest.raises(vision.LabelError, match=r"label=1 finds nothing.*\['__key__', 'cls'"):
        vision.Images(shards, STEPS, image="jpg")


def test_tfrecords(tmp_path, wanted):
    writer = pytest.importorskip("tfrecord").TFRecordWriter(str(tmp_path / "a.tfrecord"))
    for number, content in enumerate(FILES):
        writer.write({"image/encoded": (content, "byte"), "label": (number, "int")})
    writer.close()
    assert epoch(vision.Images(data.TFRecords(tmp_path), STEPS, "image/encoded", "label")) == wanted


def test_lmdb(tmp_path, wanted):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path / "db")) as database, database.begin(write=True) as transaction:
        for number, content in enumerate(FILES):
            transaction.put(b"%d" % number, content)

    class Stored:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with lmdb.open(str(tmp_path / "db")) as database, database.begin() as transaction:
                return transaction.get(b"%d" % index), index

    assert epoch(vision.Images(Stored(), STEPS)) == wanted


def test_a_hugging_face_dataset_is_not_decoded_by_pillow(wanted):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": FILES, "label": range(4)})
    table = table.cast_column("image", datasets.Image())
    dataset = vision.Images(table, STEPS, image="image", label="label", cache=True)
    assert epoch(dataset) == wanted and dataset.cached == 4
    assert isinstance(table[0]["image"], Image.Image)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("label", "value", "dtype"),
    [
        (np.uint8(3), 3, "int64"),
        (0.1, np.float32(0.1), "float32"),
        (np.float64(0.1), 0.1, "float64"),
        ([0.5, 1], [0.5, 1], "float32"),
        (torch.eye(2), np.eye(2), "float32"),
        (b"-1", -1, "int64"),
        ("[1, 0]", [1, 0], "int64"),
        (npy(np.float16([2, 3])), [2, 3], "float16"),
    ],
)
def test_labels_may_be_floats_arrays_or_text(label, value, dtype):
    with RingLoader(vision.Images([(FILES[0], label)], STEPS), num_workers=0) as loader:
        ((_, labels),) = loader
    assert labels.dtype == dtype and np.array_equal(labels[0], value)


def test_labels_that_would_be_changed_or_are_not_numbers_are_errors():
    for second in (0.5, [1, 2]):
        with pytest.raises(BatchError, match="Field 1"):
            epoch(vision.Images([(FILES[0], 0), (FILES[0], second)], STEPS))
    with pytest.raises(vision.LabelError, match="is 'cat', not a number"):
        vision.Images([(FILES[0], "cat")], STEPS)
    assert epoch(vision.Images(FILES, STEPS, image=None, label=None))[1] == [0] * 4


def test_a_bad_image_names_its_sample_and_can_be_skipped():
    dataset = vision.Images([(FILES[0][:300], 0), (np.zeros((4, 4, 3)), 1), (FILES[2], 2)], STEPS)
    for index, problem in enumerate(["sample 0 is a truncated", "sample 1 is a float64 array"]):
        with pytest.raises(vision.ImageError, match=problem):
            dataset[index]
    assert epoch(dataset, on_error="skip")[1] == [2]


def test_pillow_images_come_as_their_files_would(tmp_path):
    (exif := Image.Exif())[274] = 6
    files = [
        encode(np.dstack([PHOTOS[0], PHOTOS[0][..., 0]]), "PNG"),
        encode(PHOTOS[0], "PNG", exif=exif),
    ]
    files.append(encode(PHOTOS[0][..., 0].astype(np.uint16) * 257, "PNG"))
    for content in files:
        dataset = vision.Images([(Image.open(io.BytesIO(content)), 0)])
        assert np.array_equal(dataset[0][0], vision.read_image(content))
    edited = Image.open(save(tmp_path / "a.png", PHOTOS[0]))
    edited.putpixel((0, 0), (1, 2, 3))
    assert vision.Images([(edited, 0)])[0][0][0, 0].tolist() == [1, 2, 3]


def test_the_cache_never_serves_an_index_that_now_means_another_image():
    mix = data.Mix([[(content, n) for n, content in enumerate(FILES)]], [1], length=2)
    cached, plain = (vision.Images(mix, STEPS, cache=cache) for cache in (True, False))
    for number in range(3):
        cached.set_epoch(number)
        found, wanted = filled(cached), filled(plain)
        assert found[1] == number % 2 * 2 and np.array_equal(found[0], wanted[0])


def test_set_epoch_reaches_the_source_through_a_loader():
    mix = data.Mix([[(content, n) for n, content in enumerate(FILES)]], [1], length=2)
    with RingLoader(vision.Images(mix, STEPS), 2, num_workers=1) as loader:
        assert [labels.tolist() for _ in range(2) for _, labels in loader] == [[0, 1], [2, 3]]
    assert not hasattr(vision.Images([(FILES[0], 0)]), "set_epoch")


@pytest.mark.parametrize("steps", [STEPS, [lambda image: image[:9, :9]]])
@pytest.mark.parametrize(
    "first",
    [
        [("README.md", b"About these pictures.")],
        [("failed.cls", b"1")],
        [("unlabelled.jpg", FILES[0])],
        [("odd.cls", b"cat"), ("odd.jpg", FILES[0])],
    ],
)
def test_an_incomplete_first_sample_is_left_for_the_loader(tmp_path, first, steps):
    files = [*first, ("0.cls", b"7"), ("0.jpg", FILES[0])]
    shards = data.TarShards(write_tar(tmp_path / "a.tar", files))
    dataset = vision.Images(shards, steps, "jpg", "cls", cache=tmp_path / "cache")
    assert epoch(dataset, on_error="skip")[1] == [7]
    with pytest.raises(vision.LabelError, match="sample 0"):
        dataset[0]


def test_so_is_one_that_the_sources_decode_fails_on(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("README.md", b""), ("0.jpg", FILES[0])])
    shards = data.TarShards(path, decode=lambda sample: (sample["jpg"], 7))
    assert epoch(vision.Images(shards), on_error="skip")[1] == [7]


def test_keys_may_name_alternatives(tmp_path, wanted):
    kinds = [("jpg", "cls"), ("JPEG", "cls"), ("png", "txt"), ("jpg", "txt")]
    files = []
    for n, (image, label) in enumerate(kinds):
        files += [(f"{n}.{label}", b"%d" % n), (f"{n}.{image}", FILES[n])]
    shards = data.TarShards(write_tar(tmp_path / "a.tar", files))
    assert epoch(vision.Images(shards, STEPS, "jpg;jpeg;png", "cls;txt")) == wanted
    assert vision.Images([{"a;b": FILES[0], "a": None}], STEPS, "a;b", None)[0][1] == 0


MASK = np.zeros(PHOTOS[0].shape[:2], np.uint8)


@pytest.mark.parametrize(
    ("label", "options"),
    [
        (MASK, {"transforms": [vision.HorizontalFlip()]}),
        (MASK[..., None], {"transforms": [vision.Views([STEPS, STEPS])]}),
        (torch.zeros(3, *MASK.shape), {"transforms": [lambda image: image[::-1]]}),
        (Image.fromarray(MASK), {"transforms": [vision.RandAugment()]}),
        (npy(MASK), {"max_side": 20}),
        (MASK[:16, :16], {"transforms": STEPS}),
    ],
)
def test_a_label_of_the_images_size_warns_that_it_will_not_move(label, options):
    with pytest.warns(UserWarning, match="will not move with the image") as caught:
        vision.Images([(FILES[0], label)], **options)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_other_labels_and_colour_steps_give_no_warning():
    assert vision.Images([(FILES[0], MASK)], [vision.Grayscale()]).spec[1].shape == MASK.shape
    assert vision.Images([(FILES[0], np.zeros((17, 2)))], STEPS).spec[1].shape == (17, 2)

import sys
import tracemalloc

import numpy as np
import pytest

from shmring.errors import BatchError
from shmring.vision import (
    ImageError,
    ImageFolder,
    ImageList,
    LabelError,
    Normalize,
    RandomResizedCrop,
    Resize,
    YoloDataset,
)
from tests.vision.pictures import encode, filled, save

pytestmark = pytest.mark.rest

DOT = np.zeros((4, 4, 3), np.uint8)


def entries(dataset, root):
    names = (dataset.path(index).removeprefix(f"{root}/") for index in range(len(dataset)))
    return list(zip(names, dataset.labels.tolist(), strict=True))


def test_folders_are_read_in_torchvisions_order_without_strays(tmp_path):
    wanted = ["10/a.png", "9/a.JPEG", "Z/b.png", "Z/a/c.bmp", "a b/é.png", "a b/sub/bare"]
    for name in [*wanted, ".git/a.png", "9/._a.JPEG", "9/.old/a.png", "__MACOSX/a.png", "top.png"]:
        save(tmp_path / name, DOT, format="PNG")
    for name in ("9/Thumbs.db", "9/notes.txt", "Z/LICENSE"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "Z/a/loop").symlink_to(tmp_path / "Z")
    dataset = ImageFolder(tmp_path, [])
    assert dataset.classes == ["10", "9", "Z", "a b"] and dataset.class_to_idx["Z"] == 2
    assert entries(dataset, tmp_path) == list(zip(wanted, [0, 1, 2, 2, 3, 3], strict=True))


def test_what_a_folder_leaves_out_is_told(tmp_path):
    save(tmp_path / "b/a.png", DOT)
    (tmp_path / "a").mkdir()
    with pytest.warns(UserWarning, match="'a', hold no images"):
        assert ImageFolder(tmp_path).labels.tolist() == [1]
    (tmp_path / "b/phone.HEIC").write_bytes(b"x")
    with pytest.warns(UserWarning, match=r"phone\.HEIC"):
        assert len(ImageFolder(tmp_path, labelled=False)) == 1


def test_a_flat_folder_needs_labelled_false(folder):
    with pytest.raises(LabelError, match="labelled=False"):
        ImageFolder(folder / "cat")
    assert ImageFolder(folder / "cat", labelled=False).labels.tolist() == [0] * 4


def test_a_fraction_is_a_seeded_subset_with_the_same_classes(folder):
    whole, half, again, other, quarter = (
        entries(ImageFolder(folder, fraction=fraction, seed=seed), folder)
        for fraction, seed in ((1, 0), (0.5, 0), (0.5, 0), (0.5, 1), (0.25, 0))
    )
    assert len(half) == 6 and half == again != other
    assert set(quarter) < set(half) < set(whole)
    for fraction in (0, 50):
        with pytest.raises(ValueError, match="fraction"):
            ImageFolder(folder, fraction=fraction)


def test_getitem_follows_numpys_seed_and_python_indexing(folder):
    dataset = ImageFolder(folder, [RandomResizedCrop((24, 32))])
    np.random.seed(3)
    (image, label), (later, _) = dataset[11], dataset[11]
    np.random.seed(3)
    assert (dataset[-1][0] == image).all() and (later != image).any()
    assert (image.shape, image.dtype, label) == ((24, 32, 3), np.uint8, 2)
    assert len(list(dataset)) == 12


def test_images_of_different_sizes_are_an_error_with_the_cure(folder):
    with pytest.raises(BatchError, match=r"11\.jpg.*\(50, 32\).*\(32, 56\).*CenterCrop"):
        filled(ImageFolder(folder, [Resize(32)]), 11)


def test_a_bad_first_file_fails_its_own_sample_only(tmp_path):
    save(tmp_path / "a/1.png", DOT)
    (tmp_path / "a/0.png").write_bytes(encode(DOT, "PNG")[:20])
    dataset = ImageFolder(tmp_path)
    assert filled(dataset, 1)[0].shape == (4, 4, 3)
    with pytest.raises(ImageError, match=r"0\.png"):
        filled(dataset, 0)


def test_no_python_object_is_kept_per_sample(folder, painted, tmp_path):
    (tmp_path / "a.txt").write_text("cat/00.jpg 1\n" * 3000)
    (tmp_path / "b.txt").write_text("cat/00.jpg 1,2,30,40,0\n" * 3000)
    for make in (
        lambda: ImageList(tmp_path / "a.txt", [Resize((8, 8))], folder),
        lambda: YoloDataset(tmp_path / "b.txt", 32, root=folder),
    ):
        make()
        before = sys.getallocatedblocks()
        dataset = make()
        assert len(dataset) == 3000 and sys.getallocatedblocks() - before < 1000


@pytest.fixture
def listed(tmp_path):
    for name in ("in/my cat 2.png", "in/no #1.png", "#é.png"):
        save(tmp_path / name, DOT)
    return tmp_path / "list.txt"


CLEAN = "in/my cat 2.png 3\nin/no #1.png 0\n#é.png 10\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.strip().encode("utf-8-sig"),
        *(CLEAN.replace("\n", "\r\n").encode(code) for code in ("utf-16", "utf-16-be")),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("png ", "png\t").replace("\n", "  \n\n").encode(),
        ("# path label\n#in/old.png 4\n" + CLEAN.replace(" 3\n", " 3  # was 4\n")).encode(),
        CLEAN.replace("in/", ".\\in\\").encode(),
        CLEAN.replace(" 3\n", " 3.000e+00\n").encode(),
        CLEAN.replace("in/my cat 2.png", '"in/my cat 2.png"').encode(),
    ],
)
def test_lists_as_people_save_them_read_as_clean_ones(listed, data):
    listed.write_bytes(data)
    expected = [("in/my cat 2.png", 3), ("in/no #1.png", 0), ("#é.png", 10)]
    assert entries(ImageList(listed, []), listed.parent) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in/my cat 2.png", "class's number"),
        ("in/a.png cat", "class's number"),
        ("in/a.png,3", "class's number"),
        ("in/a.png 0.5", "whole number"),
        ("in/a.png 1 2", "not named like an image"),
        ("Exported 2024", "title"),
    ],
)
def test_a_wrong_line_is_an_error_with_file_and_line(listed, line, message):
    listed.write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(LabelError, match=rf"list\.txt, line 5: .*{message}"):
        ImageList(listed, [])


def test_paths_start_from_root_and_a_wrong_root_is_an_error(listed):
    listed.write_text("my cat 2.png 1\n")
    assert ImageList(listed, [], listed.parent / "in")[0][1] == 1
    with pytest.raises(LabelError, match="root="):
        ImageList(listed, [])


def test_the_real_list_and_folder_agree(samples):
    steps = [Resize((32, 32))]
    listed = ImageList(samples / "imagenet-labels.txt", steps)
    foldered = ImageFolder(samples / "imagenet", steps)
    assert len(listed) == len(foldered.classes) == 125
    assert (listed[1][1], foldered[1][1]) == (8, 1)
    assert (listed[1][0] == foldered[1][0]).all()


@pytest.mark.parametrize("name", ["clip.gif#t=1.png", "a.png #2.png", "a.png#top", "#a.png/b.png"])
@pytest.mark.parametrize("comment", ["", " # was b.png"])
def test_a_hash_in_a_files_name_starts_no_comment(tmp_path, name, comment):
    save(tmp_path / name, DOT, format="PNG")
    (tmp_path / "a.txt").write_text(f"{name} 3{comment}")
    assert entries(ImageList(tmp_path / "a.txt"), tmp_path) == [(name, 3)]
    (tmp_path / "b.txt").write_text(f"{name} 0,0,2,2,0{comment}")
    assert YoloDataset(tmp_path / "b.txt", 8).path(0) == str(tmp_path / name)


def test_a_long_list_is_read_right_in_little_memory(tmp_path):
    count = 100_000
    save(tmp_path / "in/0.png", DOT)
    lines = [f"./in/{n}.png {n % 1000}\n" for n in range(count)]
    lines[50_000] = '"in/50000.png" 0.0 # checked\n\n'
    (tmp_path / "a.txt").write_text("".join(lines))
    tracemalloc.start()
    dataset = ImageList(tmp_path / "a.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * count
    assert (dataset.labels == np.arange(count) % 1000).all()
    assert all(dataset.path(n) == f"{tmp_path}/in/{n}.png" for n in range(0, count, 8))
    (tmp_path / "a.txt").write_text("".join(lines) + "in/a.png cat")
    with pytest.raises(LabelError, match="line 100002"):
        ImageList(tmp_path / "a.txt")


@pytest.mark.parametrize("line", ["in\\a.png 3", '".\\in\\a.png"\t3', "in/a.png 3 # was 4\n"])
def test_a_list_of_one_kind_of_line_reads_as_a_clean_one(tmp_path, line):
    save(tmp_path / "in/a.png", DOT)
    (tmp_path / "a.txt").write_text(f"{line}\n" * 2)
    assert entries(ImageList(tmp_path / "a.txt"), tmp_path) == [("in/a.png", 3)] * 2


def test_given_classes_number_a_split_that_lacks_some(folder, tmp_path):
    (tmp_path / "names.txt").write_text("eel\nant\ncat\ndog\n")
    for classes in (["eel", "ant", "cat", "dog"], tmp_path / "names.txt"):
        dataset = ImageFolder(folder, classes=classes)
        assert dataset.targets.tolist() == [2] * 4 + [3] * 4 + [0] * 4
        assert dataset.classes[dataset[0][1]] == "cat" and dataset.class_to_idx["ant"] == 1
    with pytest.raises(LabelError, match="'eel', are not among"):
        ImageFolder(folder, classes=["cat", "dog"])
    with pytest.raises(ValueError, match="'cat' twice"):
        ImageFolder(folder, classes=["cat", "dog", "eel", "cat"])
    with pytest.raises(TypeError, match="list of folder names"):
        ImageFolder(folder, classes={"cat", "dog", "eel"})


def test_a_root_that_holds_splits_is_warned_of(tmp_path):
    for name in ("train/cat/a.avif", "val/cat/a.png"):
        save(tmp_path / name, DOT)
    with pytest.warns(UserWarning, match="splits train, val"):
        assert len(ImageFolder(tmp_path)) == 2


def test_a_flag_is_true_or_false(folder, painted):
    for make in (
        lambda: ImageFolder(folder, labelled=None),
        lambda: YoloDataset(painted, 32, letterbox=None),
        lambda: YoloDataset(painted, 32, antialias="false"),
        lambda: Resize(8, antialias="no"),
        lambda: Normalize(per_image="False"),
    ):
        with pytest.raises(TypeError, match="True or False"):
            make()
    assert Resize(8, antialias=1).antialias and not Resize(8, antialias=None).antialias

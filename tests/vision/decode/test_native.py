"""The C extension gives what OpenCV and Pillow give without it."""

import os
import random
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import hatch_build
from shmring import vision
from shmring.vision._decode import extension
from shmring.vision._decode.checkpoints import new_store
from shmring.vision._decode.reading import ImageFile
from tests.vision.decode.jpegs import every_kind, require_cjpeg
from tests.vision.pictures import encode, photograph

pytestmark = [
    pytest.mark.rest,
    pytest.mark.skipif(not extension.in_use, reason=extension.describe()),
]
NOISE = np.random.default_rng(0).integers(0, 256, (101, 75, 3), np.uint8)
SAMPLINGS = ("444", "422", "420", "411", "440")


def both(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(extension, "in_use", False)
        without = function()
    return function(), without


def jpegs():
    for sampling in SAMPLINGS:
        factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
        for more in ([], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 3]):
            options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, *more]
            yield cv2.imencode(".jpg", NOISE, options)[1].tobytes()
    for mode in ("L", "CMYK"):
        yield encode(Image.fromarray(NOISE).convert(mode), "JPEG")
    for rows, columns in ((1, 1), (3, 4), (17, 9), (16, 33)):
        yield encode(NOISE[:rows, :columns], "JPEG")
    for orientation in range(2, 9):
        (exif := Image.Exif())[274] = orientation
        yield encode(NOISE, "JPEG", exif=exif)


def rarely_sampled_jpegs():
    """Neither OpenCV nor Pillow writes these. 4x2 is 4:1:0."""
    require_cjpeg()
    for factors in ("4x2", "2x4", "1x4", "3x1", "3x2", "2x2,2x1,1x2", "4x1,1x2,1x1", "1x1,2x2,1x4"):
        yield subprocess.check_output(["cjpeg", "-sample", factors], input=encode(NOISE, "PPM"))


def padded_jpegs():
    """A comment makes them large enough for our Huffman decoder."""
    comment = b"\xff\xfe\x40\x02" + bytes(0x4000)
    return [data[:2] + comment + data[2:] for data in every_kind()]


@pytest.mark.parametrize("files", [jpegs, rarely_sampled_jpegs, padded_jpegs])
@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
def test_any_window_is_bit_for_bit_that_of_opencvs_whole_picture(monkeypatch, files, shrink, capfd):
    rng = random.Random(shrink)
    store = new_store()
    for number, data in enumerate(files()):
        file = ImageFile(data, checkpoints=store)
        ours, whole = both(monkeypatch, lambda file=file: file.window(file.whole(shrink), shrink))
        assert np.array_equal(ours, whole), number
        for _ in range(60):
            (top, bottom), (left, right) = (
                sorted(rng.sample(range(side + 1), 2)) for side in whole.shape[:2]
            )
            part = file.window((left, top, right, bottom), shrink)
            assert np.array_equal(part, whole[top:bottom, left:right]), (number, left, top)
    assert capfd.readouterr().err == ""


RECIPES = {
    "crop": [vision.RandomResizedCrop(64), vision.HorizontalFlip()],
    "bicubic": [vision.RandomResizedCrop(99, antialias=True, interpolation="bicubic")],
    "centre": [vision.Resize(80, antialias=True, interpolation="bicubic"), vision.CenterCrop(71)],
    "letterbox": [vision.Letterbox(61, antialias=True, interpolation="bicubic")],
}


@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_real_photographs_give_the_same_samples_without_it(samples, monkeypatch, recipe, reduce):
    dataset = vision.ImageFolder(samples / "imagenet", RECIPES[recipe], reduce=reduce)

    def epoch():
        np.random.seed(0)
        return [image for image, _ in dataset]

    assert np.array_equal(*both(monkeypatch, epoch))


def test_a_progressive_file_cut_in_its_last_scan_is_refused():
    data = encode(NOISE, "JPEG", progressive=True)
    with pytest.raises(vision.ImageError, match="premature end of data segment"):
        vision.read_image(data[:-100] + b"\xff\xd9")


def test_a_harmless_fault_is_a_warning_that_names_the_file(tmp_path, capfd):
    data = encode(photograph(40, 40), "JPEG")
    (tmp_path / "odd.jpg").write_bytes(data.replace(b"\xff\xdb", b"junk\xff\xdb", 1))
    with pytest.warns(UserWarning, match=r"odd\.jpg is read, but .* 4 extraneous bytes"):
        assert np.array_equal(vision.read_image(tmp_path / "odd.jpg"), vision.read_image(data))
    assert capfd.readouterr().err == ""


def test_fuzzing_under_address_sanitizer_finds_nothing(tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no AddressSanitizer")
    sanitizers = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    hatch_build.compile_extension(tmp_path, sanitizers)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzz_native.py"), tmp_path, "8000"],
        env={
            **os.environ,
            "LD_PRELOAD": runtime,
            "ASAN_OPTIONS": "detect_leaks=0",  # Python keeps memory until it exits.
            "PYTHONMALLOC": "malloc",
        },
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert 800 < int(done.stdout.split()[0]) < 7200


def test_the_bilinear_resize_is_opencvs_bit_for_bit():
    if not extension.in_use or not extension.resizes_as_opencv():
        pytest.skip("OpenCV resizes here")
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (700, 700, 3), np.uint8)
    for number in range(1500):
        rows, columns, height, width = rng.integers(1, rng.choice([8, 60, 600]), 4).tolist()
        if number % 5 == 0:
            rows, columns = height * (factor := int(rng.integers(1, 5))), width * factor
        source, mirrored = noise[7 : 7 + rows, 3 : 5 + columns - 2 * (columns > 2)], number % 2 == 1
        frame = np.zeros((height, width + 6, 3), np.uint8)
        assert extension.native.resize_bilinear(source, mirrored, frame[:, :width])
        wanted = cv2.resize(source, (width, height))[:, :: -1 if mirrored else 1]
        assert np.array_equal(frame[:, :width], wanted) and not frame[:, width:].any()


def test_the_bicubic_resize_is_pillows_bit_for_bit():
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 2, (300, 300, 3), np.uint8) * 255  # It overshoots, so it is clipped.
    for _ in range(300):
        rows, columns, height, width = rng.integers(1, rng.choice([8, 70, 290]), 4).tolist()
        source = noise[7 : 7 + rows, 3 : 3 + columns]
        frame = np.zeros((height, width + 16, 3), np.uint8)
        extension.native.resize_bicubic(source, (0, 0, columns, rows), frame[:, :width])
        wide = Image.fromarray(source).resize((width, rows), Image.BICUBIC)
        assert np.array_equal(frame[:, :width], wide.resize((width, height), Image.BICUBIC))
        assert not frame[:, width:].any()


def by_libjpeg(data):
    height, width, _ = ImageFile(data).shape
    target = np.empty((height // 2, width // 2, 3), np.uint8)
    return extension.native.decode_jpeg(data, 1, width // 4, height // 4, target)[2]


def test_ordinary_files_get_our_huffman_decoder_and_rare_or_flawed_ones_libjpegs():
    options = [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]
    assert not any(by_libjpeg(encode(NOISE, "JPEG", quality=95, **more)) for more in options)
    assert by_libjpeg(encode(NOISE, "JPEG", quality=95, progressive=True))
    data = encode(NOISE, "JPEG", quality=95)
    assert by_libjpeg(data[:2000] + b"\xff\x00" * 4 + data[2008:])  # No code is all ones.


def test_real_photographs_get_our_huffman_decoder(samples):
    files = [path.read_bytes() for path in samples.glob("imagenet/*/*")]
    assert [len(data) for data in files if by_libjpeg(data) and len(data) >= 4096] == []

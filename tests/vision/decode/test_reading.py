import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from PIL import ImageFile as PillowFile

from shmring.vision import ImageError, read_image
from shmring.vision._decode.reading import ImageFile
from tests.vision.pictures import difference, encode, photograph

pytestmark = [pytest.mark.rest, pytest.mark.usefixtures("decoder")]
PHOTO = photograph(48, 64)
KINDS = {
    "jpeg": ("JPEG", {"quality": 95}),
    "progressive": ("JPEG", {"quality": 95, "progressive": True}),
    "restarts": ("JPEG", {"quality": 95, "restart_marker_rows": 1}),
    "png": ("PNG", {}),
    "webp": ("WEBP", {"quality": 95}),
    "lossless webp": ("WEBP", {"lossless": True}),
    "bmp": ("BMP", {}),
    "tiff": ("TIFF", {}),
    "big tiff": ("TIFF", {"big_tiff": True}),
    "lzw tiff": ("TIFF", {"compression": "tiff_lzw"}),
    "zstd tiff": ("TIFF", {"compression": "zstd"}),
    "avif": ("AVIF", {}),
    "gif": ("GIF", {}),
    "ppm": ("PPM", {}),
}
JPEGS = ["jpeg", "progressive", "restarts"]


def encoded(kind, image=PHOTO):
    return encode(image, KINDS[kind][0], **KINDS[kind][1])


def over(image, background):
    base = Image.new("RGBA", image.size, (*background, 255))
    return Image.alpha_composite(base, image.convert("RGBA")).convert("RGB")


@pytest.mark.parametrize("kind", KINDS)
def test_content_decides_the_format_whatever_the_name(tmp_path, kind):
    path = tmp_path / "Größe 写真 1.JpG"
    path.write_bytes(encoded(kind))
    image = read_image(path)
    assert image.dtype == np.uint8 and image.flags.c_contiguous and image.flags.writeable
    assert difference(image, Image.open(path).convert("RGB")).max() <= 1


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "JPEG") for mode in ("L", "CMYK")],
        *[(mode, kind) for mode in ("1", "L", "P") for kind in ("PNG", "BMP", "TIFF")],
        ("CMYK", "TIFF"),
        ("L", "PPM"),
        ("1", "PPM"),
    ],
)
def test_every_colour_mode_becomes_rgb(tmp_path, mode, kind):
    Image.fromarray(PHOTO).convert(mode).save(tmp_path / "image", kind)
    expected = Image.open(tmp_path / "image").convert("RGB")
    assert difference(read_image(tmp_path / "image"), expected).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".ppm"])
def test_sixteen_bits_are_scaled(suffix):
    deep = PHOTO.astype(np.uint16) * 257
    assert (read_image(cv2.imencode(suffix, deep[..., ::-1])[1].tobytes()) == PHOTO).all()
    grey = cv2.imencode(suffix.replace("ppm", "pgm"), deep[..., 0])[1].tobytes()
    assert (read_image(grey) == PHOTO[..., :1]).all()


@pytest.mark.parametrize(
    "data",
    [
        b"P5\n# comment\n2 1\n1023\n" + struct.pack(">HH", 0, 1023),
        b"P5 2 1 15\n\x00\x0f",
        b"P2 2 1 15\n0 15\n",
        b"P2 2 1 1023\n0 1023\n",
    ],
)
def test_a_stated_white_level_is_honoured(data):
    assert read_image(data)[0, :, 0].tolist() == [0, 255]


def test_floats_are_read_only_if_their_range_is_plain():
    assert read_image(encode(np.float32([[0, 0.2, 1]]), "TIFF"))[0, :, 0].tolist() == [0, 51, 255]
    with pytest.raises(ImageError, match=r"float32 values from 0.0 to 900"):
        read_image(encode(np.float32([[0, 900]]), "TIFF"))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF"), ("LA", "TIFF")],
)
def test_alpha_lies_over_the_background(mode, kind):
    alpha = np.linspace(0, 255, 64).astype(np.uint8)[None].repeat(48, axis=0)
    image = Image.fromarray(np.dstack([PHOTO, alpha])).convert(mode)
    data = encode(image, kind, lossless=True)
    assert difference(read_image(data), over(image, (255, 255, 255))).max() <= 2
    assert difference(read_image(data, background=(9, 99, 0)), over(image, (9, 99, 0))).max() <= 2


@pytest.mark.parametrize("kind", ["assocalpha", "unassalpha"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_both_kinds_of_tiff_alpha_are_applied_once(tmp_path, kind, dtype):
    red = 100 if kind == "assocalpha" else 200
    pixels = np.full((4, 4, 4), (red, 0, 0, 128), dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=[kind])
    assert difference(read_image(tmp_path / "a.tif")[0, 0], (227, 127, 127)).max() <= 1


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("RGB", "PNG"), ("P", "GIF")]
)
def test_a_transparent_colour_shows_the_background(mode, kind):
    image = Image.fromarray(PHOTO).convert(mode)
    data = encode(image, kind, transparency=image.getpixel((0, 0)))
    result = read_image(data, background=(1, 2, 3))
    assert result[0, 0].tolist() == [1, 2, 3]
    assert (result == np.asarray(image.convert("RGB"))).mean() > 0.8


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    tagged = Image.fromarray(PHOTO)
    tagged.info["exif"] = exif.tobytes()
    image = read_image(encode(PHOTO, kind, exif=exif, quality=95))
    assert difference(image, ImageOps.exif_transpose(tagged)).mean() < 4


def test_damaged_exif_does_not_cost_the_picture():
    assert read_image(encode(PHOTO, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")).shape == (
        48,
        64,
        3,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.01, 0.2, 0.5, 0.9])
def test_a_truncated_file_is_an_error_naming_it(tmp_path, kind, share):
    data, path = encoded(kind), tmp_path / "cut.jpg"
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ImageError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("kind", JPEGS)
def test_no_cut_of_a_jpeg_gives_another_picture(kind):
    data = encoded(kind, photograph(24, 24))
    for length in range(len(data) - 2):
        try:
            image = read_image(data[:length])
        except ImageError:
            continue
        assert (image == read_image(data)).all(), length


@pytest.mark.parametrize("kind", ["jpeg", "restarts"])
@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(5000)], ids=["end marker", "zeros"])
def test_half_a_jpeg_is_an_error_whatever_follows(kind, tail):
    data = encoded(kind)
    with pytest.raises(ImageError, match="truncated"):
        read_image(data[: len(data) * 2 // 3] + tail)


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize(
    "image", [PHOTO, np.full((40, 40, 3), 128, np.uint8)], ids=["photo", "grey"]
)
def test_a_jpeg_loads_without_its_end_marker_or_with_a_trailer(kind, image):
    data = encoded(kind, image)
    for variant in (data[:-2], data[:-1], data + b"trailer", data + bytes(100)):
        assert (read_image(variant) == read_image(data)).all()


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("share", [0.3, 0.4, 0.5])
def test_a_cut_jpeg_is_an_error_before_a_new_end_marker_or_a_second_try(kind, mode, share):
    data = encoded(kind, Image.fromarray(photograph(96, 128)).convert(mode))
    for tail in (b"\xff\xd9", data):
        with pytest.raises(ImageError, match="truncated"):
            read_image(data[: int(len(data) * share)] + tail)


def test_a_jpeg_with_a_grey_corner_is_decoded_at_most_twice(monkeypatch):
    image, calls, imdecode = PHOTO.copy(), [], cv2.imdecode
    image[16:] = 128
    monkeypatch.setattr(cv2, "imdecode", lambda *given: calls.append(1) or imdecode(*given))
    assert read_image(encoded("jpeg", image))[-1, -1].tolist() == [128] * 3
    assert len(calls) <= 2


def test_pillows_tolerance_of_cut_files_does_not_apply(monkeypatch):
    monkeypatch.setattr(PillowFile, "LOAD_TRUNCATED_IMAGES", True)
    grey_with_alpha = encode(Image.fromarray(PHOTO).convert("LA"), "TIFF")
    for data in (grey_with_alpha, encoded("gif"), encoded("bmp"), encoded("avif")):
        with pytest.raises(ImageError, match="truncated"):
            read_image(data[: len(data) * 3 // 4])


def test_pillow_is_needed_only_for_the_formats_it_reads(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    (tmp_path / "a.jpg").write_bytes(encode(PHOTO, "JPEG", exif=exif))
    (tmp_path / "a.avif").write_bytes(encoded("avif"))
    script = (
        "import sys; sys.modules['PIL'] = None; from shmring.vision import read_image;"
        "print(read_image(sys.argv[1] + '/a.jpg').shape); read_image(sys.argv[1] + '/a.avif')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert result.stdout == "(64, 48, 3)\n" and "pip install 'pillow" in result.stderr


def test_a_missing_file_or_a_web_page_is_an_error_naming_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        read_image(tmp_path / "gone.jpg")
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    with pytest.raises(ImageError, match=r"page\.jpg is not a JPEG.*<html>"):
        read_image(tmp_path / "page.jpg")


@pytest.mark.parametrize("kind", KINDS)
def test_the_pixel_limit_holds_before_decoding(monkeypatch, kind):
    assert read_image(encoded(kind), max_pixels=48 * 64).shape == (48, 64, 3)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(ImageError, match=r"64 x 48 pixels, past the limit of 3,071.*max_pixels"):
        read_image(encoded(kind), max_pixels=48 * 64 - 1)


def test_a_huge_image_is_refused_by_default():
    data = bytearray(encoded("png"))
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    with pytest.raises(ImageError, match="200,000,000"):
        read_image(data)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_the_top_of_a_jpeg_decodes_as_in_the_whole_and_in_silence(capfd, subsampling):
    noise = np.random.default_rng(0).integers(0, 256, (101, 37, 3), np.uint8)
    file = ImageFile(encode(noise, "JPEG", subsampling=subsampling))
    whole = file.decode()
    for rows in range(1, 102):
        assert (file.window((0, 0, 37, rows)) == whole[:rows]).all(), rows
    for padding in (b"", b"\0"):
        twice = ImageFile(file._data + padding + file._data)  # as cameras append a preview
        assert (twice.window((0, 0, 37, 30)) == whole[:30]).all()
    assert capfd.readouterr().err == ""


def test_real_orientations_agree_with_pillow(samples):
    paths = sorted((samples / "exif").glob("*.jpg"))
    assert len(paths) == 8
    for path in paths:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
        assert cv2.absdiff(read_image(path), expected).max() <= 2


def test_pngsuite_agrees_with_pillow(samples):
    paths = sorted((samples / "pngsuite").glob("*.png"))
    assert len(paths) == 30
    for path in paths:
        image = Image.open(path)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        assert difference(read_image(path), over(image, (255, 255, 255))).max() <= 2, path.name


def test_real_jpegs_agree_with_pillow_whole_in_part_and_unterminated(samples):
    paths = sorted((samples / "imagenet").glob("*/*"))
    assert len(paths) == 125
    for path in paths[::3]:
        data, image = path.read_bytes(), read_image(path)
        assert cv2.absdiff(image, np.asarray(Image.open(path).convert("RGB"))).max() <= 2
        assert (ImageFile(data).window((5, 9, 40, 47)) == image[9:47, 5:40]).all()
        assert (read_image(data[:-2]) == image).all()


def test_vision_imports_neither_torch_nor_cupy():
    script = "import sys, shmring.vision; print({'torch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
